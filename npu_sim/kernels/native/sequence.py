"""Runs a routine's kernel calls in order, for one group of samples after another."""

from collections.abc import Callable

import numpy as np

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import call_kernel, pointer


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    def sequence(address: int, group: int, samples: int) -> int:
        """The table holds the address of a kernel and of its arguments, for each in turn, and then zero."""
        table, first = pointer(address, np.int64), 0
        while first < samples:
            at = 0
            while table[at]:
                if call_kernel(table[at], table[at + 1], first, min(group, samples - first)):
                    return 1
                at += 2
            first += group
        return 0

    return sequence
