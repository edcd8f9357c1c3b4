"""Reads Vela's raw output as a graph of one `ethos-u` layer."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.ethosu.segment import (
    FAST_SCRATCH,
    INPUTS,
    OUTPUTS,
    SCRATCH,
    CompiledOperator,
    EthosUSegment,
    Port,
)
from npu_sim.ethosu.stream import read_stream
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.vela.archive import RawArchive
from npu_sim.ir import DType, Graph, GraphBuilder, Layer, MemoryPlan, Quantization, TensorType
from npu_sim.machine.memory import Memory, View
from npu_sim.machine.program import Dma, Wait

_LAYER = Layer(0, "output_0", "ethos-u")
_SIGNED = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}
_UNSIGNED = {DType.INT8: DType.UINT8, DType.INT16: DType.UINT16}


def read(path: Path, options: LoadOptions) -> Graph:
    archive = RawArchive(read_model_bytes(path), str(path))
    segment = _segment(archive, path)
    input_count = len(archive.integers("input_offset", 1))
    inputs, variables = segment.compiled.inputs[:input_count], segment.compiled.inputs[input_count:]
    outputs = segment.compiled.outputs[: len(segment.compiled.outputs) - len(variables)]

    def described(
        role: str, ports: tuple[Port, ...]
    ) -> Iterable[tuple[str, TensorType, Quantization | None]]:
        known = archive.quantizations(f"{role}_quantization", len(ports))
        for at, (port, quantization) in enumerate(zip(ports, known, strict=True)):
            low, high = port.type.dtype.range
            fits = quantization and low <= quantization.zero_point <= high
            yield f"{role}_{at}", port.type, quantization if fits else None

    builder = GraphBuilder(path.stem)
    values = [builder.input(name, t.shape, t.dtype, known) for name, t, known in described("input", inputs)]
    states = [
        builder.state(name, np.full(t.shape, known.zero_point if known else 0), t.dtype, known)
        for name, t, known in described("variable", variables)
    ]
    with builder.layer(_LAYER.name, _LAYER.kind, _LAYER.index):
        results = builder.add_node(segment, [*values, *states])
    for result, (name, _, quantization) in zip(results, described("output", outputs), strict=False):
        result.name, result.quantization = name, quantization
    for state, result in zip(states, results[len(outputs) :], strict=True):
        result.quantization = state.quantization
        builder.update_state(state, result)
    graph = builder.finish(results[: len(outputs)])
    for tensor in graph.tensors():
        tensor.plan = segment.compiled.plan
    return graph


def _segment(archive: RawArchive, path: Path) -> EthosUSegment:
    """Variables are both its last inputs and its last outputs."""
    stream, constants = read_stream(archive.content("cmd_data"), _LAYER), archive.content("weight_data")
    scratch, fast = (
        sum(archive.integers(f"{name}_shape", 1).tolist()) for name in ("scratch", "scratch_fast")
    )
    inputs, outputs = _ports(archive, "input", path), _ports(archive, "output", path)
    variables = _ports(archive, "variable", path) if "variable_offset" in archive else ()
    if min(scratch, fast) < 0 or not outputs:
        raise ModelError(f"{path} is damaged: it has a scratch of negative size, or no output")
    ports = (*inputs, *outputs, *variables)
    ends = [
        max((port.base + port.type.nbytes for port in ports if port.region == region), default=0)
        for region in (SCRATCH, INPUTS, OUTPUTS)
    ]
    has_cache = any(each.fields.get("region") == FAST_SCRATCH for each in stream.instructions)
    compiled = CompiledOperator(
        _LAYER,
        stream,
        constants,
        scratch,
        fast if has_cache else None,
        (*inputs, *variables),
        (*outputs, *variables),
        MemoryPlan(max(scratch, ends[0]) + sum(ends[1:]), len(constants)),
        Memory.EXTERNAL if has_cache else Memory.SRAM,
    )
    return _with_signedness(EthosUSegment.of(compiled), len(inputs), len(outputs))


def _ports(archive: RawArchive, role: str, path: Path) -> tuple[Port, ...]:
    shapes = archive.integers(f"{role}_shape", 2).tolist()
    columns = [archive.integers(f"{role}_{name}", 1).tolist() for name in ("elem_size", "region", "offset")]
    if any(len(column) != len(shapes) for column in columns):
        raise ModelError(f"{path} is damaged: its arrays '{role}_*' differ in length")
    ports = []
    for at, (shape, size, region, offset) in enumerate(zip(shapes, *columns, strict=True)):
        limits.check_shape(f"{role}_{at}", shape)
        is_placed = region in (SCRATCH, INPUTS, OUTPUTS) and offset >= 0
        if size not in _SIGNED or min(shape, default=1) < 1 or not is_placed:
            raise ModelError(
                f"{path}: {role} {at} cannot be {shape} of {size}-byte elements, at offset {offset} of "
                f"region {region}"
            )
        ports.append(Port(region, offset, TensorType(tuple(shape), _SIGNED[size])))
    return tuple(ports)


def _with_signedness(segment: EthosUSegment, input_count: int, output_count: int) -> EthosUSegment:
    """The file states only each element's size. The first operation to read an input shows whether it is
    unsigned, and so does the last to write an output.
    """
    operations = [each for each in segment.program.all_commands() if not isinstance(each, Wait | Dma)]
    reads = [view for operation in operations for view in operation.reads]
    writes = [view for operation in reversed(operations) for view in operation.writes]

    def typed(port: Port, views: list[View]) -> Port:
        region, end = segment.regions[port.region], port.base + port.type.nbytes
        for view in (view for view in views if view.region is region):
            bounds = [piece.bounds(view.dtype.itemsize) for piece in view.pieces]
            if any(low < end and port.base < high for low, high in bounds):
                is_unsigned = view.dtype is _UNSIGNED.get(port.type.dtype)
                return port._replace(type=TensorType(port.type.shape, view.dtype)) if is_unsigned else port
        return port

    old = segment.compiled
    inputs = (*(typed(port, reads) for port in old.inputs[:input_count]), *old.inputs[input_count:])
    outputs = (*(typed(port, writes) for port in old.outputs[:output_count]), *old.outputs[output_count:])
    if (inputs, outputs) == (old.inputs, old.outputs):
        return segment
    return EthosUSegment.of(dataclasses.replace(old, inputs=inputs, outputs=outputs))
