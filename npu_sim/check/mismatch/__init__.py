"""Reads a mismatch: the fault that reproduces the wrong values, and the pattern in which they lie."""
