"""Target descriptions: the schema of an NPU's TOML file, and how one is loaded, checked and written."""
