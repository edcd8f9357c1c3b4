"""Hierarchies, banks, kept weights and deep prefetch: the bits stay, and every memory's size holds."""

import random

import pytest

import npu_sim
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.search_graph import SearchGraph
from npu_sim.compiler.task_builder import build_tasks
from npu_sim.ir import DType, ops
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute, Dma
from npu_sim.machine.target_audit import audit_on_target
from tests.compiler.bounds import assert_bounds_hold
from tests.compiler.test_planner import seeds, with_a_branch
from tests.graphs import RandomNetwork, assert_same, deep_network, inputs_for, random_network

KIB = 1024
L2 = Memory("l2")
ON_CHIP = {"bytes_per_cycle": 32, "read_latency_cycles": 8, "write_latency_cycles": 8}


def hierarchy(sram=4 * KIB, weights=4 * KIB, l2=16 * KIB, **more):
    """Separate SRAMs for activations and weights, under an L2 that the array does not reach."""
    fields = {
        "npu.memories": ["sram", "weights"],
        "memory.sram.size_bytes": sram,
        "memory.sram.holds": ["inputs", "results"],
        "memory.sram.filled_from": "l2",
        "memory.weights": {**ON_CHIP, "size_bytes": weights, "holds": ["weights"], "filled_from": "l2"},
        "memory.l2": {**ON_CHIP, "size_bytes": l2},
    }
    return npu_sim.load_target(npu_sim.load_target("reference", fields), more)


def self_loading(sram=4 * KIB, **more):
    """An array that loads input and weights into 8 banks, and writes its results to DRAM."""
    fields = {
        "npu.waits_for_input": True,
        "npu.array": {"dataflow": "stripes", "rows": 32, "columns": 8},
        "npu.control.operations_in_flight": 1,
        "memory.sram.size_bytes": sram,
        "memory.sram.banks": 8,
        "memory.sram.holds": ["inputs", "weights"],
    }
    return npu_sim.load_target(npu_sim.load_target("reference", fields), more)


def random_target(rng):
    """Returns a function from the sizes of the memories to a target, and their names."""
    pick = rng.choice
    if rng.random() < 0.25:
        fields = {"memory.sram.keeps_weights": pick([False, True])}
        return lambda sram: self_loading(sram, **fields), ["sram"]
    fields = {
        "npu.memories": pick([["sram", "weights"]] * 2 + [["sram", "weights", "l2"]]),
        "npu.control.dmas_in_flight": pick([1, 4]),
        "memory.sram.banks": pick([None, None, 16]),
        "memory.weights.filled_from": pick(["l2", "l2", "external"]),
        "memory.weights.prefetch_layers": pick([1, 1, 3]),
        f"memory.{pick(['l2', 'weights'])}.keeps_weights": pick([False, True]),
    }
    return lambda **sizes: hierarchy(**sizes, **fields), ["sram", "weights", "l2"]


def checked(model, target):
    """The program and its estimate, once its bits and its use of the memories are checked."""
    emulator, inputs = npu_sim.Emulator(model, target), inputs_for(model)
    audit_on_target(emulator.program, target)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))
    return emulator.program, emulator.estimate()


def convolve(network, x, channels, kernel):
    weights = network.constant((channels, kernel, kernel, x.shape[-1]))
    sums = network.builder.add(ops.Conv2d(), x, weights, network.constant(channels, DType.INT32))
    return network.rescale(sums, 40)


def convolutions(shape, channels, kernel=3):
    """Unpadded convolutions, one after another."""
    network = RandomNetwork(0)
    x = network.input(shape)
    for count in channels:
        x = convolve(network, x, count, kernel)
    return network.model(x)


def computes(program):
    return [command for command in program.commands if isinstance(command, Compute)]


@pytest.mark.parametrize("seed", seeds(10, 80))
def test_random_networks_keep_their_bits_and_never_gain_from_a_smaller_memory(seed):
    rng = random.Random(seed)
    model = deep_network(seed, depth=4) if seed % 2 else random_network(seed)
    target_of, names = random_target(rng)
    sizes, varied = {name: rng.choice([3, 6, 12]) * KIB for name in names}, rng.choice(names)
    cycles = []
    for size in (KIB, 4 * KIB, 64 * KIB):
        try:
            cycles.append(checked(model, target_of(**sizes | {varied: size}))[1].npu_cycles)
        except npu_sim.DoesNotFitError:
            assert not cycles, "it fitted a smaller memory"
    assert cycles == sorted(cycles, reverse=True)


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_no_lower_bound_exceeds_the_price(seed):
    rng = random.Random(seed)
    target_of, names = random_target(rng)
    target = target_of(**dict.fromkeys(names, 4 * KIB))
    graph = SearchGraph(
        build_tasks(deep_network(seed, depth=5).graph, target, None), CandidateGenerator(target)
    )
    assert_bounds_hold(graph, target, rng, samples=25)


TWO_DMAS = {
    "engine.outer": {"kind": "dma", "memories": ["external", "l2"]},
    "engine.inner": {"kind": "dma", "memories": ["sram", "weights", "l2"]},
}
UNDER_AN_L2 = {"memory.l2": {**ON_CHIP, "size_bytes": 4 * KIB}, "memory.sram.filled_from": "l2"}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (hierarchy, TWO_DMAS),
        (hierarchy, {"memory.external.writable": False}),
        (hierarchy, {"memory.sram.holds": ["results"], "memory.weights.holds": ["inputs", "weights"]}),
        (hierarchy, {"memory.l2.keeps_weights": True, "memory.weights.keeps_weights": True}),
        (self_loading, UNDER_AN_L2),
        (self_loading, UNDER_AN_L2 | {"npu.memories": ["sram", "l2"]}),
    ],
)
def test_other_topologies_keep_their_bits(kind, fields):
    checked(convolutions((1, 20, 20, 8), [16, 8]), kind(**fields))


def test_a_layer_that_fits_the_banks_is_one_operation_whatever_its_weights():
    program, estimate = checked(convolutions((1, 8, 8, 16), [64]), self_loading())
    (operation,) = computes(program)
    assert not any(isinstance(command, Dma) for command in program.commands)
    assert {view.region.memory for view in operation.reads + operation.writes} == {Memory.EXTERNAL}
    # The input takes 2 banks of 512 bytes, and 9,216 bytes of weights stream through the other 6.
    assert operation.work.weight_buffer_bytes == 6 * 512 and estimate.sram_bytes == 8 * 512


def test_sram_bytes_counts_whole_banks():
    _, estimate = checked(convolutions((1, 5, 5, 8), [2]), self_loading())
    assert estimate.sram_bytes == 2 * 512


def test_a_fixed_split_of_the_banks_is_followed():
    target = self_loading(**{"memory.sram.input_banks": 1, "memory.sram.weight_banks": 3})
    program, _ = checked(convolutions((1, 8, 8, 16), [64]), target)
    assert {each.work.weight_buffer_bytes for each in computes(program)} == {3 * 512}
    assert [each.feature_maps[0].nbytes for each in computes(program)] == [512] * 3
    with pytest.raises(npu_sim.DoesNotFitError, match=r"needs 2 banks of 512 bytes.*input_banks is 1"):
        npu_sim.Emulator(
            convolutions((1, 3, 3, 100), [1]), npu_sim.load_target(target, {"support.kept_sums": 0})
        )


def test_bands_overlap_and_only_the_first_reads_the_weights():
    program, estimate = checked(convolutions((1, 38, 16, 8), [8]), self_loading())
    bands = computes(program)
    assert [band.feature_maps[0].shape[1] for band in bands] == [20, 20]
    assert [band.work.reuses_weights for band in bands] == [False, True]
    assert estimate.bytes_read["external"] < 2 * 20 * 16 * 8 + 2 * 576


def test_a_deep_layer_is_cut_in_depth_or_to_fewer_kernels_or_refused_with_a_size_that_does():
    model, without_sums = convolutions((1, 3, 3, 256), [8]), {"support.kept_sums": 0}
    assert any(each.keeps for each in computes(checked(model, self_loading())[0]))
    with pytest.raises(npu_sim.DoesNotFitError, match=r"bytes of SRAM.*in 8 banks.*weight banks") as refusal:
        npu_sim.Emulator(model, self_loading(**without_sums))
    program, _ = checked(model, self_loading(refusal.value.needed_bytes, **without_sums))
    assert [each.output.shape[-1] for each in computes(program)] == [1] * 8
    with pytest.raises(npu_sim.DoesNotFitError):
        npu_sim.Emulator(model, self_loading(refusal.value.needed_bytes - 8, **without_sums))


def test_too_few_banks_are_named_as_the_cause():
    with pytest.raises(npu_sim.DoesNotFitError, match=r"needs 3 banks of memory\.l2, one for each buffer"):
        npu_sim.Emulator(convolutions((1, 4, 4, 8), [8]), hierarchy(**{"memory.l2.banks": 2}))


def test_another_size_of_sram_has_other_banks():
    model = convolutions((1, 38, 16, 8), [8])
    resized = npu_sim.Emulator(model, self_loading()).estimate_with_sram(16 * KIB)
    fresh = npu_sim.Emulator(model, self_loading(16 * KIB)).estimate()
    assert (resized.npu_cycles, resized.sram_bytes) == (fresh.npu_cycles, fresh.sram_bytes)


@pytest.mark.parametrize(("sram", "l2", "home"), [(32, 32, "sram"), (1, 32, "l2"), (1, 2, "external")])
def test_a_tensor_stays_in_the_nearest_memory_that_has_room(sram, l2, home):
    network = RandomNetwork(0)
    kept = convolve(network, network.input((1, 16, 16, 4)), 16, kernel=1)
    model = network.model(network.add(kept, convolve(network, kept, 16, kernel=1)))
    program, _ = checked(model, hierarchy(sram=sram * KIB, l2=l2 * KIB))
    assert [each.region.memory for each in program.allocations if each.name == kept.name] == [home]


@pytest.mark.parametrize("name", ["sram", "weights", "l2"])
def test_a_model_that_does_not_fit_names_the_memory_and_a_size_that_does(name):
    model, label = convolutions((1, 4, 4, 16), [4]), "SRAM" if name == "sram" else f"memory.{name}"
    with pytest.raises(npu_sim.DoesNotFitError, match=rf"bytes of {label}, and \S+ has 64\.") as refusal:
        npu_sim.Emulator(model, hierarchy(**{name: 64}))
    checked(model, hierarchy(**{name: refusal.value.needed_bytes}))


def test_without_external_memory_the_l2_has_the_weights_and_the_interface():
    model = convolutions((1, 12, 12, 8), [16, 8])
    program, _ = checked(model, hierarchy(sram=KIB, weights=KIB, **{"memory.external": None}))
    assert program.inputs[0].region.memory is L2 and not program.bytes_in(Memory.EXTERNAL)
    with pytest.raises(npu_sim.DoesNotFitError, match=r"bytes of memory\.l2") as refusal:
        npu_sim.Emulator(model, hierarchy(l2=2 * KIB, **{"memory.external": None}))
    checked(model, hierarchy(l2=refusal.value.needed_bytes, **{"memory.external": None}))


@pytest.mark.parametrize("target", [hierarchy, self_loading])
def test_a_branch_has_room_in_every_memory(target):
    checked(with_a_branch(0), target(8 * KIB))


@pytest.mark.parametrize("keeper", ["weights", "l2"])
def test_kept_weights_are_not_fetched_and_take_their_room(keeper):
    model, weight_bytes = convolutions((1, 1, 1, 128), [128, 128], kernel=1), 2 * 128 * 128

    def with_size(kib, keeps=True):
        program, estimate = checked(
            model, hierarchy(**{keeper: kib * KIB, f"memory.{keeper}.keeps_weights": keeps})
        )
        kept = sum(each.size for each in program.regions if each.contents and each.memory == keeper)
        return estimate.npu_cycles, estimate.bytes_read["external"], kept

    none, part, whole = with_size(64, keeps=False), with_size(28), with_size(64)
    assert none[0] > part[0] > whole[0]
    assert none[2] == 0 < part[2] < weight_bytes < whole[2]
    assert whole[1] == 128 and part[1] == pytest.approx(none[1] - part[2], rel=0.02)


def test_part_of_one_layer_is_kept_where_the_array_reads_it():
    model = convolutions((1, 1, 1, 128), [256], kernel=1)
    fields = {"memory.sram.size_bytes": 24 * KIB, "memory.sram.keeps_weights": True}
    _, estimate = checked(model, npu_sim.load_target("reference", fields))
    assert 8 * KIB < estimate.bytes_read["external"] < 24 * KIB


def test_an_array_that_loads_its_own_buffer_can_keep_weights_there():
    model = convolutions((1, 8, 8, 8), [8])
    _, fetched = checked(model, self_loading())
    program, kept = checked(model, self_loading(**{"memory.sram.keeps_weights": True}))
    assert computes(program)[0].work.reuses_weights
    assert fetched.bytes_read["external"] - kept.bytes_read["external"] == 576


def test_deeper_prefetch_hides_the_weights_of_later_layers():
    """The first layer has much arithmetic and few weights, and the last two the opposite."""
    network = RandomNetwork(0)
    x = convolve(network, network.input((1, 34, 34, 8)), 32, kernel=3)
    x = network.builder.add(ops.MaxPool2d(kernel=(8, 8), stride=(8, 8)), x)
    model = network.model(convolve(network, convolve(network, x, 64, kernel=4), 256, kernel=1))
    sizes = dict.fromkeys(["sram", "weights", "l2"], 128 * KIB)
    cycles = [
        checked(model, hierarchy(**sizes, **{"memory.weights.prefetch_layers": depth}))[1].npu_cycles
        for depth in (1, 2, 3)
    ]
    assert cycles[0] > cycles[1] > cycles[2]
