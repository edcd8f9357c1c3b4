"""What the arena of a compiled file holds from one operator to the next, and from one run to the next."""

import itertools
import os

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import npu_sim
from npu_sim.check.compiled import like_source
from npu_sim.formats.tflite.container import parse
from tests.ethosu.models import Net, conv, packed
from tests.ethosu.support import Golden, vela, vela_many
from tests.support import shared

VELA_3_9 = "NPU_SIM_VELA_3_9_PYTHON"
MISPLACED_BY_VELA_3_9 = 11


def on_the_cpu(n, x):
    """A tensor of the same shape and quantisation, by operators that no Vela puts on a U55 or U65."""
    _, height, width, depth = n.shape(x)
    if n.dtype == np.int8 and n.rng.random() < 0.5:
        folded = n.like(x, [1, height // 2, width // 2, depth * 4])
        n.add("SPACE_TO_DEPTH", [x], folded, "SpaceToDepth", blockSize=2)
        return n.add("DEPTH_TO_SPACE", [folded], n.like(x), "DepthToSpace", blockSize=2)
    real = n.add("DEQUANTIZE", [x], n.tensor(n.shape(x), np.float32, None))
    return n.add("QUANTIZE", [n.add("NEG", [real], n.like(real))], n.like(x))


def joined(n, parts, axis):
    shape = list(n.shape(parts[0]))
    shape[axis] = sum(n.shape(part)[axis] for part in parts)
    return n.add("CONCATENATION", parts, n.like(parts[0], shape), "Concatenation", axis=axis)


def write_shared_concatenations(folder, seed):
    """A chain of convolutions and CPU operators, whose results are gathered as a detector's head does."""
    n = Net("int8", seed)
    rng = n.rng
    height, width, depth = 2 * rng.integers(1, 5), 2 * rng.integers(1, 5), rng.choice([3, 4, 8, 20])
    x = first = n.input(1, height, width, depth, scale=0.2)
    taps = []
    for _ in range(rng.integers(3, 7)):
        x = conv(n, x, depth, (int(rng.choice([1, 3])),) * 2)
        weights = n.graph.tensors[n.graph.operators[-1].inputs[1]].quantization
        bias = n.graph.tensors[n.graph.operators[-1].inputs[2]].quantization
        gain = 0.2 / n.graph.tensors[x].quantization.scale[0]
        weights.scale, bias.scale = ([scale * gain for scale in each.scale] for each in (weights, bias))
        n.graph.tensors[x].quantization = n.graph.tensors[first].quantization
        taps.append(x)
        if rng.random() < 0.8:
            x = on_the_cpu(n, x)
            taps += [x] * (rng.random() < 0.3)
    outputs = []
    for _ in range(rng.integers(1, 4)):
        parts = [taps[at] for at in rng.permutation(len(taps))[: rng.integers(2, 5)]]
        parts = [on_the_cpu(n, part) if rng.random() < 0.7 else part for part in parts]
        if rng.random() < 0.3:
            flat = [1, height, width * depth]
            parts = [n.add("RESHAPE", [part, n.integers(flat)], n.like(part, flat)) for part in parts]
            outputs.append(joined(n, parts, int(rng.integers(1, 3))))
            continue
        whole = joined(n, parts, int(rng.integers(1, 4)))
        reader = rng.choice(["nothing", "cpu", "npu"])
        outputs.append(
            whole if reader == "nothing" else on_the_cpu(n, whole) if reader == "cpu" else conv(n, whole, 5)
        )
    (path := folder / f"gathered{seed}.tflite").write_bytes(n.serialized([*outputs, x]))
    return path


def npu_operators(model):
    kinds = [code.customCode for code in model.operatorCodes]
    return [each for each in model.subgraphs[0].operators if kinds[each.opcodeIndex] == b"ethos-u"]


def with_less_listed(path):
    """The same commands, with each result listed by its first writer alone, as Vela 3.9 does."""
    model, listed = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0), set()
    for operator in npu_operators(model):
        outputs = [] if operator.outputs is None else list(operator.outputs)
        operator.inputs = [*operator.inputs[:4], *(t for t in operator.inputs[4:] if t not in listed)]
        operator.outputs = [tensor for tensor in dict.fromkeys(outputs) if tensor not in listed]
        listed.update(outputs)
    path.write_bytes(packed(model))
    return path


def assert_equals_tflite_micro(golden, path):
    """By the operator definitions, through the emulated memories, and as a batch."""
    compiled = npu_sim.load(path)
    assert golden.mismatches(compiled) == 0
    emulator = npu_sim.Emulator(like_source(compiled, golden.model))
    each = [emulator.run(sample) for sample in golden.samples]
    emulator.reset()
    batch = emulator.run_batch({name: [s[name] for s in golden.samples] for name in golden.samples[0]})
    for name in batch:
        expected = [outputs[name] for outputs in golden.expected]
        np.testing.assert_array_equal([outputs[name] for outputs in each], expected)
        np.testing.assert_array_equal(batch[name], expected)
    golden.assert_batch_equals_run(compiled)


@pytest.mark.parametrize("seed", range(4))
def test_an_operator_writes_and_reads_more_than_it_lists(tmp_path, seed):
    golden = Golden(write_shared_concatenations(tmp_path, seed))
    path = vela(golden.path, tmp_path, ["u55-128", "u65-256"][seed % 2]).path
    before = path.read_bytes()
    assert with_less_listed(path).read_bytes() != packed(schema.ModelT.InitFromPackedBuf(before, 0))
    assert_equals_tflite_micro(golden, path)


def test_a_concatenation_that_three_operators_of_vela_3_9_fill():
    path = shared("faults/concat_vela.tflite")
    assert_equals_tflite_micro(Golden(shared("faults/concat.tflite")), path)
    rows = npu_sim.Emulator(npu_sim.load(path)).estimate().layers
    assert {row.index for row in rows} == set(range(8))


def vela_3_9():
    if VELA_3_9 not in os.environ:
        pytest.skip(f"needs {VELA_3_9}: the Python of an environment with ethos-u-vela 3.9.0")
    return os.environ[VELA_3_9]


@pytest.mark.long
@pytest.mark.parametrize("seed", [seed for seed in range(17) if seed != MISPLACED_BY_VELA_3_9])
def test_files_by_vela_3_9(tmp_path, seed):
    python, golden = vela_3_9(), Golden(write_shared_concatenations(tmp_path, seed))
    jobs = [["u55-128"], ["u65-512", "--optimise", "Size"]]
    for path in vela_many(golden.path, tmp_path, jobs, python=python):
        assert_equals_tflite_micro(golden, path)


@pytest.mark.long
def test_the_cpu_reads_whatever_lies_at_the_address_that_the_file_gives(tmp_path):
    """Vela 3.9 writes 0 as the address of one result, so a board passes on the first convolution's."""
    python, golden = vela_3_9(), Golden(write_shared_concatenations(tmp_path, MISPLACED_BY_VELA_3_9))
    compiled = npu_sim.load(vela(golden.path, tmp_path, python=python).path)
    outputs, expected = npu_sim.evaluate(compiled, golden.samples[0]), golden.expected[0]
    assert [name for name, value in outputs.items() if (value != expected[name]).any()] == ["t24"]
    np.testing.assert_array_equal(outputs["t24"], expected["t3"])


def handle(n, name):
    tensor = n.tensor([], np.int32, None)
    n.graph.tensors[tensor].type = schema.TensorType.RESOURCE
    return n.add("VAR_HANDLE", [], tensor, "VarHandle", container="", sharedName=name)


def write_streaming(folder, dtype, has_first_values, detour):
    """Two convolutions over time, each of which keeps its last inputs in a resource variable."""
    n = Net(dtype)
    main, x, kept = n.graph, n.input(1, 2, 2, 8), {}
    if has_first_values:
        n.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    for name, frames in (("first", 2), ("second", 4)):
        variable, shape = handle(n, name), [1, frames, 2, 8]
        old = n.add("READ_VARIABLE", [variable], n.like(x, shape))
        window = joined(n, [on_the_cpu(n, old) if detour == "read" else old, x], 1)
        new = n.add("SLICE", [window, n.integers([0, 2, 0, 0]), n.integers(shape)], n.like(old))
        n.add("ASSIGN_VARIABLE", [variable, on_the_cpu(n, new) if detour == "write" else new], [])
        kept[name] = main.tensors[old]
        x = conv(n, window, 8, (frames + 1, 1), padding=schema.Padding.VALID)
        x = on_the_cpu(n, x) if detour == "between" else x
    if has_first_values:
        n.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="setup")
        n.model.subgraphs.append(n.graph)
        for name, like in kept.items():
            values = n.constant(*like.shape)
            n.graph.tensors[values].quantization = like.quantization
            n.add("ASSIGN_VARIABLE", [handle(n, name), values], [])
        n.graph = main
    (path := folder / "streaming.tflite").write_bytes(n.serialized(x))
    return path


_STREAMING = list(itertools.product(["int8", "int16"], [True, False], [None, "between", "read", "write"]))


@pytest.mark.parametrize(
    ("dtype", "has_first_values", "detour"),
    [
        case if case[:2] == ("int8", True) else pytest.param(*case, marks=pytest.mark.long)
        for case in _STREAMING
    ],
)
def test_resource_variables_on_a_u85(tmp_path, dtype, has_first_values, detour):
    golden = Golden(write_streaming(tmp_path, dtype, has_first_values, detour), count=6)
    path = vela(golden.path, tmp_path, "u85-256").path
    assert not any(op.kind.endswith("VARIABLE") for op in parse(path.read_bytes(), "").subgraphs[0].operators)
    assert_equals_tflite_micro(golden, path)


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_a_streaming_model_step_after_step(target):
    golden = Golden(shared("faults/streaming.tflite"), count=6)
    emulator = npu_sim.Emulator(golden.model, target, compiler="vela")
    for sample, expected in zip(golden.samples, golden.expected, strict=True):
        for name, value in emulator.run(sample).items():
            np.testing.assert_array_equal(value, expected[name])


def test_a_variable_without_a_first_value_starts_at_its_zero_point(tmp_path):
    golden = Golden(write_streaming(tmp_path, "int8", False, None), count=3)
    for compiler in ("cpu", "vela"):
        emulator = npu_sim.Emulator(golden.model, "ethos-u85-256", compiler=compiler)
        for sample, expected in zip(golden.samples, golden.expected, strict=True):
            for name, value in emulator.run(sample).items():
                np.testing.assert_array_equal(value, expected[name])
