"""Readers of tensor files: NumPy, raw bytes, CSV, C arrays and TOSA's JSON."""
