"""Runs a program on symbols: each byte of memory holds its origin in place of its value.

An origin below 256 is a constant byte. Every byte of an input, and every byte that an operation makes,
has a number of its own. Addresses, bricks, rolling buffers, DMAs and copies all disappear in this, and
what remains is each operation with the origins of what it read.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.arithmetic import PoolStage, Upscale
from npu_sim.ethosu.lifting.lowering import is_pointwise, lower
from npu_sim.ethosu.lifting.terms import CannotLiftError, Term, TermBuilder, require_liftable
from npu_sim.fixedpoint import packing
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Step
from npu_sim.machine.audit import audit
from npu_sim.machine.memory import Region, View
from npu_sim.machine.operation import BoundCompute
from npu_sim.machine.program import Compute, Dma, IndexedDma, Program, SynchronousCall
from npu_sim.machine.storage import Storage, byte_window

CONSTANTS = 256
_UNWRITTEN = -1
_MOST_ORIGINS = 1 << 29
_COPY = PoolStage(mode="MAX", kernel=(1, 1), stride=(1, 1), pad=(0, 0, 0, 0), input_zp=0)


@dataclass(frozen=True, eq=False)
class SymbolicArray:
    origins: np.ndarray
    """int32, with the bytes of an element on one more axis."""
    dtype: DType

    @classmethod
    def of_constant(cls, values: np.ndarray, dtype: DType) -> "SymbolicArray":
        held = np.array(np.asarray(values)[..., None], dtype.numpy, order="C").view(np.uint8)
        return cls(held[..., : dtype.itemsize].astype(np.int32), dtype)

    @property
    def shape(self) -> Shape:
        return self.origins.shape[:-1]

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @cached_property
    def run_starts(self) -> np.ndarray:
        """The first of each run of consecutive origins, without those of constants. No run has two makers."""
        flat = self.origins.ravel()
        starts = np.append(flat[:1], flat[1:][flat[1:] != flat[:-1] + 1])
        return starts[starts >= CONSTANTS]

    @property
    def is_constant(self) -> bool:
        return bool((self.origins.flat[:1] < CONSTANTS).all() and self.origins.max(initial=0) < CONSTANTS)

    @property
    def values(self) -> np.ndarray:
        """Of a constant."""
        held = np.ascontiguousarray(self.origins, np.uint8)
        return packing.join_bytes(held) if self.dtype is DType.INT48 else held.view(self.dtype.numpy)[..., 0]


@dataclass(frozen=True, eq=False)
class SymbolicOperation:
    """A command, or several that were joined."""

    operation: FusedOperation
    operands: tuple[SymbolicArray, ...]
    result: SymbolicArray
    weights: np.ndarray | None = None
    bias: np.ndarray | None = None
    partial_sums: SymbolicArray | None = None
    views: tuple[View, ...] = ()
    """The feature maps of the first command, then its output. They only suggest what to join."""

    @property
    def reads(self) -> tuple[SymbolicArray, ...]:
        return (*self.operands, self.partial_sums) if self.partial_sums else self.operands

    @property
    def constants(self) -> list[np.ndarray]:
        return [each for each in (self.weights, self.bias) if each is not None]

    def lowered(self, builder: TermBuilder, reads: Sequence[Term]) -> Term:
        builder.layer = self.operation.core.layer
        constants = [builder.constant(each, DType.from_numpy(each.dtype)) for each in self.constants]
        operands, partial_sums = reads[: len(self.operands)], reads[-1] if self.partial_sums else None
        return lower(builder, self.operation, [*operands, *constants], self.result.type, partial_sums)


class Scratch(NamedTuple):
    """The bytes of a region that a run writes and that its inputs do not cover."""

    region: Region
    addresses: np.ndarray
    before: SymbolicArray
    after: SymbolicArray


class Origins:
    """Hands out origins. A maker is an operation, a tensor from the host, or the run before."""

    def __init__(self) -> None:
        self._firsts = [CONSTANTS + 1]

    @property
    def count(self) -> int:
        return self._firsts[-1]

    def fresh(self, type_: TensorType) -> SymbolicArray:
        """The result of a new maker."""
        first, end = self.count, self.count + type_.nbytes
        require_liftable(end < _MOST_ORIGINS, "the feature maps are too large")
        self._firsts.append(end + 1)  # The gap ends a run.
        origins = np.arange(first, end, dtype=np.int32)
        return SymbolicArray(origins.reshape(*type_.shape, type_.dtype.itemsize), type_.dtype)

    def makers(self, *arrays: SymbolicArray) -> frozenset[int]:
        """What made the arrays' bytes."""
        found = (np.searchsorted(self._firsts, array.run_starts, "right") - 1 for array in arrays)
        return frozenset(maker for makers in found for maker in np.unique(makers).tolist())


class SymbolicMachine:
    """Runs a program once, as `Machine` would, and collects the operations that make new values."""

    def __init__(self, program: Program, datapath: Datapath, origins: Origins) -> None:
        has_jumps = any(isinstance(command, SynchronousCall) for command in program.commands)
        require_liftable(not has_jumps, "a stream has a branch or a loop")
        audit(program)
        self._program, self._datapath, self._fresh = program, datapath, origins.fresh
        self._storage = Storage(program.regions)
        self._decoded: dict[Hashable, Any] = {}
        self._kept_sums: SymbolicArray | None = None
        self._memory = {
            region: held.astype(np.int32) for region, held in self._storage.arrays.items() if region.writable
        }
        for command in program.commands:
            for view in command.writes if isinstance(command, Compute | Dma) else ():
                for piece in view.pieces:
                    byte_window(self._memory[view.region], piece, view.dtype.itemsize)[...] = _UNWRITTEN
        self.operations: list[SymbolicOperation] = []
        self.scratch: list[Scratch] = []

    def run(self, inputs: Sequence[SymbolicArray]) -> list[SymbolicArray]:
        for view, array in zip(self._program.inputs, inputs, strict=True):
            self._write(view, array.origins)
        left = []
        for region, cells in self._memory.items():
            if (addresses := np.flatnonzero(cells == _UNWRITTEN)).size:
                before = self._fresh(TensorType(addresses.shape, DType.INT8))
                cells[addresses] = before.origins[:, 0]
                left.append((region, addresses, before))
        for command in self._program.commands:
            if isinstance(command, Compute):
                self._compute(command)
            elif isinstance(command, IndexedDma):
                self._transfer_rows(command)
            elif isinstance(command, Dma):
                self._write(command.destination, self._read(command.source).origins)
        for region, addresses, before in left:
            after = SymbolicArray(self._memory[region][addresses, None], DType.INT8)
            self.scratch.append(Scratch(region, addresses, before, after))
        return [self._read(view) for view in self._program.outputs]

    def _read(self, view: View) -> SymbolicArray:
        cells = self._memory.get(view.region, self._storage.arrays[view.region])
        origins = np.empty((*view.shape, view.dtype.itemsize), np.int32)
        for piece in view.pieces:
            window = byte_window(cells, piece, view.dtype.itemsize)
            origins[piece.where].reshape(window.shape)[...] = window
        return SymbolicArray(origins, view.dtype)

    def _write(self, view: View, origins: np.ndarray) -> None:
        for piece in view.pieces:
            window = byte_window(self._memory[view.region], piece, view.dtype.itemsize)
            window[...] = origins[piece.where].reshape(window.shape)

    def _transfer_rows(self, command: IndexedDma) -> None:
        source, destination = (
            SymbolicArray(self._read(view).origins, DType.INT8)
            for view in (command.source, command.destination)
        )
        table, rows = (destination, source) if command.scatters else (source, destination)
        planes, length = table.shape[0], table.shape[2]
        indices = SymbolicArray(self._read(command.indices).origins.reshape(planes, -1, 4), DType.INT32)
        rows = SymbolicArray(rows.origins.reshape(planes, -1, length, 1), DType.INT8)
        if indices.is_constant and 0 <= indices.values.min() <= indices.values.max() < table.shape[1]:
            chosen, origins = (np.arange(planes)[:, None], indices.values), table.origins
            if command.scatters:
                origins[chosen] = rows.origins
            moved = origins if command.scatters else origins[chosen]
        else:
            operator, operands = (
                (ops.Scatter(), (table, indices, rows))
                if command.scatters
                else (ops.Gather(), (table, indices))
            )
            operation = FusedOperation(((),) * len(operands), Step(command.layer, operator, DType.INT8))
            result = self._fresh((table if command.scatters else rows).type)
            self.operations.append(SymbolicOperation(operation, operands, result))
            moved = result.origins
        self._write(command.destination, moved.reshape(*command.destination.shape, 1))

    def _compute(self, command: Compute) -> None:
        require_liftable(
            self._kept_sums or not command.resumes, "an operation resumes sums that were not kept"
        )
        partial_sums = self._kept_sums if command.resumes else None
        result = TensorType(command.output.shape, DType.INT64 if command.keeps else command.output.dtype)
        require_liftable(
            not partial_sums or partial_sums.shape == result.shape, "the kept sums have another shape"
        )
        operation, constants = self._decode(command)
        operands = [
            self._read(each.source)
            if isinstance(each.source, View)
            else SymbolicArray.of_constant(each.source, DType.from_numpy(each.source.dtype))
            for each in command.operands
        ]
        operation = _without_movement(operation, operands, result.shape)
        weights, bias = constants[0] if command.weights else None, constants[-1] if command.records else None
        # The result is only a placeholder, until it is known that the operation makes new values.
        placeholder = SymbolicArray(
            np.broadcast_to(np.int32(_UNWRITTEN), (*result.shape, result.dtype.itemsize)), result.dtype
        )
        views = (*command.feature_maps, command.output)
        symbolic = SymbolicOperation(
            operation, tuple(operands), placeholder, weights, bias, partial_sums, views
        )
        made = self._folded(symbolic) or self._copied(symbolic)
        if not made:
            made = self._fresh(result)
            self.operations.append(dataclasses.replace(symbolic, result=made))
        if command.keeps or command.resumes:
            self._kept_sums = made if command.keeps else None
        if not command.keeps:
            self._write(command.output, made.origins)

    def _decode(self, command: Compute) -> tuple[FusedOperation, list[np.ndarray]]:
        """The executor's own decoding, of the constant bytes that have reached the weights' addresses."""
        for view in command.reads[len(command.feature_maps) :]:
            if view.region.writable and view.nbytes:
                found = self._read(view)
                require_liftable(found.is_constant, "weights, scales or a table are not constant")
                self._storage.write(view, found.values)
        bound = BoundCompute(command, self._storage, self._decoded)
        bound.decode()
        return bound.operation, bound.constants

    def _folded(self, symbolic: SymbolicOperation) -> SymbolicArray | None:
        """The result of an operation on constants. A broken rule is left for a run to report."""
        if not all(each.is_constant for each in symbolic.reads):
            return None
        context, sums = (
            Context(self._datapath),
            symbolic.partial_sums.values if symbolic.partial_sums else None,
        )
        operands = [*(each.values for each in symbolic.operands), *symbolic.constants]
        try:
            values = symbolic.operation.execute(context, operands, symbolic.result.shape, sums)
        except UnpredictableError as broken:
            raise CannotLiftError(str(broken)) from None
        require_liftable(not context.hazards, "an operation on constants breaks a rule")
        return SymbolicArray.of_constant(values, symbolic.result.dtype)

    def _copied(self, symbolic: SymbolicOperation) -> SymbolicArray | None:
        """The operand that an operation passes on unchanged, as Vela's copies, pads and transposes do."""
        varying = [each for each in symbolic.reads if not each.is_constant]
        if not is_pointwise(symbolic.operation.core.operator) or [each.dtype for each in varying] != [
            symbolic.result.dtype
        ]:
            return None
        builder, probe = (
            TermBuilder(self._datapath, symbolic.operation.core.layer),
            Tensor("", varying[0].type),
        )
        reads = [
            builder.of(probe) if each is varying[0] else builder.constant(each.values, each.dtype)
            for each in symbolic.reads
        ]
        if symbolic.lowered(builder, reads).tensor is not probe:
            return None
        return SymbolicArray(
            np.broadcast_to(varying[0].origins, symbolic.result.origins.shape), varying[0].dtype
        )


def _without_movement(
    operation: FusedOperation, operands: list[SymbolicArray], shape: Shape
) -> FusedOperation:
    """Move the origins in `operands` wherever the operation would only move their values."""
    before, operator = list(operation.before), operation.core.operator
    for position, operand in enumerate(operands):
        first = before[position][0].operator if before[position] else None
        if isinstance(first, Upscale | ops.Reshape):
            operands[position], before[position] = _moved(first, operand, shape), before[position][1:]
    if isinstance(operator, ops.Resize) and not operator.bilinear:
        operands[0], operator = _moved(operator, operands[0], shape), _COPY
    elif isinstance(operator, PoolStage) and operator.kernel == (1, 1) and not any(operator.pad):
        chosen = operands[0].origins[:, :: operator.stride[0], :: operator.stride[1]]
        operands[0], operator = (
            SymbolicArray(chosen, operands[0].dtype),
            dataclasses.replace(operator, stride=(1, 1)),
        )
    return dataclasses.replace(
        operation, before=tuple(before), core=dataclasses.replace(operation.core, operator=operator)
    )


def _moved(operator: Primitive, array: SymbolicArray, shape: Shape) -> SymbolicArray:
    """The plain operator moves each byte of the elements in turn."""
    planes = []
    for position in range(array.dtype.itemsize):
        on_byte = operator
        if isinstance(operator, Upscale) and operator.fill is not None:
            on_byte = dataclasses.replace(operator, fill=operator.fill >> 8 * position & 0xFF)
        planes.append(
            on_byte.compute(Context(), [array.origins[..., position]], TensorType(shape, DType.INT32))
        )
    return SymbolicArray(np.stack(planes, axis=-1, dtype=np.int32, casting="unsafe"), array.dtype)
