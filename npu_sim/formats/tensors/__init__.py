"""Tensors in the files that people have them in."""
