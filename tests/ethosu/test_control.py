"""U85 streams with jumps and indexed DMAs."""

import dataclasses

import numpy as np
import pytest

import npu_sim
from npu_sim.check.compiled import like_source
from npu_sim.errors import ProgramError, UnpredictableError
from npu_sim.ethosu.decoder import decode
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.values import random_inputs
from npu_sim.machine.program import IndexedDma, SynchronousCall
from npu_sim.machine.timing.estimate import estimate_program
from tests.ethosu import control_flow as flow
from tests.ethosu.models import Net, embedding, gather_of_result, scatter, write_model
from tests.ethosu.support import Golden, assert_batch_equals_run, compiled_from_tosa, vela
from tests.graphs import assert_same
from tests.machine.timing.test_loops import CONSTANT, macs_executed
from tests.support import shared


@pytest.fixture(scope="module")
def emulators(tmp_path_factory):
    sources = {name: flow.model(make) for name, make in flow.MODELS.items()}
    sources |= {seed: flow.random_model(seed) for seed in range(6)}
    compiled = compiled_from_tosa(list(sources.values()), tmp_path_factory.mktemp("control"), "u85-256")
    return {
        name: (sources[name], npu_sim.Emulator(model)) for name, model in zip(sources, compiled, strict=True)
    }


@pytest.mark.parametrize("name", [*flow.MODELS, *range(6)])
def test_a_stream_that_jumps_equals_its_source(emulators, name):
    source, emulator = emulators[name]
    assert any(isinstance(each, SynchronousCall) and each.inline for each in emulator.program.all_commands())
    for sample in flow.samples(-1, 2, 9):
        assert_same(emulator.run(sample), npu_sim.evaluate(source, sample))


@pytest.mark.parametrize("name", CONSTANT)
def test_the_turns_inside_a_stream_are_counted(emulators, name):
    found = emulators[name][1].estimate()
    assert (found.unbounded_loops, found.macs) == ((), CONSTANT[name] * flow.macs())
    assert found.host_ms == 0
    assert max(each.end for each in found.timeline) == found.npu_cycles


@pytest.mark.parametrize("seed", range(6))
def test_an_estimate_counts_what_a_stream_executes(emulators, seed):
    emulator = emulators[seed][1]
    found, executed = emulator.estimate(), macs_executed(emulator, flow.samples(0)[0])
    assert (found.unbounded_loops, found.macs) == ((), executed)


def test_turns_that_depend_on_data_must_be_given(emulators):
    emulator = emulators["constant_in_data"][1]
    assert len(emulator.estimate().unbounded_loops) == 1
    assert estimate_program(emulator.program, emulator.target, loop_count=5).macs == 5 * 3 * flow.macs()


@pytest.mark.parametrize("name", ["nested", "branch"])
def test_a_jump_to_anywhere_else_is_refused_with_its_offset(emulators, name):
    (segment,) = segments_of(emulators[name][1].graph)
    stream = segment.compiled.stream
    jumps = [each for each in stream.instructions if each.opcode.name == "NPU_OP_BRANCH"]
    for jump in jumps:
        for target in (jump.offset, 2, 1 << 20):
            moved = jump._replace(fields={**jump.fields, "branch_target": target})
            instructions = tuple(moved if each is jump else each for each in stream.instructions)
            with pytest.raises(ProgramError, match=r"offset 0x0.*NPU_OP_BRANCH"):
                decode(
                    dataclasses.replace(stream, instructions=instructions),
                    segment.regions,
                    segment.compiled.layer,
                    {},
                )


def test_a_tflite_loop_around_streams_equals_tflite_micro_and_starts_the_npu_in_each_turn(tmp_path):
    golden = Golden(write_model(tmp_path, "loop"))
    model = npu_sim.load(vela(golden.path, tmp_path, "u85-256").path)
    assert golden.mismatches(model) == 0
    target = npu_sim.load_target("ethos-u85-256", {"host.driver_overhead_us": 1000})
    found = npu_sim.Emulator(model, target).estimate()
    assert found.macs == 6 * 6 * 3 * 3 * 8 * (5 * 8 + 4)
    assert found.driver_ms == 6 + 5 + 1


def on_u85(folder, make):
    net, path = Net("int8"), folder / "model.tflite"
    path.write_bytes(net.serialized(make(net)))
    model = npu_sim.load(vela(path, folder, "u85-256").path)
    assert any(isinstance(each, IndexedDma) for each in segments_of(model.graph)[0].program.commands)
    return path, model


@pytest.mark.parametrize(("index_type", "tokens"), [("int32", 1), ("int32", 6), ("int64", 6)])
def test_an_embedding(tmp_path, index_type, tokens):
    path, model = on_u85(tmp_path, lambda n: embedding(n, index_type, tokens))
    source = npu_sim.load(path)
    emulator = npu_sim.Emulator(like_source(model, source))
    sample = random_inputs(source.graph, np.random.default_rng(0))
    assert_same(emulator.run(sample), npu_sim.evaluate(source, sample))
    assert_batch_equals_run(emulator, [sample])
    assert emulator.estimate().bytes_read["external"] >= tokens * 24
    for outside in (-1, 50):
        wrong = {name: np.full_like(value, outside) for name, value in sample.items()}
        with pytest.raises(UnpredictableError, match=f"from 0 to 49, but found {outside}"):
            emulator.run(wrong)
        with pytest.raises(UnpredictableError, match=f"from 0 to 49, but found {outside}"):
            emulator.run_batch({name: [sample[name], wrong[name]] for name in sample})


def test_a_gather_of_a_result_equals_tflite_micro(tmp_path):
    path, model = on_u85(tmp_path, lambda n: gather_of_result(n, np.int32))
    assert Golden(path).mismatches(model) == 0


def test_the_wait_that_vela_omits_before_int64_indices_is_found(tmp_path):
    _, model = on_u85(tmp_path, lambda n: gather_of_result(n, np.int64))
    with pytest.raises(ProgramError, match=r"DMA_GATHER.*without waiting for the compute queue"):
        npu_sim.Emulator(model).run(random_inputs(model.graph, np.random.default_rng(0)))
    with pytest.raises(ProgramError, match=r"DMA_GATHER.*without waiting for the compute queue"):
        npu_sim.Emulator(model).run_batch(
            {each.name: np.zeros((1, *each.shape), each.dtype) for each in model.inputs}
        )


def test_a_scatter(tmp_path):
    _, model = on_u85(tmp_path, scatter)
    sample = random_inputs(model.graph, np.random.default_rng(0))
    (updates,), (result,) = sample.values(), npu_sim.Emulator(model).run(sample).values()
    expected = np.zeros((9, 20), np.int8)
    expected[[4, 0, 7]] = updates.reshape(3, 20)
    np.testing.assert_array_equal(result.reshape(9, 20), expected)
    assert_batch_equals_run(npu_sim.Emulator(model), [sample])


def test_a_channel_shuffle_equals_tflite_micro(tmp_path):
    golden = Golden(shared("faults/shuffle.tflite"))
    assert golden.mismatches(npu_sim.load(vela(golden.path, tmp_path, "u85-256").path)) == 0
