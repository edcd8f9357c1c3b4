"""Designs from a grid of targets and target fields, scored on models and held to budgets."""
