"""Finds a graph's states in the memories of its program, so that other code can take a run's place."""

from collections.abc import Mapping

import numpy as np

from npu_sim.ir import Graph
from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import View
from npu_sim.machine.program import Wait


class MachineStates:
    """By name, as `run_graph` takes them. A state that never changes is left out.

    A program ends by copying each update over the whole of its state, which shows where that lies.
    """

    def __init__(self, machine: Machine, graph: Graph) -> None:
        commands = (command for command in machine.program.commands if not isinstance(command, Wait))
        written = [view for command in commands for view in command.writes if view.region.persistent]
        lowest = {view.holds: view for view in sorted(written, key=lambda view: -view.base)}
        self._places = {}
        for tensor in (state.tensor for state in graph.states if state.update is not state.tensor):
            view = lowest[tensor.name]
            whole = View.dense(view.region, view.base, tensor.shape, tensor.dtype)
            self._places[tensor.name] = machine.storage.access(whole)

    def read(self) -> dict[str, np.ndarray]:
        return {name: place.read().copy() for name, place in self._places.items()}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        for name, place in self._places.items():
            place.write(values[name])
