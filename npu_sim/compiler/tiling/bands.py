"""Fits a task into the buffer of an array that loads its whole input before it starts.

The input takes whole banks, and weights stream through the others, one group of kernels at least. An input
that leaves too few is cut into bands of rows, or parts of a row. A very deep layer may be cut in depth,
or run with fewer kernels than a group.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from npu_sim.compiler.hierarchy import Hierarchy
from npu_sim.compiler.tasks import NpuTask
from npu_sim.compiler.tiling.buffering import Scratch
from npu_sim.compiler.tiling.tiles import TaskTile, Tiling
from npu_sim.errors import DoesNotFitError
from npu_sim.ir.sizes import ceil_div, round_up
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute
from npu_sim.machine.timing.stripes import group_kernels
from npu_sim.machine.work import WorkKind

_DEPTH_UNIT = 16
"""A cut in depth falls on a multiple of this many channels."""


class BankSplit(NamedTuple):
    """How the operations of one tiling share the buffer. Sizes are in bytes, of whole banks."""

    input_bytes: int
    weight_bytes: int
    holds_all_weights: bool


class ArrayBuffer:
    """`room` is what kept weights leave of the buffer. `is_kept` says that this task's are among them."""

    def __init__(self, task: NpuTask, hierarchy: Hierarchy, room: int, is_kept: bool = False) -> None:
        self._task, self._target, self._is_kept = task, hierarchy.target, is_kept
        self._spec, self._bank = hierarchy.specs[Memory.SRAM], hierarchy.bank_bytes[Memory.SRAM]
        self._room = room - room % self._bank

    def tilings(self) -> list[Tiling]:
        """Those that fit. A task that fits whole is not cut."""
        whole = Tiling(self._task, self._task.output.shape)
        return [whole] if self.split(whole) else list(filter(self.split, self._cuts()))

    def split(self, tiling: Tiling) -> BankSplit | None:
        """None if the largest tile's input and one group of kernels do not fit."""
        spec, bank = self._spec, self._bank
        inputs, group, weights = (round_up(size, bank) for size in self._needs(tiling))
        for_input = spec.input_banks * bank if spec.input_banks else inputs
        for_weights = spec.weight_banks * bank if spec.weight_banks else self._room - for_input
        if self._is_kept:
            group = for_weights = 0
        if inputs > for_input or group > for_weights or for_input + for_weights > self._room:
            return None
        return BankSplit(for_input, min(for_weights, weights), self._is_kept or weights <= for_weights)

    def buffers(self, split: BankSplit) -> list[Scratch]:
        return self._named(split.input_bytes, split.weight_bytes)

    def least_buffers(self) -> list[Scratch]:
        """What the finest cut needs. Raises DoesNotFitError if that exceeds a fixed share of the banks."""
        spec = self._spec
        inputs, group, _ = min(map(self._needs, self._cuts()), key=lambda needs: sum(needs[:2]))
        shares = {"input_banks": spec.input_banks, "weight_banks": spec.weight_banks}
        for (field, banks), need in zip(shares.items(), self._named(inputs, group), strict=True):
            if banks and need.size > banks * self._bank:
                raise DoesNotFitError(
                    f"the model does not fit: '{need.name}' needs {ceil_div(need.size, self._bank)} banks of "
                    f"{self._bank:,} bytes, and memory.sram.{field} is {banks}",
                    need.size * (spec.banks or 1) // banks + (spec.banks or 1),
                    {need.name: need.size},
                )
        return self._named(
            (spec.input_banks or 0) * self._bank or inputs, (spec.weight_banks or 0) * self._bank or group
        )

    def stated(self, command: Compute, before: Compute | None, split: BankSplit) -> Compute:
        """The command with its banks for weights, and whether the one `before` left them there."""
        remain = split.holds_all_weights and before is not None and before.weights == command.weights
        work = dataclasses.replace(
            command.work,
            weight_buffer_bytes=split.weight_bytes,
            reuses_weights=self._is_kept or (remain and command.weights is not None),
        )
        return dataclasses.replace(command, work=work)

    def _named(self, input_bytes: int, weight_bytes: int) -> list[Scratch]:
        sizes = {"input": input_bytes, "weight": weight_bytes}
        name = self._task.output.buffer.name
        return [Scratch(f"{name}: {role} banks", Memory.SRAM, size) for role, size in sizes.items()]

    def _needs(self, tiling: Tiling) -> tuple[int, int, int]:
        """The bytes of the largest tile's input, of one group of its kernels, and of all of them."""
        task, npu = self._task, self._target.npu
        *pixels, depth = (dep.widest(tiling.largest) for dep in task.access_pattern[0])
        work = TaskTile(task, tuple(map(range, tiling.largest))).work()
        depth, kernels, is_dense = tiling.terms or depth, work.output[2], work.kind is WorkKind.CONVOLUTION
        inputs = math.prod(pixels) * round_up(depth * work.input_bits // 8, npu.bus.atom_bytes or 1)
        taps = math.prod(task.weights.shape[1:-1] if task.weights and is_dense else work.kernel)
        kernel_bytes = ceil_div(taps * (depth if is_dense else 1) * work.weight_bits, 8)
        group = min(group_kernels(work, npu.array), kernels)
        return inputs, group * kernel_bytes, round_up(kernels * kernel_bytes, self._spec.beat_bytes)

    def _cuts(self) -> Iterator[Tiling]:
        task, (*area, channels) = self._task, self._task.output.shape
        areas = [tuple(area)]
        for axis, granule in enumerate(task.granules[:-1]):
            for length in _even_lengths(area[axis], granule):
                area[axis] = length
                areas.append(tuple(area))
        yield from (Tiling(task, (*each, channels)) for each in areas)
        # Partial sums stay in the accumulators, which limits the channels of a tile that is cut in depth.
        if task.reduction_axes and (kept := self._target.support.kept_sums // math.prod(area)):
            for terms in _even_lengths(task.reduction_length, _DEPTH_UNIT):
                yield Tiling(task, (*area, min(channels, kept)), terms=terms)
        kernels = min(self._target.npu.array.columns, channels)
        while (kernels := kernels // 2) and not kernels % task.granules[-1]:
            yield from (Tiling(task, (*each, kernels)) for each in areas)


def _even_lengths(extent: int, granule: int) -> list[int]:
    """For each number of parts from two up, the least length that covers `extent`. Longest first."""
    lengths, units = [], ceil_div(extent, granule)
    length = units
    while length > 1:
        length = ceil_div(units, ceil_div(units, length - 1))
        lengths.append(length * granule)
    return lengths
