"""Functional coverage: which corners of a target's datapath and tiling a set of vectors reaches."""
