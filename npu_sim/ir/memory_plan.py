"""The memory that another compiler planned for a file, and the records that a runtime keeps beside it."""

from dataclasses import dataclass

ALLOCATOR_BYTES, NODE_BYTES, TENSOR_BYTES = 512, 64, 24
"""tflite-micro's records for itself, for each operator and for each tensor, with 64-bit pointers."""


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """Plans are compared by identity: all tensors and segments that come from one file share one."""

    arena_bytes: int
    """The activations of NPU and CPU operators, and the NPU's scratch."""
    constant_bytes: int
    """Weights and other constant tensors, each buffer once. Command streams are code, and are left out."""
