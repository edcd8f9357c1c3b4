"""Tuned loops over arrays. They know nothing of graphs."""
