"""TOSA files: binaries and JSON of 0.30 to 0.80 and of 1.0 are read, and 1.0 is written."""
