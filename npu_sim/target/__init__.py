"""Hardware as checked data."""
