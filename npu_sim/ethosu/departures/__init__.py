"""Finds the layers in which a command stream computes something else than its source model, and why."""
