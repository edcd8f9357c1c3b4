"""Weights are stored as the target's array reads them, and decode to the model's."""

import numpy as np
import pytest

import npu_sim
from npu_sim.errors import ProgramError
from npu_sim.ir import DType, ops
from npu_sim.machine.program import Compute
from npu_sim.machine.weight_layouts import SparseWeights, StripedWeights
from tests.graphs import RandomNetwork, assert_same, inputs_for, target_with

CAPABLE = {"npu.array.sparsity": "2:4", "npu.array.int4_speedup": 2}


def pruned(rng, values):
    """Two random weights of every four input channels are kept."""
    *outer, depth = values.shape
    kept = rng.permuted(np.tile([1, 1, 0, 0], (*outer, -(-depth // 4), 1)), axis=-1)
    return values * kept.reshape(*outer, -1)[..., :depth]


def convolution(weights, dtype=DType.INT8, **attributes):
    network = RandomNetwork(0)
    x, constant = network.input((1, 8, 8, weights.shape[-1])), network.builder.constant(weights, dtype)
    sums = network.builder.add(
        ops.Conv2d(**attributes), x, constant, network.constant(len(weights), DType.INT32)
    )
    return network.model(network.rescale(sums, 38))


def run(model, target):
    emulator, inputs = npu_sim.Emulator(model, target), inputs_for(model)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))
    return emulator, [command for command in emulator.program.commands if isinstance(command, Compute)]


def forms_of(commands):
    """The bytes for each weight, whether they are sparse, and their width."""
    return {
        (each.weights.nbytes / np.prod(each.weights.encoding.shape), each.work.sparse, each.work.weight_bits)
        for each in commands
    }


def test_striped_weights_go_by_kernel_group_channel_block_tap_kernel_and_channel():
    values = np.arange(3 * 2 * 3, dtype=np.int8).reshape(3, 1, 2, 3)
    layout = StripedWeights(values.shape, DType.INT8, group_kernels=2, block_channels=2)
    stored = [0, 1, 6, 7, 3, 4, 9, 10, 2, 8, 5, 11, 12, 13, 15, 16, 14, 17]
    assert list(layout.encode(values)) == stored
    np.testing.assert_array_equal(layout.decode([bytes(stored)]), values)


def test_sparse_weights_are_two_values_of_four_and_their_positions():
    values = np.array([[0, 5, 0, -1, 0, 0, 7, 0]], np.int8)
    layout = SparseWeights(values.shape, DType.INT8)
    assert list(layout.encode(values)) == [5, 255, 0, 7, 0b10_00_11_01]
    with pytest.raises(ProgramError, match="too few"):
        layout.decode([bytes(4)])


@pytest.mark.parametrize(
    ("is_pruned", "limit", "attributes", "stored", "sparse", "bits"),
    [
        (False, 127, {}, 1, False, 8),
        (True, 127, {}, 5 / 8, True, 8),
        (False, 7, {}, 1 / 2, False, 4),
        (True, 7, {}, 3 / 8, True, 4),
        (True, 7, {"weight_zp": 1}, 1, False, 8),
    ],
)
def test_the_array_takes_the_savings_that_the_weights_allow(
    is_pruned, limit, attributes, stored, sparse, bits
):
    rng = np.random.default_rng(0)
    weights = rng.integers(-limit - 1, limit + 1, (16, 3, 3, 64))
    model = convolution(pruned(rng, weights) if is_pruned else weights, **attributes)
    emulator, commands = run(model, target_with(1 << 20, **CAPABLE))
    assert forms_of(commands) == {(stored, sparse, bits)}
    plain, commands = run(model, target_with(1 << 20))
    assert forms_of(commands) == {(1, False, 8)}
    assert (emulator.estimate().npu_cycles < plain.estimate().npu_cycles) == (stored < 1)


def test_one_dense_group_makes_a_layer_dense():
    weights = pruned(np.random.default_rng(1), np.full((8, 1, 1, 16), 100))
    weights[5, 0, 0, 4:7] = 1
    assert not any(each.work.sparse for each in run(convolution(weights), target_with(1 << 20, **CAPABLE))[1])


@pytest.mark.parametrize("seed", range(10))
def test_packed_weights_keep_their_bits_when_they_are_cut_into_chunks(seed):
    rng = np.random.default_rng(seed)
    limit = 7 if seed % 2 else 127
    weights = rng.integers(
        -limit, limit + 1, (rng.integers(1, 40), 3, rng.integers(1, 4), rng.integers(4, 150))
    )
    model = convolution(
        pruned(rng, weights) if seed % 3 else weights, DType.INT4 if seed % 4 == 1 else DType.INT8
    )
    overrides = CAPABLE | {"support.compressed_weights": seed > 6}
    assert len(run(model, target_with(1536, **overrides))[1]) > 1
