"""Collects the kernel calls of a routine, and the buffers that they pass values in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import DType, Layer, Shape, TensorType
from npu_sim.kernels.calls import KernelCall, TransferCall
from npu_sim.kernels.isa import InstructionSet

ALIGNMENT = 64
SPILL_BYTES = 256
"""How far a kernel may read or write past the last row of a buffer."""
_LARGEST_BUFFER = 1 << 28


class NoKernelError(Exception):
    """No kernel does this; the caller uses the plain operators."""


def require_supported(holds: object) -> None:
    """Fall back to the plain operators unless this holds."""
    if not holds:
        raise NoKernelError


@dataclass(frozen=True, eq=False)
class ScratchBuffer:
    size: int


class Slot(NamedTuple):
    """An int64 that Python and the kernels share: the address of a caller's array, or a count."""

    number: int


class Value(NamedTuple):
    """A tensor of one sample: in a buffer, or a constant array."""

    type: TensorType
    held: ScratchBuffer | np.ndarray

    @classmethod
    def of_array(cls, values: np.ndarray, dtype: DType | None = None) -> "Value":
        return cls(TensorType(values.shape, dtype or DType.from_numpy(values.dtype)), values)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def is_constant(self) -> bool:
        return isinstance(self.held, np.ndarray)

    @property
    def constant(self) -> np.ndarray:
        if isinstance(self.held, ScratchBuffer):
            raise NoKernelError
        return self.held

    def reshaped(self, shape: Shape) -> "Value":
        held = self.held if isinstance(self.held, ScratchBuffer) else self.held.reshape(shape)
        return Value(TensorType(shape, self.dtype), held)


class HazardCounter(NamedTuple):
    """A hazard that the kernels count themselves."""

    slot: Slot
    layer: Layer
    rule: str


def bias_of(dtype: DType) -> int:
    """The offset that makes a signed value unsigned in a buffer; see `npu_sim.kernels.calls`."""
    return 1 << (8 * dtype.itemsize - 1) if dtype.numpy.kind == "i" and dtype.itemsize <= 2 else 0


def as_held(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The bytes of `values` in a buffer."""
    flat = np.ascontiguousarray(values, dtype.numpy).reshape(-1)
    return (flat.view(f"u{flat.itemsize}") ^ bias_of(dtype)).view(np.uint8)


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


@dataclass
class RoutineBuilder:
    isa: InstructionSet
    datapath: Datapath
    group: int = 1
    """The most samples that a call takes at once."""
    calls: list[KernelCall] = field(default_factory=list)
    inputs: list[tuple[Slot, TensorType]] = field(default_factory=list)
    outputs: list[tuple[Slot, TensorType]] = field(default_factory=list)
    counters: list[HazardCounter] = field(default_factory=list)
    carried: list[Slot] = field(default_factory=list)
    """The inputs and outputs that are a state: one array, which each sample in turn reads or replaces."""

    def new_slot(self) -> Slot:
        return Slot(len(self.inputs) + len(self.outputs) + len(self.counters))

    def new_value(self, shape: Shape, dtype: DType, spare_elements: int = 0) -> Value:
        size = (self.group * math.prod(shape) + spare_elements) * dtype.numpy.itemsize
        require_supported(all(shape) and size <= _LARGEST_BUFFER)
        return Value(TensorType(tuple(shape), dtype), ScratchBuffer(size + SPILL_BYTES))

    def take(self, type_: TensorType, carried: bool = False) -> Value:
        """Add an input."""
        value = self.new_value(type_.shape, type_.dtype)
        self._transfer(value, self.inputs, carried)
        return value

    def give(self, value: Value, carried: bool = False) -> None:
        """Add an output."""
        self._transfer(value, self.outputs, carried)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Roll back what was added inside the block, if it raises NoKernelError."""
        lists: list[list] = [self.calls, self.inputs, self.outputs, self.counters, self.carried]
        lengths = [len(items) for items in lists]
        try:
            yield
        except NoKernelError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            raise

    def _transfer(self, value: Value, ports: list[tuple[Slot, TensorType]], carried: bool) -> None:
        slot, bias = self.new_slot(), bias_of(value.dtype)
        ports.append((slot, value.type))
        flip = bias | bias << 8 if value.itemsize == 1 else bias
        size = value.type.size * value.itemsize
        if carried:
            self.carried.append(slot)
        self.calls.append(
            TransferCall(slot, value.held, size, flip, ports is self.inputs, 0 if carried else size)
        )
