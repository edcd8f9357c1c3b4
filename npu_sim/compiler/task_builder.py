"""Lowers a graph to tasks: fuses it, places each job on engines or the host, and creates buffers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from npu_sim.compiler.brick_layout import with_bricks
from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, aligned
from npu_sim.compiler.forms import with_shared_forms
from npu_sim.compiler.hierarchy import Hierarchy
from npu_sim.compiler.jobs import Job, JobPart, form_jobs
from npu_sim.compiler.placement import Placement, is_view
from npu_sim.compiler.tasks import (
    PASSED_ON,
    EngineOperation,
    NpuTask,
    ReadToEnd,
    Task,
    TaskInput,
    UntiledTask,
    Workload,
)
from npu_sim.compiler.weights import ConstantWeights
from npu_sim.ir import DType, Graph, Layer, Node, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.fused import Step
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.passes.fusion import FusionGroup, fuse, steps_of
from npu_sim.machine.encodings import Encoded, PackedRecords, PackedTable, Records
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import (
    Branch,
    CommandStep,
    Dma,
    HostCall,
    IndexedDma,
    Loop,
    Program,
    ScaleByRecords,
    SynchronousCall,
)
from npu_sim.target.schema import Target

BodyCompiler = Callable[[Graph], Program]


def build_tasks(
    graph: Graph, target: Target, compile_body: BodyCompiler, fuses_pools: bool = True
) -> Workload:
    workload = TaskBuilder(graph, target, compile_body, fuses_pools).workload()
    return with_shared_forms(with_bricks(workload) if target.npu.bus.output_run_channels else workload)


class TaskBuilder:
    """Walks the fused operations in order. Reshapes and slices become aliases, and need no task."""

    def __init__(
        self, graph: Graph, target: Target, compile_body: BodyCompiler, fuses_pools: bool = True
    ) -> None:
        self._target, self._fuses_pools = target, fuses_pools
        self._graph, self._support, self._compile_body = graph, target.support, compile_body
        external = target.memory.external
        self._interface_memory = Memory.EXTERNAL if external and external.writable else None
        self._hierarchy = Hierarchy(target)
        self._constant_memory = self._hierarchy.constant_memory
        self._values = {tensor: tensor.data for tensor in graph.tensors() if tensor.data is not None}
        self._placement = Placement(target, self._values)
        self._accesses: dict[Tensor, TensorAccess] = {}
        self._tasks: list[Task] = []

    def workload(self) -> Workload:
        graph = self._graph
        inputs = [self._new(tensor) for tensor in graph.inputs]
        for state in graph.states:
            memory = self._interface_memory or self._hierarchy.state_memory
            self._accesses[state.tensor] = _initialized(state.tensor, state.initial, memory, persistent=True)
        for unit in self._units():
            if isinstance(unit, Job):
                self._add_job(unit)
            else:
                self._add(unit)
        last_layer = graph.nodes[-1].layer if graph.nodes else Layer(0, graph.name, ops.Identity.name)
        changing = [state for state in graph.states if state.update is not state.tensor]
        outputs = [self._apart_from_state(tensor, last_layer) for tensor in graph.outputs]
        updates = [self._apart_from_state(state.update, last_layer) for state in changing]
        for state, update in zip(changing, updates, strict=True):
            self._copy(last_layer, update, self._accesses[state.tensor])
        for access in inputs + outputs:
            access.buffer.pinned = access.buffer.pinned or self._interface_memory
        return Workload(self._tasks, inputs, outputs, can_spill=self._interface_memory is not None)

    def _units(self) -> Sequence[FusionGroup | Job]:
        """The jobs of the NPU, and the units that are views or the host's."""
        units = fuse(self._graph)
        # Placement asks which tensors are constant, and a view of a constant is one.
        for unit in units:
            if self._is_view(unit) and unit.inputs[0] in self._values:
                self._alias(unit.core)
        return form_jobs(self._graph, units, self._placement, self._fuses_pools)

    def _is_view(self, unit: FusionGroup) -> bool:
        return is_view(unit.core.operator)

    def _add(self, unit: FusionGroup) -> None:
        operator, layer = unit.core.operator, unit.core.layer
        if self._is_view(unit):
            self._alias(unit.core)
        elif isinstance(operator, ops.CondIf):
            sides = (operator.then_graph, operator.else_graph)
            self._add_call(Branch, unit.core, map(self._compile_body, sides))
        elif isinstance(operator, ops.WhileLoop):
            parts = (operator.cond_graph, operator.body_graph)
            self._add_call(Loop, unit.core, map(self._compile_body, parts))
        else:
            reads = tuple(map(self._access, outside_inputs(unit.nodes)))
            call = partial(HostCall, layer, nodes=unit.nodes, reason=self._host_reason(unit))
            self._tasks.append(UntiledTask(layer, reads, tuple(map(self._new, unit.outputs)), call))

    def _host_reason(self, unit: FusionGroup) -> str:
        reason = self._placement.host_reason(unit)
        assert reason is not None
        return reason

    def _add_job(self, job: Job) -> None:
        unit, result = job.parts[0].unit, job.result
        if isinstance(operator := unit.core.operator, ops.Tile):
            source, layer = _repeated(self._access(unit.inputs[0]), operator.multiples), unit.core.layer
            self._copy(layer, source, self._shaped(self._new(result), source.shape, layer))
        elif result.type.size and self._gathers_few_rows(job):
            self._add_gather(unit.core)
        elif result.type.size:
            self._tasks.append(self._npu_task(job))
        else:
            self._values[result] = np.zeros(result.shape, result.dtype.numpy)

    def _gathers_few_rows(self, job: Job) -> bool:
        """An engine would read the whole table, which pays only if as many rows are asked for as it has."""
        node = job.parts[0].unit.core
        if len(job.parts) > 1 or not isinstance(node.operator, ops.Gather):
            return False
        return node.inputs[0].shape[1] > node.output.shape[1] and self._hierarchy.has_dma_for_all_homes

    def _add_gather(self, node: Node) -> None:
        """An indexed DMA, which leaves the table where it is and moves the chosen rows alone."""
        layer, (table, indices) = node.layer, map(self._access, node.inputs)
        if table.strides[-1] != table.dtype.itemsize:
            table = self._copied(table, layer)
        reads, writes = (_as_bytes(table), indices), (_as_bytes(self._new(node.output)),)
        self._tasks.append(
            UntiledTask(
                layer, reads, writes, lambda r, w: IndexedDma(layer, r[0], w[0], r[1], scatters=False)
            )
        )

    def _alias(self, node: Node) -> None:
        (source,), result = node.inputs, node.output
        if isinstance(node.operator, ops.Slice):
            box = tuple(range(at, at + n) for at, n in zip(node.operator.start, result.shape, strict=True))
            if source in self._values:
                self._values[result] = self._values[source][tuple(slice(r.start, r.stop) for r in box)]
            else:
                self._accesses[result] = self._access(source).sliced(box)
        elif source in self._values:
            self._values[result] = self._values[source].reshape(result.shape)
        else:
            self._accesses[result] = self._shaped(self._access(source), result.shape, node.layer)

    def _npu_task(self, job: Job) -> NpuTask:
        loads: list[Dma] = []
        inputs: list[TaskInput] = []
        first, weights = self._operation(job.parts[0], inputs, loads)
        operations = [first]
        for part in job.parts[1:]:
            operation, last = self._operation(part, inputs, loads)[0], operations[-1]
            is_step = operation.sources == (PASSED_ON,) and isinstance(operation.operator, ops.Elementwise)
            if is_step and operation.engine == last.engine:
                # A stage with no operand in memory is one more step of the command before it.
                steps = (*last.steps, Step(operation.layer, operation.operator, operation.dtype))
                operations[-1] = dataclasses.replace(
                    last, steps=steps, name=operation.name, result=operation.result
                )
            else:
                operations.append(operation)
        last = operations[-1]
        if (writer := self._placement.writer_for(last.engine)) != last.engine:
            operations[-1:] = (
                dataclasses.replace(last, name=f"{last.name}: unwritten"),
                last.passed_through(writer),
            )
        output = self._shaped(self._new(job.result), last.result.shape, last.layer)
        return NpuTask(tuple(operations), tuple(inputs), weights, output, tuple(loads))

    def _operation(
        self, part: JobPart, inputs: list[TaskInput], loads: list[Dma]
    ) -> tuple[EngineOperation, ConstantWeights | None]:
        """Adds what it reads from memory to the task's `inputs`, and its tables to `loads`."""
        unit = part.unit
        core, after = unit.core, steps_of(unit.after)
        operator, dtype = core.operator, core.output.dtype
        assert isinstance(operator, Primitive)
        if isinstance(operator, ops.Table):
            operator, dtype, after = ops.Identity(), core.inputs[0].dtype, [core, *after]
        steps = [self._step(node, loads) for node in after]
        weights = self._constant_weights(unit, steps)
        sources: list[int] = []
        passed_steps: tuple[CommandStep, ...] = ()
        for position in range(1 if weights else len(core.inputs)):
            before = tuple(self._step(node, loads) for node in steps_of(unit.before[position]))
            if position == part.passed_on:
                sources, passed_steps = [*sources, PASSED_ON], before
            else:
                sources.append(len(inputs))
                inputs.append(TaskInput(self._source(part, position), before))
        pattern = operator.access_pattern(part.input_shapes)
        if isinstance(operator, ops.Staged):
            pattern[0] = tuple(ReadToEnd.of(dep, part.shape) for dep in pattern[0])
        types = [tensor.type for tensor in core.inputs]
        operation = EngineOperation(
            core.layer,
            part.engine,
            operator,
            tuple(sources),
            tuple(8 * tensor.dtype.itemsize for tensor in unit.inputs[: len(sources)]),
            passed_steps,
            pattern,
            dtype,
            tuple(steps),
            unit.outputs[0].name,
            TensorType(part.shape, unit.outputs[0].dtype),
            can_split=isinstance(operator, ops.Accumulating) and operator.can_split(types),
        )
        return operation, weights

    def _source(self, part: JobPart, position: int) -> TensorAccess | np.ndarray:
        """A scalar constant is an immediate, except to a stage, which holds those as attributes."""
        core, tensor, shape = part.unit.core, part.unit.inputs[position], part.input_shapes[position]
        takes_immediates = isinstance(core.operator, ops.Elementwise) and not isinstance(
            core.operator, ops.Staged
        )
        if takes_immediates and tensor in self._values and tensor.type.size == 1:
            return self._values[tensor].reshape(shape)
        return self._shaped(self._access(tensor), shape, core.layer)

    def _step(self, node: Node, loads: list[Dma]) -> CommandStep:
        """A table is read from table RAM, so its step adds the transfer that fills it to `loads`."""
        assert isinstance(node.operator, Primitive)
        if not isinstance(node.operator, ops.Table):
            return Step(node.layer, node.operator, node.output.dtype)
        encoding, name = PackedTable(node.inputs[0].dtype), f"{node.output.name}: table"
        entries = encoding.encode(node.operator)
        stored = Region(name, self._constant_memory, aligned(len(entries)), entries)
        slot = View.of_bytes(Region(name, Memory.TABLE, stored.size), 0, len(entries))
        loads.append(Dma(node.layer, View.of_bytes(stored, 0, len(entries)), slot))
        return Step(node.layer, Encoded((slot,), encoding), node.output.dtype)

    def _constant_weights(self, unit: FusionGroup, steps: list[CommandStep]) -> ConstantWeights | None:
        """None unless the weights and bias are constant."""
        operator = unit.core.operator
        if not isinstance(operator, ops.Weighted) or not all(t in self._values for t in unit.inputs[1:]):
            return None
        weights, *bias = unit.inputs[1:]
        records = self._records(bias[0], unit.core.output.shape[-1], steps) if bias else None
        values, name = self._values[weights], unit.outputs[0].name
        return ConstantWeights(
            name, operator, values, weights.dtype, records, self._constant_memory, self._target
        )

    def _records(
        self, bias: Tensor, channels: int, steps: list[CommandStep]
    ) -> tuple[Records, PackedRecords]:
        """A leading rescale moves from `steps` into the scale records."""
        records = Records(np.broadcast_to(self._values[bias], channels))
        rescale = steps[0].operator if steps else None
        if isinstance(rescale, ops.Rescale) and PackedRecords.can_hold(rescale):
            copies = channels // len(rescale.multiplier)
            records = Records(records.bias, rescale.multiplier * copies, rescale.shift * copies)
            template = dataclasses.replace(rescale, multiplier=(), shift=())
            steps[0] = dataclasses.replace(steps[0], operator=ScaleByRecords(template))
        bias_bytes = bias.dtype.itemsize if bias.dtype.is_float else self._support.bias_bits // 8
        return records, PackedRecords(bias.dtype, bias_bytes, scaled=bool(records.multiplier))

    def _add_call(self, kind: Callable[..., SynchronousCall], node: Node, bodies: Iterable[Program]) -> None:
        programs = list(bodies)
        reads, writes = tuple(map(self._access, node.inputs)), tuple(map(self._new, node.outputs))
        sram_bytes = max(program.sram_bytes for program in programs)
        self._tasks.append(
            UntiledTask(node.layer, reads, writes, lambda r, w: kind(node.layer, r, w, *programs), sram_bytes)
        )

    def _copy(self, layer: Layer, source: TensorAccess, destination: TensorAccess) -> None:
        self._tasks.append(UntiledTask(layer, (source,), (destination,), lambda r, w: Dma(layer, *r, *w)))

    def _copied(self, access: TensorAccess, layer: Layer) -> TensorAccess:
        copy = self._fresh(f"{access.buffer.name}: copy {len(self._tasks)}", access.type)
        self._copy(layer, access, copy)
        return copy

    def _shaped(self, access: TensorAccess, shape: Shape, layer: Layer) -> TensorAccess:
        return access.reshaped(shape) or self._shaped(self._copied(access, layer), shape, layer)

    def _apart_from_state(self, tensor: Tensor, layer: Layer) -> TensorAccess:
        """Copy a result that aliases a state, because states are overwritten at the end of the run."""
        access = self._access(tensor)
        return self._copied(access, layer) if access.buffer.persistent else access

    def _access(self, tensor: Tensor) -> TensorAccess:
        if tensor not in self._accesses:
            self._accesses[tensor] = _initialized(tensor, self._values[tensor], self._constant_memory)
        return self._accesses[tensor]

    def _new(self, tensor: Tensor) -> TensorAccess:
        self._accesses[tensor] = self._fresh(tensor.name, tensor.type)
        return self._accesses[tensor]

    def _fresh(self, name: str, type_: TensorType) -> TensorAccess:
        return TensorAccess.dense(TensorBuffer(name, type_.nbytes), type_)


def _initialized(
    tensor: Tensor, values: np.ndarray, memory: Memory, persistent: bool = False
) -> TensorAccess:
    contents = (DType.INT8 if tensor.dtype is DType.INT4 else tensor.dtype).pack(values)
    buffer = TensorBuffer(tensor.name, len(contents), memory, contents, persistent)
    return TensorAccess.dense(buffer, tensor.type)


def _as_bytes(access: TensorAccess) -> TensorAccess:
    """With each contiguous row of the last axis as its bytes."""
    shape = (*access.shape[:-1], access.shape[-1] * access.dtype.itemsize)
    return dataclasses.replace(access, shape=shape, dtype=DType.UINT8, strides=(*access.strides[:-1], 1))


def _repeated(access: TensorAccess, multiples: Sequence[int]) -> TensorAccess:
    """TILE as a strided copy: each input axis gets an outer axis of stride 0, which repeats it."""
    shape = tuple(itertools.chain.from_iterable(zip(multiples, access.shape, strict=True)))
    strides = tuple(itertools.chain.from_iterable((0, stride) for stride in access.strides))
    return dataclasses.replace(access, shape=shape, strides=strides)
