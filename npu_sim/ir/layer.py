"""The operator of the user's file that a node, a command or a report row belongs to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    index: int
    """Its position in the file."""
    name: str
    kind: str
    """The file's own word for the operator, such as CONV_2D or QLinearAdd."""

    def __str__(self) -> str:
        return f"layer {self.index} '{self.name}' ({self.kind})"
