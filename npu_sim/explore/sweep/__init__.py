"""Estimates over a grid of models, targets and target fields."""
