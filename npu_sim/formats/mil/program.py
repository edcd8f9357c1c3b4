"""A MIL program as its file states it, whichever container it came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from npu_sim.ir import Shape


@dataclass(frozen=True)
class ValueType:
    element: str
    """Such as fp16 or string; for what is no tensor, its kind, such as list."""
    shape: tuple[int | None, ...] = ()
    """None is an extent that the inputs decide."""
    is_state: bool = False

    def admits(self, shape: Shape) -> bool:
        same_rank = len(shape) == len(self.shape)
        return same_rank and all(own in (None, other) for own, other in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        return f"{self.element}[{', '.join('?' if extent is None else str(extent) for extent in self.shape)}]"


@dataclass(frozen=True)
class Blob:
    path: str
    offset: int
    """Of the record that describes the data."""


@dataclass(frozen=True, eq=False)
class Literal:
    type: ValueType
    content: object
    """A `Blob`, packed bytes, or Python values in lists."""


Argument: TypeAlias = "str | Literal | tuple[Argument, ...]"
"""A string is a variable's name."""


@dataclass(frozen=True)
class Variable:
    name: str
    type: ValueType


@dataclass(frozen=True, eq=False)
class MilOperation:
    kind: str
    results: Sequence[Variable]
    arguments: Mapping[str, Argument]
    attributes: Mapping[str, Argument]
    blocks: Sequence["MilBlock"] = ()


@dataclass(frozen=True, eq=False)
class MilBlock:
    inputs: Sequence[Variable]
    operations: Sequence[MilOperation]
    outputs: Sequence[str]

    def mentions(self) -> Iterator[str]:
        """The name of every variable that it reads, its own and those of enclosing blocks."""
        blocks = [self]
        for block in blocks:
            yield from block.outputs
            blocks += [inner for operation in block.operations for inner in operation.blocks]
            for operation in block.operations:
                for argument in operation.arguments.values():
                    items = argument if isinstance(argument, tuple) else (argument,)
                    yield from (item for item in items if isinstance(item, str))


@dataclass(frozen=True)
class Flexibility:
    """The shapes that a function's inputs may have."""

    defaults: Mapping[str, Shape] = field(default_factory=dict)
    enumerated: Sequence[Mapping[str, Shape]] = ()
    """Each entry is a combination of shapes that go together."""
    ranges: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """The least and the greatest extent of each axis. A negative greatest is no limit."""


@dataclass(frozen=True)
class Function:
    body: MilBlock
    flexibility: Flexibility


@dataclass(frozen=True)
class MilProgram:
    functions: Mapping[str, Function]
    default_function: str = "main"
