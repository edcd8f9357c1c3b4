"""Bytes and requests on a bus with 16-byte beats and 64-byte bursts."""

import dataclasses

import pytest

import npu_sim
from npu_sim.machine.timing import traffic
from npu_sim.machine.timing.traffic import Layout
from tests.machine.timing.programs import convolution, feature_map

REFERENCE = npu_sim.load_target("reference")
STORE, BUFFERS = REFERENCE.memory.sram, REFERENCE.npu.buffers


def layout(shape, **changes):
    return Layout.of(dataclasses.replace(feature_map(shape), **changes))


def test_a_copy_runs_as_far_as_its_strides_allow():
    assert traffic.copied(layout((4, 8, 16)), STORE) == (512, 512 // 64)
    assert traffic.copied(layout((4, 8, 16), strides=(0, 256, 32, 1)), STORE) == (512, 4 * 8)


def test_unaligned_channels_straddle_beats():
    aligned, odd = (traffic.in_blocks(layout((4, 4, depth)), STORE, 1, 16) for depth in (144, 143))
    assert aligned == (16 * 144, 16 * 9)
    assert odd.requests == aligned.requests
    assert odd.nbytes == 16 * (8 * (16 + 15) + (15 + 15))


def test_bricks_make_a_request_of_several_pixels():
    bricks = layout((4, 8, 32), strides=(0, 256, 16, 1), brick_stride=128)
    assert traffic.in_blocks(bricks, STORE, 1, 16) == (1024, 1024 // 64)
    assert traffic.in_blocks(layout((4, 8, 32)), STORE, 1, 16) == (1024, 1024 // 16)


def test_blocks_read_their_common_border_twice():
    work = convolution((8, 8, 16), 16, (3, 3), block=(4, 4, 16)).work
    assert traffic.windowed(layout((8, 8, 16)), STORE, work, BUFFERS).nbytes == 10 * 10 * 16


@pytest.mark.parametrize(("depth", "passes"), [(64, 1), (128, 1 + 3 * 2 / 4)])
def test_slices_that_stay_in_the_buffer_are_not_read_again(depth, passes):
    """Two slices of 16 x 16 x 32 fit, and there are four blocks of output channels."""
    work = convolution((16, 16, 32), depth, block=(16, 16, 8)).work
    assert traffic.input_passes(work, BUFFERS) == passes
