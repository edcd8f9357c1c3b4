"""Test vectors for RTL: making them, and reading a testbench's dumps back."""
