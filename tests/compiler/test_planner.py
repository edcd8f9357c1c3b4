"""More SRAM is never slower, however deep or wide the network, and the reasons why that holds."""

import contextlib
import itertools
import random

import pytest

import npu_sim
from npu_sim.compiler.scheduling.candidates import CandidateGenerator
from npu_sim.compiler.scheduling.planner import Planner
from npu_sim.compiler.scheduling.search_graph import SearchGraph
from npu_sim.compiler.task_builder import build_tasks
from npu_sim.ir import DType, ops
from npu_sim.machine.program import Compute
from npu_sim.machine.timing.queues import count_cycles
from npu_sim.target.loader import builtin_names
from tests.compiler.bounds import assert_bounds_hold
from tests.graphs import (
    RandomNetwork,
    assert_same,
    deep_network,
    inputs_for,
    random_convolution,
    target_with,
    wide_network,
)
from tests.support import MODELS

TARGETS = ["ethos-u65-256", "reference", "ethos-u55-128"]
SIZES = [kib << 10 for kib in (4, 5, 6, 8, 12, 16, 24, 32, 64, 1024)]


def seeds(quick, total):
    """The first few run by default."""
    return [seed if seed < quick else pytest.param(seed, marks=pytest.mark.long) for seed in range(total)]


def assert_more_sram_is_never_slower(model, name):
    """Sizes go from large to small, so no search profits from prices that a tighter one has found."""
    emulator, cycles = npu_sim.Emulator(model, target_with(SIZES[-1], name), compiler="npu-sim"), {}
    for size in reversed(SIZES):
        with contextlib.suppress(npu_sim.DoesNotFitError):
            estimate = emulator.estimate_with_sram(size)
            assert estimate.sram_bytes <= size
            cycles[size] = estimate.npu_cycles
    assert list(cycles) == SIZES[::-1][: len(cycles)], "it fitted a smaller SRAM"
    assert list(cycles.values()) == sorted(cycles.values())

    # A search from scratch finds the same, and its program computes the model.
    tightest = npu_sim.Emulator(model, target_with(min(cycles), name), compiler="npu-sim")
    assert tightest.estimate().npu_cycles == cycles[min(cycles)]
    return tightest, cycles


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("seed", seeds(2, 20))
def test_deep_networks_never_gain_from_less_sram(seed, name):
    model = deep_network(seed, depth=12 if seed < 16 else 30)
    emulator, _ = assert_more_sram_is_never_slower(model, name)
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))


@pytest.mark.parametrize("name", [TARGETS[0], pytest.param(TARGETS[1], marks=pytest.mark.long)])
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_networks_with_many_live_tensors_never_gain_from_less_sram(seed, name):
    model = wide_network(seed)
    emulator, cycles = assert_more_sram_is_never_slower(model, name)
    assert len(set(cycles.values())) > 2
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))


def test_the_states_followed_grow_slowly_with_the_live_tensors():
    graph, _ = search_graph(wide_network(0, branches=60), npu_sim.load_target("reference"))
    by_position = itertools.groupby(graph.edges, lambda edge: edge.start.position)
    assert max(len({edge.start for edge in edges}) for _, edges in by_position) <= 64


def with_a_branch(seed):
    """A tensor stays live across a branch, so it competes for SRAM with the branch's own layers."""
    outer, shape = RandomNetwork(seed), (1, 8 + 4 * seed, 12, 16)
    sides = []
    for side in (RandomNetwork(seed + 100), RandomNetwork(seed + 200)):
        sides.append(side.builder.finish([side.residual(side.input(shape))]))
    x, condition = outer.residual(outer.input(shape)), outer.input((1,), DType.BOOL, "condition")
    (chosen,) = outer.builder.add_node(ops.CondIf(*sides), [condition, x])
    return outer.model(outer.add(x, chosen))


@pytest.mark.parametrize("name", [TARGETS[0], pytest.param(TARGETS[1], marks=pytest.mark.long), TARGETS[2]])
@pytest.mark.parametrize("seed", seeds(1, 3))
def test_sharing_sram_with_a_branch_never_gains_from_less(seed, name):
    _, cycles = assert_more_sram_is_never_slower(with_a_branch(seed), name)
    assert len(set(cycles.values())) > 1


def search_graph(model, target):
    generator = CandidateGenerator(target)
    return SearchGraph(build_tasks(model.graph, target, None), generator), generator


@pytest.mark.parametrize("name", builtin_names())
@pytest.mark.parametrize("seed", seeds(1, 6))
def test_no_lower_bound_exceeds_the_price(seed, name):
    target, rng = npu_sim.load_target(name), random.Random(f"{seed} {name}")
    for model in (deep_network(rng.randrange(1000), depth=5), random_convolution(rng.randrange(1000))):
        graph, _ = search_graph(model, target)
        assert_bounds_hold(graph, target, rng, samples=12)


def random_array(rng):
    """A target whose array, buffers or weight feed set the pace, as its memories are quick."""

    def micro_blocks():
        return [[rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 4]), rng.choice([4, 8, 16])] for _ in range(2)]

    choices = {
        "npu.macs_per_cycle": [768, 1536],
        "npu.count": [1, 1, 1, 2],
        "npu.array.micro_blocks": [micro_blocks()[:1], micro_blocks()],
        "npu.array.depthwise_micro_blocks": [[], micro_blocks()],
        "npu.array.step_cycles": [1, 4],
        "npu.array.weights_per_cycle": [0.25, 4, 64],
        "npu.array.dense_weight_bits": [4.5, 12],
        "npu.buffers.accumulator_bytes": [256, 2048, 16384],
        "npu.buffers.input_pixel_cycles": [0, 1, 20],
        "npu.buffers.max_sub_kernel": [2, 8],
        "npu.control.slice_cycles": [0, 20, 500],
        "support.kept_sums": [0, 1024],
        "memory.external.read_latency_cycles": [1, 500],
        "memory.external.bytes_per_cycle": [4, 16],
    }
    overrides = {field: rng.choice(values) for field, values in choices.items()}
    return npu_sim.load_target(rng.choice(["reference", "ethos-u65-256"]), overrides)


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_no_lower_bound_exceeds_the_price_on_any_array(seed):
    rng = random.Random(seed)
    target = random_array(rng)
    for model in (deep_network(seed, depth=4), random_convolution(seed)):
        assert_bounds_hold(search_graph(model, target)[0], target, rng, samples=20)


@pytest.mark.parametrize("name", TARGETS)
def test_bounds_hold_where_tiles_of_one_shape_read_different_inputs(name):
    network, target = RandomNetwork(0), npu_sim.load_target(name)
    x = network.input((1, 12, 8, 16))
    joined = network.builder.add(ops.Concat(1), x, network.table(x))
    graph, _ = search_graph(network.model(network.convolution(joined)), target)
    assert_bounds_hold(graph, target, random.Random(0), samples=100)


def test_a_small_tensor_is_spilled_only_with_the_large_one_beside_it():
    network = RandomNetwork(0)
    large = network.table(network.input((1, 16, 16, 16)))
    small = network.table(network.builder.add(ops.MaxPool2d(kernel=(16, 16)), large))
    graph, _ = search_graph(network.model(network.add(large, small)), npu_sim.load_target("ethos-u65-256"))
    on_chip = {tuple(sorted(region.size for region in state.resident)) for state in graph.by_position[-2]}
    assert on_chip == {(), (16,), (16, 4096)}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_the_lazy_search_finds_what_pricing_every_option_finds(seed, name):
    network, target = RandomNetwork(seed), npu_sim.load_target(name)
    x = network.convolution(network.input((1, 5, 2, 3)), channels=3)
    workload = build_tasks(network.model(network.pool(network.table(x))).graph, target, None)
    graph, planner, prices = (
        SearchGraph(workload, CandidateGenerator(target)),
        Planner(workload, CandidateGenerator(target)),
        {},
    )
    for edge in graph.edges:
        candidates = edge.candidates.list_all()
        prices[edge] = [
            (each.scratch[0], count_cycles(each.write(edge.site, False), target)) for each in candidates
        ]
    for budget in (4096, 512, 256, 128):
        least = {graph.start: 0}
        for edge in (edge for edge in graph.edges if edge.start in least):
            for scratch, cycles in prices[edge]:
                if edge.held[0] + scratch <= budget:
                    least[edge.end] = min(least.get(edge.end, 1 << 62), least[edge.start] + cycles)
        plan = planner.fastest((budget,))
        found = plan and sum(count_cycles(stage.commands, target) for stage in plan.stages)
        assert found == min((least[end] for end in graph.ends if end in least), default=None)


def test_a_slow_output_stage_does_not_shrink_tiles_to_a_few_bytes():
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    target = npu_sim.load_target("systolic-32x32", {"npu.output_cycles.other": 1024})
    tiles = [each for each in npu_sim.Emulator(model, target).program.commands if isinstance(each, Compute)]
    assert 0 < sum(tile.layer.name == "stem" for tile in tiles) <= 512


def repeated_blocks(count):
    network = RandomNetwork(0)
    x = network.input((1, 12, 12, 16))
    for _ in range(count):
        x = network.add(x, network.builder.add(ops.Clamp(low=-100, high=100), x))
    return network.model(x)


def test_a_repeated_block_is_priced_once(monkeypatch):
    priced, price = [], CandidateGenerator.price
    monkeypatch.setattr(CandidateGenerator, "price", lambda *given: priced.append(1) or price(*given))
    counts = []
    for model in (repeated_blocks(30), repeated_blocks(60)):
        priced.clear()
        emulator = npu_sim.Emulator(model, target_with(4096, "ethos-u85-256"), compiler="npu-sim")
        counts.append(len(priced))
    assert 0 < counts[1] < 1.2 * counts[0]
    assert_same(emulator.run(inputs_for(model)), npu_sim.evaluate(model, inputs_for(model)))


@pytest.mark.parametrize("name", [*TARGETS, "ethos-u85-256"])
@pytest.mark.parametrize("seed", seeds(1, 10))
def test_a_plan_takes_the_cycles_at_which_it_was_priced(seed, name):
    """Prices come from twins, and from one tile of each kind. The plan has every task's own commands."""
    target = npu_sim.load_target(name)
    workload = build_tasks(deep_network(seed, depth=8).graph, target, None)
    planner = Planner(workload, CandidateGenerator(target))
    plans = list(filter(None, (planner.fastest((size,)) for size in (1 << 20, 8192, 2048))))
    assert plans
    for plan in plans:
        assert plan.cycles == sum(count_cycles(stage.commands, target) for stage in plan.stages)
