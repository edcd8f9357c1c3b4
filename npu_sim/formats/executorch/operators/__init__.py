"""The lowerings of ExecuTorch's kernels. Arguments are in the order of each operator's schema."""
