"""Runs a whole graph on the tuned kernels, for many samples at once."""
