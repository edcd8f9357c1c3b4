"""What the compiler relies on, over random programs."""

import dataclasses
import itertools
import math
import random

import pytest

import npu_sim
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.timing import block_geometry
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.timing.cost_cache import job_start_cycles
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Dataflow
from npu_sim.target.loader import builtin_names
from npu_sim.target.placement import holding
from tests.machine.timing.programs import DRAIN, program, random_commands

SEEDS = range(12)
FASTER = {"bytes_per_cycle": (1.01, 1.5, 8), "read_latency_cycles": (0.9, 0), "write_latency_cycles": (0.5,)}
WITH_BLOCK_BUFFERS = [
    name for name in builtin_names() if npu_sim.load_target(name).npu.array.dataflow is not Dataflow.STRIPES
]


@pytest.fixture(params=builtin_names(), scope="module")
def target(request):
    return npu_sim.load_target(request.param)


@pytest.fixture(scope="module")
def samples(target):
    return [random_commands(random.Random(seed), target) for seed in SEEDS]


def test_cycles_add_up_across_empty_queues(target, samples):
    for first, second in itertools.pairwise(samples):
        apart = count_cycles(first, target) + count_cycles(second, target)
        assert count_cycles([*first, *DRAIN, *second], target) == apart


def test_a_faster_memory_never_adds_cycles(target, samples):
    before = [count_cycles(commands, target) for commands in samples]
    for memory, (field, factors) in itertools.product(target.memories, FASTER.items()):
        slower, value = before, getattr(target.memories[memory], field)
        for factor in factors:
            changed = npu_sim.load_target(target, {f"memory.{memory}.{field}": value * factor})
            faster = [count_cycles(commands, changed) for commands in samples]
            assert all(new <= old for new, old in zip(faster, slower, strict=True)), (memory, field, factor)
            slower = faster


def test_neither_the_size_of_sram_nor_aligned_addresses_count(target, samples):
    small = npu_sim.load_target(target, {"memory.sram.size_bytes": 4096})
    for commands in samples:
        assert count_cycles(list(map(moved, commands)), small) == count_cycles(commands, target)


def moved(command):
    name = {Dma: "source", Compute: "output"}.get(type(command))
    return (
        dataclasses.replace(command, **{name: dataclasses.replace(getattr(command, name), base=4112)})
        if name
        else command
    )


def test_no_estimate_beats_the_array_or_a_memory(target, samples):
    for commands in samples:
        estimate = estimate_program(program(commands), target)
        assert all(row.cycles * target.macs_per_cycle >= row.macs for row in estimate.layers)
        for name, memory in target.memories.items():
            clocks = estimate.npu_cycles * (memory.clock_mhz or target.npu.clock_mhz) / target.npu.clock_mhz
            ways = estimate.bytes_read[name], estimate.bytes_written[name]
            assert clocks * memory.ports * memory.bytes_per_cycle >= (max if memory.duplex else sum)(ways)
        touched = [view for each in commands if isinstance(each, Dma) for view in each.reads + each.writes]
        assert sum(estimate.bytes_moved.values()) >= sum(view.nbytes for view in touched)


def test_every_cycle_has_one_layer_and_one_cause(target, samples):
    for commands in samples:
        estimate = estimate_program(program(commands), target)
        placed = holding(target, estimate.external_bytes)
        assert estimate.npu_cycles == count_cycles(commands, placed) + job_start_cycles(placed)
        assert all(row.cycles == sum(row.causes.values()) for row in estimate.layers)
        assert max(interval.end for interval in estimate.timeline) == estimate.npu_cycles
        for engine in ("compute", "dma"):
            edges = [
                edge for each in estimate.timeline if each.engine == engine for edge in (each.start, each.end)
            ]
            assert edges == sorted(edges)


@pytest.mark.parametrize("target", WITH_BLOCK_BUFFERS, indirect=True)
def test_chosen_blocks_fit_the_buffers(target):
    rng, buffers = random.Random(0), target.npu.buffers
    for _ in range(40):
        shape, kind = tuple(rng.randint(1, 300) for _ in range(3)), rng.choice(list(WorkKind))
        depth = rng.randint(1, 500) if kind in block_geometry.SUMS_CHANNELS else shape[2]
        kernel, stride = (rng.choice([1, 3, 7]),) * 2, (rng.randint(1, 2),) * 2
        work = with_best_block(Work(kind, shape, depth, (1, 1, 1), kernel, stride), target)
        assert 2 * 4 * math.prod(work.block) <= buffers.accumulator_bytes
        assert 2 * block_geometry.slice_bytes(work, buffers) <= buffers.input_bytes
        assert all(size <= most for size, most in zip(work.block, buffers.max_block, strict=True))


def test_shallow_inputs_take_several_taps_in_a_step():
    target = npu_sim.load_target("ethos-u55-128")
    orders = [
        with_best_block(Work(WorkKind.CONVOLUTION, (16, 16, 32), depth, (1, 1, 1), (3, 3)), target)
        for depth in (3, 64)
    ]
    assert [work.part_kernel for work in orders] == [True, False]
