"""ExecuTorch programs: .pte and .bpte files."""
