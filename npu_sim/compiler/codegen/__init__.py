"""Code generation: emits the commands of NPU stages, and the programs that the host drives."""
