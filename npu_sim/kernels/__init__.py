"""Native kernels that compute fused operations quickly on this CPU. They know nothing of programs."""
