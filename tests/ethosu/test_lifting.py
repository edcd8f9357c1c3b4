"""A lifted stream has the bits of its commands, whatever they are, and runs as whole layers."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source
from npu_sim.errors import HazardWarning, ProgramError, UnpredictableError
from npu_sim.ethosu.lifting.graph import lift
from npu_sim.ethosu.segment import EthosUSegment, segments_of, with_segments
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, ops
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.kernels.batch.runner import BatchRunner
from npu_sim.kernels.rearrangement import Rearrange
from npu_sim.machine.program import Compute
from tests.ethosu import control_flow as flow
from tests.ethosu.miscompiled import random_network
from tests.ethosu.models import VALID, Net, conv, write_model
from tests.ethosu.support import assert_batch_equals_run, compiled_from_tosa, random_inputs, vela_many
from tests.kernels.cases import FASTEST
from tests.support import shared, shared_names

JOBS = [["u55-32", "--optimise", "Size"], ["u85-128", "--arena-cache-size", "24000"]]


class PlainContext(Context):
    """A subclass keeps a program off the kernels, which would take longer to set up than to run once."""


@pytest.fixture(scope="module")
def cascades(tmp_path_factory):
    """A source model, and what Vela makes of it in stripes."""
    folder = tmp_path_factory.mktemp("cascades")
    path = write_model(folder, "cascade")
    source = npu_sim.load(path)
    return source, [like_source(npu_sim.load(each), source) for each in vela_many(path, folder, JOBS)]


def convolutions(graph):
    return Counter(node.output.shape for node in graph.nodes if isinstance(node.operator, ops.Convolution))


def commands_of(graph):
    return [
        each
        for segment in segments_of(graph)
        for each in segment.program.commands
        if isinstance(each, Compute)
    ]


def test_stripes_become_the_layers_of_the_source_in_one_native_call(cascades):
    source, models = cascades
    for model in models:
        graph = lift(model.graph, Datapath()).graph
        assert len(commands_of(model.graph)) > 2 * len(source.graph.layers)
        assert convolutions(graph) == convolutions(source.graph)
        assert not any(isinstance(node.operator, Rearrange) for node in graph.nodes)
        runner = BatchRunner(graph, instruction_set=FASTEST)
        runner.run([values[None] for values in random_inputs(model, 1)[0].values()], Context())
        (partition,) = runner.partitions
        assert partition.builder
        assert_batch_equals_run(npu_sim.Emulator(model, threads=2), random_inputs(model, 5))


@pytest.mark.parametrize("configuration", ["u55-128", "u85-256"])
def test_depth_slices_become_the_layers_of_the_source(configuration):
    source = npu_sim.load(shared("corpus/tflite/ad01_int8.tflite"))
    emulator = npu_sim.Emulator(source, f"ethos-{configuration}")
    layers = convolutions(lift(emulator.graph, Datapath()).graph)
    assert layers == {(1, 1, 1, 128): 8, (1, 1, 1, 8): 1, (1, 1, 1, 640): 1}
    assert configuration == "u55-128" or len(commands_of(emulator.graph)) > layers.total()


def test_the_positions_of_a_patch_embedding_become_one_convolution(tmp_path):
    net, path = Net("int8"), tmp_path / "patches.tflite"
    path.write_bytes(
        net.serialized(conv(net, net.input(1, 28, 42, 3), 16, (14, 14), (14, 14), padding=VALID))
    )
    model = npu_sim.load(vela_many(path, tmp_path, [["u85-256"]])[0])
    assert len(commands_of(model.graph)) >= 6
    assert convolutions(lift(model.graph, Datapath()).graph).total() == 1
    assert_batch_equals_run(npu_sim.Emulator(model), random_inputs(model))


def with_a_wrong_register(graph, random):
    """One register write is a little off: an address, an extent, a pad, a zero point or a scale."""

    def changed(segment):
        stream = segment.compiled.stream
        kinds = [
            each.opcode.name
            for each in stream.instructions
            if any(
                word in each.opcode.name for word in ("FM_", "FM2_", "ACTIVATION_M", "KERNEL_", "SCALE_BASE")
            )
            and any(type(value) is int for value in each.fields.values())
        ]
        kind = random.choice(sorted(set(kinds)))
        writes = [each for each in stream.instructions if each.opcode.name == kind]
        victim = writes[random.integers(len(writes))]
        field = random.choice([name for name, value in victim.fields.items() if type(value) is int])
        sizes = [1, 16, 64, 512, 1024] if "BASE" in kind or "STRIDE_" in kind else [1, 1, 2]
        value = max(victim.fields[field] + int(random.choice(sizes) * random.choice([-1, 1])), 0)
        wrong = victim._replace(fields={**victim.fields, field: value})
        instructions = tuple(wrong if each is victim else each for each in stream.instructions)
        return EthosUSegment.of(
            dataclasses.replace(
                segment.compiled, stream=dataclasses.replace(stream, instructions=instructions)
            )
        )

    return with_segments(graph, changed)


def count_damaged_streams_that_lift_to_their_own_bits(model, seeds):
    """Only those count whose damage changes the result."""
    samples, count = [list(sample.values()) for sample in random_inputs(model)], 0
    right = [run_graph(model.graph, sample, PlainContext()) for sample in samples]
    for seed in seeds:
        try:
            damaged = with_a_wrong_register(model.graph, np.random.default_rng(seed))
            expected = [run_graph(damaged, sample, PlainContext()) for sample in samples]
        except (ProgramError, UnpredictableError):
            continue
        lifted, context = lift(damaged, Datapath()), Context()
        if lifted.obstacle:
            continue
        runner = BatchRunner(lifted.graph, instruction_set=FASTEST)
        results = runner.run([np.stack(each) for each in zip(*samples, strict=True)], context)
        if not context.hazards:
            np.testing.assert_equal(
                [list(each) for each in zip(*results, strict=True)], expected, f"seed {seed}"
            )
            count += not all(map(np.array_equal, expected[0], right[0]))
    return count


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.long)])
def test_a_join_keeps_a_mistake_in_one_stripe(cascades, seeds):
    for model in cascades[1]:
        assert count_damaged_streams_that_lift_to_their_own_bits(model, seeds) >= len(seeds) // 4


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_mistakes_in_random_networks(tmp_path, seed):
    net, path = Net("int16" if seed % 4 == 3 else "int8", seed), tmp_path / "model.tflite"
    path.write_bytes(net.serialized(random_network(net)))
    for compiled in vela_many(path, tmp_path, JOBS):
        model = npu_sim.load(compiled)
        assert_batch_equals_run(npu_sim.Emulator(model), random_inputs(model))
        assert count_damaged_streams_that_lift_to_their_own_bits(model, range(30))


def test_a_stream_that_reads_what_the_run_before_left(cascades):
    """Without the first operation, the second reads a buffer that only later stripes write."""

    def without_first(segment):
        commands = list(segment.program.commands)
        commands.remove(next(each for each in commands if isinstance(each, Compute)))
        program = dataclasses.replace(segment.program, commands=tuple(commands))
        return dataclasses.replace(segment, program=program)

    model = npu_sim.Model(with_segments(cascades[1][0].graph, without_first))
    (name, first), *rest = (next(iter(sample.items())) for sample in random_inputs(model, 4))
    samples = [first, *(values for _, values in rest), first]
    in_turn, mixed = npu_sim.Emulator(model), npu_sim.Emulator(model)
    expected = [in_turn.run({name: each}).popitem()[1] for each in samples]
    assert not np.array_equal(expected[0], expected[-1])
    found = [
        mixed.run({name: samples[0]}).popitem()[1],
        *mixed.run_batch({name: samples[1:4]}).popitem()[1],
        mixed.run({name: samples[4]}).popitem()[1],
    ]
    np.testing.assert_equal(found, expected)
    assert_batch_equals_run(npu_sim.Emulator(model), random_inputs(model, 3))


def assert_same_as_run(emulator, samples):
    each = [emulator.run(sample) for sample in samples]
    fresh = npu_sim.Emulator(emulator.model, emulator.target)
    batch = fresh.run_batch({name: [sample[name] for sample in samples] for name in samples[0]})
    np.testing.assert_equal(batch, {name: np.stack([outputs[name] for outputs in each]) for name in batch})
    return fresh


def test_a_stream_that_jumps_is_not_lifted(tmp_path):
    (model,) = compiled_from_tosa([flow.model(flow.MODELS["nested"])], tmp_path, "u85-256")
    assert "branch or a loop" in lift(model.graph, Datapath()).obstacle
    assert_same_as_run(npu_sim.Emulator(model), flow.samples(-1, 2, 9))


def test_an_overflow_is_reported_for_the_same_commands_as_by_run(cascades):
    model = cascades[1][0]
    emulator = npu_sim.Emulator(model, npu_sim.load_target("ethos-u55-32", {"datapath.accumulator_bits": 14}))
    with pytest.warns(HazardWarning):
        batched = assert_same_as_run(emulator, random_inputs(model, 1))
    assert batched.hazards == emulator.hazards != []


@pytest.mark.parametrize(
    "setting", [{"rounding": "truncate"}, {"rounding": "half-even"}, {"multiplier_bits": 8}], ids=str
)
def test_a_changed_datapath_applies_to_the_lifted_stream(cascades, setting):
    model = cascades[1][1]
    target = npu_sim.load_target(
        "ethos-u85-128", {f"datapath.{key}": value for key, value in setting.items()}
    )
    assert_batch_equals_run(npu_sim.Emulator(model, target), random_inputs(model))


@pytest.mark.parametrize("name", shared_names("faults/*vela*"))
def test_compiled_files_with_faults(name):
    model = npu_sim.load(shared(name))
    assert_batch_equals_run(npu_sim.Emulator(model), random_inputs(model))
