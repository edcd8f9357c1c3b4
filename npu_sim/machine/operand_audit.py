"""Statically checks that each command's operands, results and stated work agree with one another.

Our compilers' programs have this by construction. A program from a file needs the proof.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from npu_sim.errors import ProgramError
from npu_sim.ir import DType, Primitive, RuleError, Shape, TensorType, ops, require
from npu_sim.ir.graph import outside_inputs
from npu_sim.machine.memory import View
from npu_sim.machine.program import (
    Branch,
    Command,
    CommandStep,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Loop,
    Program,
    Queue,
    SynchronousCall,
    Wait,
)
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Dataflow, Npu
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.schema import Target

_MAY_BE_ZERO = ("block_dependency", "weight_buffer_bytes", "input_size")
_LARGEST_EXTENT = 1 << 31


def audit_operands(program: Program, target: Target, has_graph_operators: bool) -> None:
    """An Ethos-U's commands have no shape rules of their own, so only graph operators are held to theirs."""
    queues = [Queue.of(name) for name in target.engines]
    for position, command in enumerate(program.commands):
        try:
            if not isinstance(command, SynchronousCall):
                require(command.queue in queues, f"the queues are {', '.join(queues)}, not '{command.queue}'")
            _check(command, has_graph_operators)
            if isinstance(command, Compute) and has_graph_operators:
                _check_block(command.work, target.npu)
        except RuleError as broken:
            raise ProgramError(f"{command.layer}: command {position}: {broken}") from None
        for inner in command.programs if isinstance(command, SynchronousCall) else ():
            audit_operands(inner, target, has_graph_operators)


def _check(command: Command, has_graph_operators: bool) -> None:
    if isinstance(command, IndexedDma):
        listed = command.source if command.scatters else command.destination
        require(len(command.source.shape) == len(command.destination.shape) == 3, "both ends need three axes")
        require(command.source.shape[2] == command.destination.shape[2], "both ends need rows of one length")
        require(command.indices.shape == listed.shape[:2], f"it needs {list(listed.shape[:2])} indices")
    elif isinstance(command, Dma):
        _require_types("the destination", [command.destination], [command.source])
    elif isinstance(command, Compute):
        _check_work(command)
        _check_tile(command)
        if has_graph_operators:
            _check_operator(command)
    elif isinstance(command, HostCall):
        _require_types("what it reads", command.reads, outside_inputs(command.nodes))
        _require_types("what it writes", command.writes, command.nodes[-1].outputs)
    elif not isinstance(command, Wait):
        _check_call(command)


def _require_types(what: str, found: Sequence[Any], wanted: Sequence[Any]) -> None:
    given, needed = (", ".join(str(each.type) for each in side) or "nothing" for side in (found, wanted))
    require(given == needed, f"{what} must be {needed}, not {given}")


def _check_call(command: SynchronousCall) -> None:
    reads, tested = command.reads, list[View]()
    if isinstance(command, Branch):
        tested, reads = list(reads[:1]), reads[1:]
    elif isinstance(command, Loop):
        tested = list(command.condition.outputs)
        _require_types("what it writes", command.writes, reads)
    if isinstance(command, Branch | Loop):
        require([each.type.size for each in tested] == [1], "it needs a condition of one value")
    for program in command.programs:
        _require_types("what it reads", reads, program.inputs)
    for program in (command.body,) if isinstance(command, Loop) else command.programs:
        _require_types("what it writes", command.writes, program.outputs)


def _check_work(command: Compute) -> None:
    """The timing model reads `work` alone, so work that understates the operation would understate cycles."""
    work = command.work
    for field in fields(work):
        value = getattr(work, field.name)
        for count in value if isinstance(value, tuple) else (value,):
            if type(count) is int:
                least = int(field.name not in _MAY_BE_ZERO)
                require(least <= count < _LARGEST_EXTENT, f"work.{field.name} cannot be {count}")
    require(
        math.prod(work.output) * work.repeats >= command.output.type.size,
        f"work.output {list(work.output)} is less than the output {list(command.output.shape)}",
    )


def _check_block(work: Work, npu: Npu) -> None:
    """A larger block than the accumulators hold would be timed as if its weights were read fewer times."""
    if work.engine != MAIN_ENGINE or not work.macs or npu.array.dataflow is Dataflow.STRIPES:
        return
    sums = math.prod(map(min, work.block, work.output))
    # The array holds the sums of one step by itself.
    room = max(npu.buffers.accumulator_bytes * 8 // work.accumulator_bits, npu.macs_per_cycle)
    require(sums <= room, f"work.block has {sums:,} sums, and the accumulators hold {room:,}")


def _check_tile(command: Compute) -> None:
    if not (whole := command.tile_of):
        return
    shape = command.output.shape
    fits = len(whole.start) == len(whole.shape) == len(shape) and all(
        0 <= start <= extent - size
        for start, size, extent in zip(whole.start, shape, whole.shape, strict=True)
    )
    require(
        fits, f"tile_of puts the output {list(shape)} at {list(whole.start)}, outside {list(whole.shape)}"
    )


def _check_operator(command: Compute) -> None:
    operator, types = command.operator, list[TensorType]()
    for operand in command.operands:
        source = operand.source
        held = (
            source.type
            if isinstance(source, View)
            else TensorType(source.shape, DType.from_numpy(source.dtype))
        )
        types.append(_after(operand.steps, held))
    weights: Any = command.weights and command.weights.encoding
    records: Any = command.records and command.records.encoding
    require(
        hasattr(weights, "dtype") or not weights,
        "it has an Ethos-U's weights, which only Vela's programs may",
    )
    require(
        hasattr(records, "scaled") or not records,
        "it has an Ethos-U's records, which only Vela's programs may",
    )
    if weights:
        types.append(TensorType(weights.shape, weights.dtype))
    if command.records:
        types.append(
            TensorType((command.records.nbytes // max(records.record_bytes, 1),), records.bias_dtype)
        )
    elif command.keeps and len(types) + 1 == operator.arity:
        types.append(TensorType((1,), command.dtype))
    if isinstance(operator, ops.Resize) and types:
        operator = _ending_with(operator, types[0].shape, command.output.shape)
    (result,) = operator.output_types(types)
    require(result.dtype is command.dtype, f"{operator.name} gives {result.dtype}, not {command.dtype}")
    if not command.keeps:
        result = _after(command.steps, result)
        require(result == command.output.type, f"it gives {result}, but its output is {command.output.type}")
    if isinstance(operator, ops.Convolution):
        _check_window(command, operator, types, result)


def _ending_with(resize: ops.Resize, source: Shape, output: Shape) -> ops.Resize:
    """A tile of a resize ends where its output does, whatever the whole layer's border is."""
    axes = zip(source[1:3], output[1:3], resize.scale[::2], resize.scale[1::2], resize.offset, strict=False)
    border = tuple((made - 1) * down + offset - (taken - 1) * up for taken, made, up, down, offset in axes)
    return replace(resize, border=border)


def _after(steps: Sequence[CommandStep], value: TensorType) -> TensorType:
    for step in steps:
        if isinstance(step.operator, Primitive):
            (made,) = step.operator.output_types([value])
            require(made.dtype is step.dtype, f"{step.operator.name} gives {made.dtype}, not {step.dtype}")
        value = TensorType(value.shape, step.dtype)
    return value


def _check_window(
    command: Compute, operator: ops.Convolution, types: Sequence[TensorType], result: TensorType
) -> None:
    wanted = {
        "kind": WorkKind.DEPTHWISE if isinstance(operator, ops.DepthwiseConv2d) else WorkKind.CONVOLUTION,
        "output": result.shape[-3:],
        "input_depth": types[0].shape[-1],
        "kernel": operator.kernel(types[1].shape)[-2:],
    }
    for name, value in wanted.items():
        stated = getattr(command.work, name)
        require(stated == value, f"work.{name} must be {value}, as the operands are, not {stated}")
