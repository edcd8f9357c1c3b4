"""Cycles on `reference`, worked out from its file.

Its array makes 2x2x8 or 1x1x32 outputs from 8 input channels in a cycle, and its output stage finishes 8
elements a cycle. The SRAM moves 32 bytes a cycle with a latency of 4. The DRAM moves 8, with a latency of
100 to read and 50 to write. An operation takes 32 cycles to start and a DMA 16.
"""

import math

import pytest

import npu_sim
from npu_sim.machine.program import Queue, Wait
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.timing.estimate import estimate_program
from npu_sim.machine.timing.mac_array import output_cycles
from npu_sim.machine.timing.queues import count_cycles, simulate_queues
from npu_sim.machine.work import WorkKind
from tests.machine.timing.programs import (
    DRAIN,
    DRAM,
    LAYER,
    SRAM,
    addition,
    convolution,
    dma,
    program,
    with_records,
)
from tests.support import MODELS

REFERENCE = npu_sim.load_target("reference")


def causes(commands, target=REFERENCE):
    estimate = estimate_program(program(commands), target)
    assert estimate.npu_cycles == sum(estimate.causes.values())
    return estimate.causes


def test_a_dma_runs_at_the_rate_of_the_slower_memory():
    assert count_cycles([dma(4096)], REFERENCE) == 16 + 100 + 4096 // 8 + 4
    assert count_cycles([dma(4096, SRAM, DRAM)], REFERENCE) == 16 + 4 + 4096 // 8 + 50


def test_dmas_in_flight_pay_the_latency_once():
    assert count_cycles([dma(4096)] * 3, REFERENCE) == 16 + 100 + 3 * 4096 // 8 + 4


def test_a_convolution_is_bound_by_the_array():
    micro_blocks, taps, channel_groups = (8 // 2) * (8 // 2) * (16 // 8), 9, 16 // 8
    elements = 8 * 8 * 16
    assert causes([convolution((8, 8, 16), 16, (3, 3))]) == {
        "fill": 32 + 4 + elements // 32,  # Start, latency, and the one slice of input.
        "mac": micro_blocks * taps * channel_groups,
        "drain": elements // 8 + 4,  # The one block goes through the output stage, and is written.
    }


def test_partial_micro_blocks_cost_as_much_as_whole_ones():
    assert causes([convolution((7, 7, 9), 9, (3, 3))])["mac"] == 4 * 4 * 2 * 9 * 2


def test_a_depthwise_convolution_uses_one_multiplier_in_eight():
    layer = convolution((8, 8, 32), 32, (3, 3), kind=WorkKind.DEPTHWISE)
    assert causes([layer])["mac"] == 8 * 8 * 32 * 9 // (256 // 8)


def test_a_fully_connected_layer_is_bound_by_its_weights():
    inputs, outputs, slices = 256, 64, 256 // 32
    fetching = inputs // 32 + (slices - 1) * 4  # Each slice after the first waits out the latency too.
    assert causes([convolution((1, 1, outputs), inputs)]) == {
        "fill": 32 + 4 + math.ceil(fetching / slices),
        "sram": (inputs + inputs * outputs + outputs) // 32,
        "drain": outputs // 8 + 4,
    }


def test_an_addition_is_bound_by_the_output_stage():
    elements = 8 * 8 * 32
    assert causes([addition((8, 8, 32))]) == {
        "fill": 32 + 4 + elements // 32,
        "output stage": elements // 8,
        "drain": 4,
    }


def test_a_whole_layer_loads_computes_and_stores():
    layer = convolution((8, 8, 16), 16, (3, 3))
    commands = [dma(1024), dma(2304), *DRAIN, layer, *DRAIN, dma(1024, SRAM, DRAM)]
    loading, computing, storing = 16 + 100 + (1024 + 2304) // 8 + 4, 68 + 576 + 132, 16 + 4 + 1024 // 8 + 50
    estimate = estimate_program(program(commands), REFERENCE)
    assert estimate.npu_cycles == loading + computing + storing
    assert estimate.causes["dma"] == loading + storing
    assert estimate.latency_ms == pytest.approx(estimate.npu_cycles / 500_000)
    assert estimate.bytes_moved["external"] == 1024 + 2304 + 1024


def test_a_compiled_fully_connected_layer():
    inputs, outputs, record_bytes = 64, 16, 6 + 4 + 1
    fetched = inputs + outputs * (inputs + record_bytes)
    loading = 16 + 100 + fetched // 8 + 4
    filling = 32 + 4 + (inputs // 32 + 4) // 2  # The first of two slices.
    computing = filling + (fetched + outputs) // 32 + outputs // 8 + 4
    storing = 16 + 4 + outputs // 8 + 50
    estimate = npu_sim.Emulator(npu_sim.load(MODELS / "fully_connected.tosa"), REFERENCE).estimate()
    assert estimate.npu_cycles == loading + computing + storing


def test_a_prefetch_hides_behind_an_operation():
    layer = convolution((8, 8, 16), 16, (3, 3))
    assert count_cycles([layer, dma(2304), Wait(LAYER, Queue.DMA), layer], REFERENCE) == 2 * (68 + 576 + 132)


def test_an_independent_operation_fills_while_the_one_before_runs():
    layer = convolution((8, 8, 16), 16, (3, 3), block_dependency=3)
    assert count_cycles([layer, layer], REFERENCE) == 68 + 2 * 576 + 132


def test_few_pixels_wait_for_the_weight_feed_of_an_ethos_u():
    """A step of 8 x 32 weights takes 4 cycles for each micro-block, but 32 to load."""
    steps = (64 // 8) * (64 // 32)
    found = causes([convolution((2, 2, 64), 64)], npu_sim.load_target("ethos-u55-256"))
    assert (found["mac"], found["weight feed"]) == (steps * 4, steps * 28)


def test_few_pending_reads_make_latency_the_limit():
    target = npu_sim.load_target("reference", {"memory.external.pending_reads": 2})
    bursts, beats = 4096 // 64, 64 // 16
    assert count_cycles([dma(4096)], target) == 16 + 100 + bursts * (100 + beats) // 2 + 4


@pytest.mark.parametrize(("depth", "bits", "turns"), [(1, 8, 1), (16, 8, 1), (17, 8, 2), (16, 16, 2)])
def test_the_input_buffer_takes_16_bytes_of_one_pixel_at_a_time(depth, bits, turns):
    target = npu_sim.load_target("reference", {"npu.buffers.input_pixel_cycles": 10})
    layer = convolution((16, 16, 8), depth, (3, 3), block=(8, 8, 8), input_bits=bits)
    blocks, pixels = 4, (8 + 2) ** 2  # Each block loads its border, padding included.
    assert causes([layer], target)["input buffer"] == blocks * pixels * turns * 10


@pytest.mark.parametrize(("lead", "slices_waited_for"), [(0, 0), (0.5, 0.5), (2, 2), (9, 4)])
def test_the_array_starts_once_the_leading_slices_have_arrived(lead, slices_waited_for):
    changes = {"npu.buffers.lead_slices": lead, "npu.bus.input_buffer_bytes": 1 << 20}
    layer, slice_cycles = convolution((8, 8, 16), 4 * 32, (3, 3)), 8 * 8 * 32 // 32
    found = causes([layer], npu_sim.load_target("reference", changes))
    assert found["fill"] == 32 + 4 + slices_waited_for * slice_cycles


@pytest.mark.parametrize(
    ("name", "cycles"), [("u85-128", 2), ("u85-256", 1), ("u85-512", 1), ("u55-32", 16), ("u65-512", 2)]
)
def test_the_output_stage_of_an_ethos_u_pads_four_channels_to_its_own_group(name, cycles):
    work = convolution((64, 64, 4), 8).work
    assert output_cycles(work, npu_sim.load_target(f"ethos-{name}").npu) == 64 * 64 * cycles


def test_a_blocking_issue_keeps_a_dma_from_starting_two_operations_early():
    layer, loading = convolution((8, 8, 16), 16, (3, 3), block_dependency=3), 16 + 100 + 8000 // 8 + 4
    commands = [layer, layer, dma(8000), Wait(LAYER, Queue.DMA)]
    ample = {"memory.sram.duplex": True}
    free, held = (
        simulate_queues(
            commands, npu_sim.load_target("reference", ample | {"npu.control.blocking_issue": each})
        )
        for each in (False, True)
    )
    assert (free[2].issued, held[2].issued) == (0, 68 + 576)
    assert held[2].end == 68 + 576 + loading


def test_the_padding_of_scale_records_holds_up_only_the_next_records():
    """Of 32 records of 10 bytes, 8 are used. A buffer of 40 bytes takes a round trip for each 4."""
    changes = {"npu.bus.record_buffer_bytes": 40, "npu.output_cycles.channel_multiple": 8}
    target, trip = npu_sim.load_target("reference", changes), 100 + 4
    layer = with_records(convolution((1, 1, 8), 8, micro_block=(1, 1, 32), block_dependency=3), 320)
    first, other = simulate_queues([layer, addition((1, 1, 8), block_dependency=3)], target)
    assert (first.done - first.start, other.start) == (trip, first.done)
    first, second = simulate_queues([layer, layer], target)
    assert second.done - first.done == 6 * trip + trip
    assert estimate_program(program([layer]), target).bytes_read["external"] == 320


def test_a_faster_command_parser_and_reordering_save_their_cycles():
    slow = npu_sim.load_target("reference", {"npu.control.dma_bytes": 4000})
    fast = npu_sim.load_target(slow, {"npu.control.command_bytes_per_cycle": 5})
    assert [simulate_queues([dma(16)] * 2, each)[1].issued for each in (slow, fast)] == [1000, 800]
    turned = addition((8, 8, 32), reorders=True).work
    thrice = npu_sim.load_target("reference", {"npu.output_cycles.reorder_factor": 3})
    assert [output_cycles(turned, each.npu) for each in (REFERENCE, thrice)] == [2 * 256, 3 * 256]


def test_the_block_search_tries_the_sizes_that_the_target_names():
    target = npu_sim.load_target(
        "reference", {"npu.block_search.depths": [24], "npu.block_search.widths": [6]}
    )
    assert with_best_block(convolution((60, 60, 480), 64, (3, 3)).work, target).block[1:] == (6, 24)


def test_scale_records_lag_behind_the_weights_of_their_block():
    changes = {
        "npu.bus.record_buffer_bytes": 64,
        "npu.bus.weight_buffer_bytes": 64,
        "npu.bus.record_lag": 0.25,
    }
    layer, trip = with_records(convolution((1, 1, 32), 18, weights_in=DRAM), 320), 100 + 4
    weights, records = (32 * 18 // 64 - 1) * trip, (320 // 64 - 1) * trip
    found = causes([layer], npu_sim.load_target("reference", changes))
    assert found["external memory"] == weights + records // 4


@pytest.mark.parametrize("field", ["buffers.input_pixel_cycles", "buffers.lead_slices", "bus.record_lag"])
def test_a_field_of_slices_is_refused_for_an_array_that_waits_for_its_whole_input(field):
    with pytest.raises(npu_sim.Error, match="would have no effect"):
        npu_sim.load_target("nvdla-small", {f"npu.{field}": 0.5})
