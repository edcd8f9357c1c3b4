"""The memory that another compiler planned for a file."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """Plans are compared by identity: all tensors and segments that come from one file share one."""

    arena_bytes: int
    """The activations of NPU and CPU operators, and the NPU's scratch."""
    constant_bytes: int
    """Weights and other constant tensors, each buffer once. Command streams are code, and are left out."""
