"""Calibration, and float graphs to integer graphs."""
