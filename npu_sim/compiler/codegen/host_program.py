"""Emits the program of a graph that the host drives: it calls compiled NPU segments, and runs the rest."""

import dataclasses
from collections.abc import Callable

from npu_sim.compiler.allocation.footprint import adapters, kernels, reserve_memory
from npu_sim.compiler.allocation.linker import StageCommands, link
from npu_sim.compiler.buffers import TensorAccess, TensorBuffer, views_of
from npu_sim.compiler.placement import is_view
from npu_sim.compiler.task_builder import TaskBuilder
from npu_sim.compiler.tasks import UntiledTask
from npu_sim.ir import Graph, Layer, TensorType
from npu_sim.ir.passes.fusion import FusionGroup
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Call, Program
from npu_sim.machine.segment import Segment
from npu_sim.target.schema import Target

HostReason = Callable[[Layer], str]
"""Says why a layer runs on the host."""


def left_by_compiler(layer: Layer) -> str:
    return "the compiler that made this file left it to the CPU"


def hosted_program(graph: Graph, target: Target, on_host: HostReason) -> Program:
    """The program does not depend on the SRAM's size, and is not checked against the target's sizes."""
    return reserve_memory(_commands(graph, target, on_host), graph, target)


def _commands(graph: Graph, target: Target, on_host: HostReason) -> Program:
    """A program whose values are all in `Memory.HOST`, so that it takes none of the target's memory."""
    workload = _HostTaskBuilder(graph, target, on_host).workload()
    tasks = [task for task in workload.tasks if isinstance(task, UntiledTask)]
    stages = [StageCommands([task.command(views_of(task.reads), views_of(task.writes))]) for task in tasks]
    program = link(stages, views_of(workload.inputs), views_of(workload.outputs))
    regions = tuple(region for region in program.regions if region.memory is Memory.HOST)
    return dataclasses.replace(program, regions=regions, allocations=())


class _HostTaskBuilder(TaskBuilder):
    """Makes a call of each compiled segment, and a host kernel of every other layer."""

    def __init__(self, graph: Graph, target: Target, on_host: HostReason) -> None:
        super().__init__(graph, target, lambda body: _commands(body, target, on_host))
        self._on_host = on_host
        self._interface_memory = self._constant_memory = Memory.HOST
        self._adapters = adapters(graph)
        working = [node for node in graph.nodes if not is_view(node.operator)]
        programs = [node.operator.program for node in working if isinstance(node.operator, Segment)]
        self._working_layers = {node.layer for node in working}
        self._working_layers |= {command.layer for program in programs for command in program.commands}

    def _units(self) -> list[FusionGroup]:
        return kernels(self._graph)

    def _add(self, unit: FusionGroup) -> None:
        if isinstance(unit.core.operator, Segment):
            self._add_call(Call, unit.core, [unit.core.operator.program])
        else:
            super()._add(unit)

    def _is_view(self, unit: FusionGroup) -> bool:
        """A layer that only reshapes or slices is still a kernel, which copies."""
        node = unit.core
        if not super()._is_view(unit):
            return False
        return node.layer in self._working_layers or node.inputs[0] in self._values or node in self._adapters

    def _host_reason(self, unit: FusionGroup) -> str:
        return self._on_host(unit.core.layer)

    def _copy(self, layer: Layer, source: TensorAccess, destination: TensorAccess) -> None:
        """A board updates state in place, so this copy must cost no cycles: a call to an empty program."""
        region = Region("copy", Memory.HOST, source.type.nbytes)
        ends = (View.dense(region, 0, source.shape, source.dtype),)
        nothing = Program((region,), (), ends, ends)
        self._tasks.append(
            UntiledTask(layer, (source,), (destination,), lambda r, w: Call(layer, r, w, nothing))
        )

    def _fresh(self, name: str, type_: TensorType) -> TensorAccess:
        return TensorAccess.dense(TensorBuffer(name, type_.nbytes, Memory.HOST), type_)
