"""Model and tensor files. No file format's objects get past this package."""
