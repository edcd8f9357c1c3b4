"""Oracles, comparison, diagnosis and test vectors."""
