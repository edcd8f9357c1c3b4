"""A fused graph on the tuned kernels."""
