"""Cycles of named engines, cores and memories, worked out from round numbers.

STRIPED has 8 x 8 MACs, stripes of 16 pixels with a floor of 8 cycles, and a vector and a pooling engine that
each take one element a cycle. Its DRAM moves a beat of 8 bytes a cycle, with a latency of 50 each way.
"""

import dataclasses

import pytest

import npu_sim
from npu_sim.ir import DType
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Queue, Wait
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.machine.timing.stripes import stripe_lengths
from npu_sim.machine.work import Work, WorkKind
from tests.machine.timing.programs import (
    DRAM,
    LAYER,
    SRAM,
    addition,
    convolution,
    dma,
    feature_map,
    operation,
    program,
)

ROUND_NUMBERS = {
    "npu.array.result_cycles": 0,
    "npu.array.latency_cycles": 0,
    "npu.bus.latency_cycles": 0,
    "npu.bus.input_latency_cycles": 0,
    "npu.bus.gather_cycles": 0,
    "npu.control.operation_cycles": 10,
    "engine.sdp.latency_cycles": 20,
    "engine.pdp.start_cycles": 10,
    "engine.pdp.latency_cycles": 30,
}
STRIPED = npu_sim.load_target("nvdla-small", ROUND_NUMBERS)
REFERENCE = npu_sim.load_target("reference")
VECTOR = npu_sim.load_target(REFERENCE, {"engine.v.kind": "vector", "engine.v.elements_per_cycle": 2})
STREAM = Region("stream", Memory.STREAM, 1 << 20)


def estimated(commands, target=STRIPED, **settings):
    estimate = estimate_program(program(commands), npu_sim.load_target(target, settings))
    assert estimate.npu_cycles == sum(estimate.causes.values())
    assert min(estimate.causes.values()) > 0
    return estimate


def from_dram(output, depth, kernel=(1, 1), **details):
    return convolution(output, depth, kernel, region=DRAM, weights_in=DRAM, **details)


def streamed(first, work, operands=()):
    """`first`, and an operation that takes its results as they are made."""
    passed = View.dense(STREAM, 0, first.output.shape, DType.INT32)
    head = dataclasses.replace(first, output=passed, work=dataclasses.replace(first.work, chained=True))
    return [head, operation(work, [passed, *operands], feature_map(work.output, DRAM))]


def pool(output, kernel):
    return Work(WorkKind.POOL, output, output[2], output, kernel, kernel, engine="pdp")


@pytest.mark.parametrize(
    ("pixels", "lengths"),
    [(1, [1]), (16, [16]), (17, [8, 9]), (31, [8, 8, 15]), (32, [16, 16]), (52, [16, 16, 8, 12])],
)
def test_the_last_stripes_are_halved(pixels, lengths):
    assert [
        size for size, count in stripe_lengths(pixels, STRIPED.npu.array) for _ in range(count)
    ] == lengths


def test_the_arithmetic_waits_for_the_whole_input():
    estimate = estimated([from_dram((8, 8, 16), 16, (3, 3))])
    input_beats, weight_beats, groups, passes = 8 * 8 * 2, 16 * 16 * 9 // 8, 2, 9 * 2
    assert estimate.causes == {
        "fill": 10 + 50,
        "external memory": input_beats + weight_beats // groups,  # The second group loads meanwhile.
        "mac": groups * passes * 64,
        "sdp engine": 16 * 8 - 16,  # The last stripe's results begin to leave with its last pass.
        "drain": 20 + 50,
    }
    assert estimate.bytes_read["external"] == 8 * (input_beats + weight_beats)
    assert estimate.bytes_written["external"] == 8 * 8 * 16


def test_a_short_stripe_costs_the_floor():
    causes = estimated([from_dram((1, 1, 8), 256)]).causes
    assert (causes["mac"], causes["weight feed"]) == (256 // 8, 7 * 256 // 8)


def test_channels_are_padded_to_atoms():
    estimate = estimated([from_dram((4, 4, 9), 3)])
    assert estimate.bytes_read["external"] == 4 * 4 * 8 + 32  # 27 weights fill four entries.
    assert estimate.bytes_written["external"] == 4 * 4 * 16


def test_weights_wait_for_room_in_the_banks():
    group_bytes, groups = 8 * 9 * 32, 4

    def waiting(**details):
        return estimated([from_dram((4, 4, 32), 32, (3, 3), **details)]).causes["external memory"]

    first = 4 * 4 * 4 + group_bytes // 8
    assert waiting(weight_buffer_bytes=2 * group_bytes) == first
    # With room for one group, each is asked for when the one before is done, while its results leave.
    each = 50 + group_bytes // 8 - (16 * 8 - 16)
    assert waiting(weight_buffer_bytes=group_bytes) == first + (groups - 1) * each
    assert waiting(reuses_weights=True) == 4 * 4 * 4


def test_a_full_result_buffer_exposes_the_latency_of_the_array():
    def cycles(pixels):
        settings = {"npu.array.latency_cycles": 40, "npu.array.result_buffer_pixels": pixels}
        return estimated([from_dram((8, 8, 8), 8)], **settings).npu_cycles

    assert cycles(16) - cycles(32) == (64 // 16 - 1) * 40


def test_a_lone_engine_is_bound_by_its_rate_or_its_reads_in_flight():
    lone = operation(pool((4, 4, 8), (2, 2)), [feature_map((8, 8, 8), DRAM)], feature_map((4, 4, 8), DRAM))
    assert estimated([lone]).causes == {"fill": 10 + 50, "pdp engine": 8 * 8 * 8, "drain": 30 + 50}
    slow = estimated([lone], **{"memory.external.read_latency_cycles": 200})
    assert slow.causes["pdp engine"] + slow.causes["external memory"] == (64 // 8 - 1) * 200 + 8 * 8


def test_streamed_engines_run_at_the_pace_of_the_slowest():
    job = streamed(from_dram((8, 8, 8), 8), pool((4, 4, 8), (2, 2)))
    estimate = estimated(job, **{"engine.pdp.elements_per_cycle": 0.5})
    assert estimate.causes["mac"] + estimate.causes["pdp engine"] == 8 * 8 * 8 * 2
    assert estimate.causes["drain"] == 20 + 30 + 50  # The results pass through the vector engine too.
    assert estimate.bytes_written["external"] == 4 * 4 * 8
    assert [each.engine for each in estimate.timeline] == ["compute", "pdp"]


def test_a_residual_is_hidden_until_its_reads_in_flight_run_out():
    alone = from_dram((8, 8, 8), 8)
    job = streamed(alone, addition((8, 8, 8), engine="sdp").work, [feature_map((8, 8, 8), DRAM)])
    assert estimated(job).npu_cycles - estimated([alone]).npu_cycles == 16  # Its first window takes the bus.
    slow = estimated(job, **{"memory.external.read_latency_cycles": 400})
    assert slow.npu_cycles > 400 + (64 // 16 - 1) * 400


def test_engines_run_side_by_side_until_a_wait():
    first, second = convolution((8, 8, 16), 16, (3, 3)), addition((8, 8, 32), engine="v")
    alone = [count_cycles([each], VECTOR) for each in (first, second)]
    assert alone[1] == 4 + 64 // 32 + 8 * 8 * 32 // 2 + 4  # The first result needs a burst of each input.
    assert estimated([first, Wait(LAYER, Queue.COMPUTE), second], VECTOR).npu_cycles == sum(alone)
    for order in ([first, second], [second, first]):
        together = estimated(order, VECTOR)
        assert max(alone) <= together.npu_cycles < sum(alone) - 300
        assert {each.engine for each in together.timeline} == {"compute", "v"}


def test_cores_share_an_operation_and_each_reads_its_own_operands():
    layer, settings = convolution((8, 8, 64), 64, (3, 3)), {"memory.sram.bytes_per_cycle": 1024}
    one, four = (estimated([layer], REFERENCE, **settings, **{"npu.count": count}) for count in (1, 4))
    assert four.causes["mac"] == one.causes["mac"] // 4
    assert four.bytes_read["sram"] > one.bytes_read["sram"] + 8 * 8 * 64
    assert 0.9 < four.mac_use <= 1


@pytest.mark.parametrize("name", ["reference", "nvdla-small"])
def test_sparse_and_int4_weights_shorten_the_sums(name):
    settings = {"npu.array.sparsity": "2:4", "npu.array.int4_speedup": 2, "memory.sram.bytes_per_cycle": 1024}
    estimates = [
        estimated([convolution((8, 8, 16), 64, (3, 3), **details)], name, **settings)
        for details in ({}, {"sparse": True}, {"weight_bits": 4}, {"sparse": True, "weight_bits": 4})
    ]
    assert [estimates[0].causes["mac"] / each.causes["mac"] for each in estimates] == [1, 2, 2, 4]
    assert all(each.mac_use <= 1 for each in estimates)


def test_a_memory_counts_cycles_of_its_own_clock():
    half_speed = npu_sim.load_target(REFERENCE, {"memory.external.clock_mhz": 250})
    assert count_cycles([dma(4096)], half_speed) == 16 + 2 * (100 + 4096 // 8) + 4


def test_ports_serve_different_readers_but_do_not_speed_up_one():
    ported = npu_sim.load_target(REFERENCE, {"memory.external.ports": 2, "memory.sram.ports": 4})
    assert count_cycles([dma(4096)], ported) == count_cycles([dma(4096)], REFERENCE)
    layer = convolution((1, 1, 64), 256)
    assert estimated([layer], ported).causes["sram"] == 256 * 64 // 32  # The weights' port alone.


def test_a_named_memory_has_its_own_traffic_and_cause():
    settings = {
        "memory.l2.size_bytes": 1 << 20,
        "memory.l2.bytes_per_cycle": 4,
        "memory.sram.filled_from": "l2",
    }
    l2 = Region("l2", Memory("l2"), 1 << 20)
    estimate = estimated([convolution((1, 1, 64), 256, region=SRAM, weights_in=l2)], REFERENCE, **settings)
    assert estimate.causes["l2 memory"] == 256 * 64 // 4
    assert estimate.bytes_read["l2"] == 256 * 64
