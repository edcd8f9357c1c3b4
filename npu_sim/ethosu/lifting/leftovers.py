"""A miscompiled stream may read scratch before it writes it. Those bytes are state of the lifted graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.machine.executor import Machine
from npu_sim.machine.memory import Region
from npu_sim.machine.program import Program


class Leftover(NamedTuple):
    """Where the bytes of the state of this name lie when a segment runs through its memories."""

    name: str
    program: Program
    region: Region
    addresses: np.ndarray


class MachineLeftovers:
    """As `MachineStates`, so that a batch goes on from the last run, and the next run from the batch."""

    def __init__(self, machine: Machine, leftovers: Sequence[Leftover]) -> None:
        self._places = [
            (
                each.name,
                machine.callees[each.program].storage.arrays[each.region].view(np.int8),
                each.addresses,
            )
            for each in leftovers
        ]

    def read(self) -> dict[str, np.ndarray]:
        return {name: memory[addresses] for name, memory, addresses in self._places}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        for name, memory, addresses in self._places:
            memory[addresses] = values[name]
