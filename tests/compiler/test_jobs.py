"""Operations go to the engines that have them, and stream into one another without changing a bit."""

import numpy as np
import pytest

import npu_sim
from npu_sim.compiler.task_builder import build_tasks
from npu_sim.compiler.tasks import NpuTask
from npu_sim.ir import DType, ops
from npu_sim.ir.stage_chain import StageChain
from npu_sim.machine.memory import Memory
from npu_sim.machine.program import Compute, HostCall
from tests.graphs import RandomNetwork, assert_same, inputs_for, random_network, target_with

STREAMING = {
    "npu.streams_into": "vector",
    "engine.vector.kind": "vector",
    "engine.vector.elements_per_cycle": 16,
    "engine.vector.streams_into": "pooler",
    "engine.pooler.kind": "pooling",
    "engine.pooler.elements_per_cycle": 8,
}


def streaming(sram_bytes=1 << 20, **overrides):
    return target_with(sram_bytes, **STREAMING | overrides)


def jobs_of(model, target):
    """The engines of each job."""
    tasks = build_tasks(model.graph, target, compile_body=None).tasks
    return [[each.engine for each in task.operations] for task in tasks if isinstance(task, NpuTask)]


def commands_of(model, target, kind=Compute):
    """The program's commands of one kind, having checked its bits."""
    emulator, inputs = npu_sim.Emulator(model, target), inputs_for(model)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs, target.datapath))
    return [command for command in emulator.program.commands if isinstance(command, kind)]


def same_size(network, x, channels=None):
    channels = channels or x.shape[-1]
    weights, bias = network.constant((channels, 3, 3, x.shape[-1])), network.constant(channels, DType.INT32)
    return network.rescale(network.builder.add(ops.Conv2d(pad=(1, 1, 1, 1)), x, weights, bias), 40)


@pytest.mark.parametrize("made_later", [False, True])
def test_an_add_joins_its_convolution_wherever_its_other_input_is_made(made_later):
    network = RandomNetwork(1)
    x = network.input((1, 10, 10, 8))
    makers = [lambda: network.table(x), lambda: same_size(network, x)]
    model = network.model(network.add(*[make() for make in (makers[::-1] if made_later else makers)]))
    target = streaming(**{"engine.lookup.kind": "table", "engine.lookup.elements_per_cycle": 4})
    assert jobs_of(model, target) == [["lookup"], ["npu", "vector"]]
    passed = [each.output.region.memory for each in commands_of(model, target) if each.engine == "npu"]
    assert set(passed) == {Memory.STREAM}


def test_nothing_joins_without_a_stream_or_where_another_reader_needs_the_value():
    network = RandomNetwork(2)
    x = network.input((1, 8, 8, 8))
    convolved = same_size(network, x)
    total = network.add(convolved, x)
    assert jobs_of(network.model(total, convolved), streaming()) == [["npu"], ["vector"]]
    assert jobs_of(network.model(total), streaming(**{"npu.streams_into": None})) == [["npu"], ["vector"]]
    assert jobs_of(network.model(total), target_with(1 << 20)) == [["npu"], ["npu"]]


def test_an_add_joins_across_a_reshape():
    network = RandomNetwork(3)
    x, other = network.input((1, 4, 4, 8)), network.input((16, 8), name="other")
    rows = network.builder.add(ops.Reshape((16, 8)), same_size(network, x))
    for operand in (other, network.constant((1, 8))):
        model = network.model(network.add(operand, rows))
        assert jobs_of(model, streaming()) == [["npu", "vector"]]
        assert commands_of(model, streaming())


def test_a_pool_is_tiled_with_its_halo():
    network = RandomNetwork(4)
    convolved = same_size(network, network.input((1, 25, 17, 8)), 24)
    pool = ops.AvgPool2d(kernel=(3, 3), stride=(2, 2), pad=(1, 1, 1, 1))
    model = network.model(network.builder.add(pool, convolved))
    assert jobs_of(model, streaming()) == [["npu", "pooler"]]
    sums = [each for each in commands_of(model, streaming(4096)) if each.engine == "npu"]
    assert len(sums) > 1
    assert {each.output.region.memory for each in sums} == {Memory.STREAM}


def test_a_pool_whose_window_would_not_fit_with_its_convolution_runs_by_itself():
    network = RandomNetwork(5)
    convolved = same_size(network, network.input((1, 24, 24, 16)))
    model = network.model(network.builder.add(ops.MaxPool2d(kernel=(24, 24)), convolved))
    assert not any(each.work.chained for each in commands_of(model, streaming(4096)))


def test_steps_that_an_engine_lacks_go_on_to_one_that_has_them():
    network = RandomNetwork(6)
    pooled = network.builder.add(ops.MaxPool2d(kernel=(2, 2)), network.input((1, 6, 6, 4)))
    model = network.model(network.builder.add(ops.Clamp(0, 50), pooled))
    target = streaming(**{"engine.pooler.operators": ["MAX_POOL2D"]})
    assert jobs_of(model, target) == [["pooler"], ["vector"]]
    assert commands_of(model, target)


def test_an_array_that_cannot_write_memory_passes_its_results_through_the_next_engine():
    network = RandomNetwork(7)
    model = network.model(same_size(network, network.input((1, 8, 8, 8))))
    memories = {
        "memory.sram.holds": ["inputs", "weights"],
        "memory.out.size_bytes": 4096,
        "memory.out.bytes_per_cycle": 16,
        "npu.memories": ["sram"],
        "engine.vector.memories": ["sram", "out"],
        "engine.pooler.memories": ["sram", "out"],
    }
    assert jobs_of(model, streaming(**memories)) == [["npu", "vector"]]
    assert commands_of(model, streaming(**memories))


def joining_network(seed):
    network = RandomNetwork(seed)
    x = network.input(
        (network.pick(1, 4) // 4 + 1, network.pick(4, 20), network.pick(4, 12), network.pick(1, 20))
    )
    for _ in range(network.pick(1, 3)):
        if network.pick(0, 2):
            x = network.convolution(x, depthwise=not network.pick(0, 3))
            if not network.pick(0, 2):
                x = network.add(x, network.constant((1, 1, 1, x.shape[-1])))
        else:
            x = network.residual(x)
        if network.pick(0, 2):
            x = network.pool(x)
    return network.model(x)


@pytest.mark.parametrize("seed", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 24))])
def test_random_jobs_keep_their_bits_in_tiny_memories(seed):
    model = joining_network(seed) if seed % 4 else random_network(seed)
    cycles = []
    for size in (3072, 8192, 1 << 20):
        assert commands_of(model, streaming(size))
        cycles.append(npu_sim.Emulator(model, streaming(size)).estimate().npu_cycles)
    assert cycles == sorted(cycles, reverse=True)


def staged_layer(seed, target):
    """A convolution with every kind of operand, and a pool. Neither window need end with its input."""
    rng = np.random.default_rng(seed)
    side, depth, kernels = (int(rng.integers(*each)) for each in [(11, 24), (1, 20), (1, 20)])
    layer = npu_sim.LayerBuilder(target, (1, side, side - 2, depth), "int8")
    weights = rng.integers(-128, 128, (kernels, *rng.integers(1, 4, 2), depth))
    layer.convolve(weights, stride=rng.integers(1, 3, 2), pad=rng.integers(0, 2, 4), pad_value=-7)
    layer.stage("acc", shift=2).stage("bs_alu", operand=rng.integers(-999, 999, kernels, np.int16), shift=1)
    layer.stage("bs_mul", operand=rng.integers(1, 999, kernels, np.int16), shift=15)
    layer.stage("bn_alu", operand=("skip", "int8")).stage("bn_relu").stage("cvt", dtype="int8", offset=60)
    window = {"kernel": rng.integers(2, 4, 2), "stride": (2, 2), "pad": rng.integers(0, 2, 4)}
    return layer.stage("pool", function=("max", "average")[seed % 2], pad_value=5, **window).model()


@pytest.mark.parametrize("seed", range(8))
def test_a_run_of_stages_is_one_job_that_reads_everything_once(seed):
    target = npu_sim.load_target("nvdla-small")
    model = staged_layer(seed, target)
    commands = commands_of(model, target)
    assert [each.engine for each in commands] == ["npu", "sdp", "sdp", "sdp", "pdp"]
    assert [each.work.chained for each in commands] == [True] * 4 + [False]
    convolution, bias, _, residual, _ = commands
    assert (convolution.feature_maps[0].shape, residual.feature_maps[1].shape) == tuple(
        x.shape for x in model.inputs
    )
    assert convolution.weights.nbytes == model.graph.nodes[0].inputs[1].type.size
    assert convolution.records is None
    assert bias.feature_maps[1].nbytes == 2 * bias.output.shape[-1]


@pytest.mark.parametrize("seed", range(8))
def test_a_run_of_stages_keeps_its_bits_in_a_tiny_buffer(seed):
    target = target_with(2048, "nvdla-small")
    assert commands_of(staged_layer(seed, target), target)


def test_a_stage_out_of_order_starts_another_job():
    target, network = npu_sim.load_target("nvdla-small"), RandomNetwork(8)
    x = network.input((1, 4, 4, 8))
    for _ in range(2):
        chain = StageChain(network.builder, target.datapath, "sdp", x)
        chain.use("bn_alu", operand=3)
        x = chain.use("cvt", dtype=DType.INT8)
    assert jobs_of(network.model(x), target) == [["sdp"], ["sdp"]]


@pytest.mark.parametrize(("pad", "moved"), [((0, 0, 0, 0), 0), ((1, 0, 0, 0), 1)])
def test_padding_is_absorbed_if_the_border_can_hold_its_value_and_else_is_the_hosts(pad, moved):
    target, network = npu_sim.load_target("nvdla-small"), RandomNetwork(9)
    padded = network.builder.add(ops.Pad((0, 0, 1, 1, 1, 1, 0, 0), 0), network.input((1, 4, 4, 8)))
    chain = StageChain(network.builder, target.datapath, "npu", padded)
    chain.convolve(network.constant((8, 3, 3, 8)), pad=pad, pad_value=99)
    calls = commands_of(network.model(chain.use("cvt", dtype=DType.INT8, shift=10)), target, HostCall)
    assert [call.reason for call in calls] == ["this target has no engine for PAD"] * moved


def test_a_bare_sum_runs_on_the_array_though_memory_holds_no_such_types():
    target = npu_sim.load_target("nvdla-full")
    model = npu_sim.LayerBuilder(target, (5, 9), "int48").add_up().stage("acc", shift=17).model()
    assert [each.engine for each in commands_of(model, target)] == ["npu"]
