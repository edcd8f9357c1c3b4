"""Comparison with runtimes, dumps and boards: the shared result and diagnosis, and the oracles."""
