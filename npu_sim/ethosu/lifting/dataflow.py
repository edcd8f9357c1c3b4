"""Runs a program on symbols: each byte of memory holds its origin in place of its value.

Addresses, bricks, rolling buffers, DMAs and copies all disappear in this. What remains is each operation,
with the origins of what it read.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.arithmetic import PoolStage, Upscale
from npu_sim.ethosu.lifting.lowering import is_pointwise, lower
from npu_sim.ethosu.lifting.origins import CONSTANTS, Origins, SymbolicArray
from npu_sim.ethosu.lifting.terms import CannotLiftError, Term, TermBuilder, require_liftable
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Step
from npu_sim.machine.audit import audit
from npu_sim.machine.memory import Region, View
from npu_sim.machine.operation import BoundCompute
from npu_sim.machine.program import Compute, Dma, IndexedDma, Program, SynchronousCall
from npu_sim.machine.storage import Storage, byte_window

_UNWRITTEN = -1
_COPY = PoolStage(mode="MAX", kernel=(1, 1), stride=(1, 1), pad=(0, 0, 0, 0), input_zp=0)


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
                self._write(command.destination, self._origins_at(command.source))
        for region, addresses, before in left:
            after = SymbolicArray.of(self._memory[region][addresses, None], DType.INT8)
            self.scratch.append(Scratch(region, addresses, before, after))
        return [self._read(view) for view in self._program.outputs]

    def _read(self, view: View) -> SymbolicArray:
        return SymbolicArray.of(self._origins_at(view), view.dtype)

    def _origins_at(self, view: View) -> np.ndarray:
        cells = self._memory.get(view.region, self._storage.arrays[view.region])
        origins = np.empty((*view.shape, view.dtype.itemsize), np.int32)
        for piece in view.pieces:
            window = byte_window(cells, piece, view.dtype.itemsize)
            origins[piece.where].reshape(window.shape)[...] = window
        return origins

    def _write(self, view: View, origins: np.ndarray) -> None:
        for piece in view.pieces:
            window = byte_window(self._memory[view.region], piece, view.dtype.itemsize)
            window[...] = origins[piece.where].reshape(window.shape)

    def _transfer_rows(self, command: IndexedDma) -> None:
        source, destination = map(self._origins_at, (command.source, command.destination))
        table, rows = (destination, source) if command.scatters else (source, destination)
        planes, count, length, _ = table.shape
        rows = rows.reshape(planes, -1, length, 1)
        indices = SymbolicArray.of(self._origins_at(command.indices).reshape(planes, -1, 4), DType.INT32)
        if indices.is_constant and 0 <= indices.values.min() <= indices.values.max() < count:
            chosen = np.arange(planes)[:, None], indices.values
            if command.scatters:
                table[chosen] = rows
            moved = table if command.scatters else table[chosen]
        else:
            values, updates = (SymbolicArray.of(each, DType.INT8) for each in (table, rows))
            operands = (values, indices, updates) if command.scatters else (values, indices)
            core = Step(command.layer, ops.Scatter() if command.scatters else ops.Gather(), DType.INT8)
            result = self._fresh((values if command.scatters else updates).type)
            self.operations.append(
                SymbolicOperation(FusedOperation(((),) * len(operands), core), operands, result)
            )
            moved = result.origins
        self._write(command.destination, moved.reshape(destination.shape))

    def _compute(self, command: Compute) -> None:
        result = TensorType(command.output.shape, DType.INT64 if command.keeps else command.output.dtype)
        sums = self._kept_sums if command.resumes else None
        has_its_sums = not command.resumes or (sums and sums.shape == result.shape)
        require_liftable(has_its_sums, "an operation resumes sums that were not kept")
        operation, constants = self._decode(command)
        operands = [
            self._read(each.source)
            if isinstance(each.source, View)
            else SymbolicArray.of_constant(each.source, DType.from_numpy(each.source.dtype))
            for each in command.operands
        ]
        symbolic = SymbolicOperation(
            _without_movement(operation, operands, result.shape),
            tuple(operands),
            SymbolicArray.consecutive(0, result),  # A placeholder, until it is known to make new values.
            weights=constants[0] if command.weights else None,
            bias=constants[-1] if command.records else None,
            partial_sums=sums,
            views=(*command.feature_maps, command.output),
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
                found = self._origins_at(view)[..., 0]
                require_liftable(found.max() < CONSTANTS, "weights, scales or a table are not constant")
                self._storage.write(view, found.astype(np.uint8))
        bound = BoundCompute(command, self._storage, self._decoded)
        bound.decode()
        return bound.operation, bound.constants

    def _folded(self, symbolic: SymbolicOperation) -> SymbolicArray | None:
        """The result of an operation on constants. A broken rule is left for a run to report."""
        if not all(each.is_constant for each in symbolic.reads):
            return None
        context = Context(self._datapath)
        sums = symbolic.partial_sums.values if symbolic.partial_sums else None
        operands = [*(each.values for each in symbolic.operands), *symbolic.constants]
        try:
            values = symbolic.operation.execute(context, operands, symbolic.result.shape, sums)
        except UnpredictableError as broken:
            raise CannotLiftError(str(broken)) from None
        require_liftable(not context.hazards, "an operation on constants breaks a rule")
        return SymbolicArray.of_constant(values, symbolic.result.dtype)

    def _copied(self, symbolic: SymbolicOperation) -> SymbolicArray | None:
        """The operand that an operation passes on unchanged, as Vela's copies, pads and transposes do."""
        core, result = symbolic.operation.core, symbolic.result
        varying, *others = (each for each in symbolic.reads if not each.is_constant)
        if others or varying.dtype is not result.dtype or not is_pointwise(core.operator):
            return None
        builder, probe = TermBuilder(self._datapath, core.layer), Tensor("probe", varying.type)
        reads = [
            builder.of(probe) if each is varying else builder.constant(each.values, each.dtype)
            for each in symbolic.reads
        ]
        if symbolic.lowered(builder, reads).tensor is not probe:
            return None
        origins = np.broadcast_to(varying.origins, (*result.shape, result.dtype.itemsize))
        return SymbolicArray.of(origins, result.dtype)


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
        operands[0] = SymbolicArray.of(chosen, operands[0].dtype)
        operator = dataclasses.replace(operator, stride=(1, 1))
    core = dataclasses.replace(operation.core, operator=operator)
    return dataclasses.replace(operation, before=tuple(before), core=core)


def _moved(operator: Primitive, array: SymbolicArray, shape: Shape) -> SymbolicArray:
    """The plain operator moves each byte of the elements in turn."""
    planes = []
    for position, plane in enumerate(np.moveaxis(array.origins, -1, 0)):
        on_byte = operator
        if isinstance(operator, Upscale) and operator.fill is not None:
            on_byte = dataclasses.replace(operator, fill=operator.fill >> 8 * position & 0xFF)
        planes.append(on_byte.compute(Context(), [plane], TensorType(shape, DType.INT32)))
    return SymbolicArray.of(np.stack(planes, axis=-1, dtype=np.int32, casting="unsafe"), array.dtype)
