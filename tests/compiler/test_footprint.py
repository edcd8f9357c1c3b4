"""The memory and the host rows of programs in which the NPU runs only what Vela compiled."""

import csv

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import npu_sim
from npu_sim.compiler.codegen.host_program import left_by_compiler
from npu_sim.compiler.compilation import Compilation
from npu_sim.formats.tflite.container import parse
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.machine.memory import Memory
from tests.ethosu.models import Net, conv, packed, resize, softmax, write_model
from tests.ethosu.support import vela
from tests.support import MODELS, shared

U55 = "ethos-u55-128"
MODES = {
    "Shared_Sram": ("u55-128", "Ethos_U55_High_End_Embedded"),
    "Sram_Only": ("u55-128", "Ethos_U55_High_End_Embedded"),
    "Dedicated_Sram": ("u65-256", "Ethos_U65_High_End"),
}


def saved(folder, n, outputs):
    (path := folder / "model.tflite").write_bytes(n.serialized(outputs))
    return path


def compiled_in_mode(source, folder, mode):
    """The file, a target with that mode's memories, and the bytes that Vela says it uses of each memory."""
    configuration, system = MODES[mode]
    arguments = ["--config", "Arm/vela.ini", "--system-config", system, "--memory-mode", mode]
    path, target = (
        vela(source, folder, configuration, *arguments).path,
        npu_sim.load_target(f"ethos-{configuration}"),
    )
    memory = {"sram": target.memory.sram.model_copy(update={"size_bytes": 1 << 24})}
    memory |= {"external": None} if mode == "Sram_Only" else {}
    target = target.model_copy(update={"memory": target.memory.model_copy(update=memory)})
    (summary,) = folder.glob("*_summary_*.csv")
    (row,) = csv.DictReader(summary.read_text().splitlines())
    used = {key.removesuffix("_memory_used"): float(row[key]) * 1024 for key in row if "memory_used" in key}
    return path, target, used


def without_runtime(estimate):
    """The SRAM and the external memory in use, less the runtime's own share, of which Vela knows nothing."""
    runtime = estimate.arena_parts["runtime"]
    in_sram = any(each.name == "runtime" for each in estimate.allocations)
    return estimate.sram_bytes - runtime * in_sram, estimate.external_bytes - runtime * (not in_sram)


def assert_as_vela_says(source, folder, mode):
    """Vela's summary leaves out the constants and the state of CPU operators."""
    path, target, used = compiled_in_mode(source, folder, mode)
    operators = [op for op in parse(path.read_bytes(), "").subgraphs[0].operators if op.kind != "ethos-u"]
    tensors = {tensor for op in operators for tensor in op.inputs if tensor}
    constants = sum({id(t.content): len(t.content) for t in tensors if t.content}.values())
    state = sum(np.prod(t.shape) * t.dtype.itemsize for t in tensors if t.is_variable)
    sram, external = used["sram"] + used["on_chip_flash"], used["dram"] + used["off_chip_flash"]
    expected = {
        "Shared_Sram": (sram + state, external + constants),
        "Sram_Only": (sram + state + constants, 0),
        "Dedicated_Sram": (sram, external + state + constants),
    }
    estimate = npu_sim.Emulator(npu_sim.load(path), target, compiler="vela").estimate()
    assert without_runtime(estimate) == expected[mode]
    on_host = {row.index for row in estimate.layers if row.runs_on == "host" and row.host_ms > 0}
    assert on_host == {op.index for op in operators}
    assert all(row.runs_on != "npu+host" for row in estimate.layers)


@pytest.mark.parametrize("mode", MODES)
def test_segments_around_the_cpu_share_one_arena_and_their_constants(tmp_path, mode):
    n = Net("int8")
    x = conv(n, n.input(1, 6, 6, 8), 8)
    real = n.add("DEQUANTIZE", [x], n.tensor(n.shape(x), np.float32, None))
    real = n.add("ADD", [real, n.tensor([8], np.float32, None, values=range(8))], n.like(real), "Add")
    assert_as_vela_says(saved(tmp_path, n, conv(n, n.add("QUANTIZE", [real], n.like(x)), 8)), tmp_path, mode)


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name",
    [
        "keyword_scrambled_8bit",
        "kws_ref_model",
        "vww_96_int8",
        "trained_lstm_int8",
        "yolo-fastest_192_face_v4",
    ],
)
def test_the_corpus_takes_the_memory_that_vela_says(tmp_path, name, mode):
    assert_as_vela_says(shared(f"corpus/tflite/{name}.tflite"), tmp_path, mode)


@pytest.mark.parametrize("mode", MODES)
def test_a_file_that_vela_left_wholly_on_the_cpu(tmp_path, mode):
    n = Net("int8")
    source = saved(tmp_path, n, resize(n, "BILINEAR", [4, 4], [12, 12]))
    path, target, _ = compiled_in_mode(source, tmp_path, mode)
    estimate = npu_sim.Emulator(npu_sim.load(path), target, compiler="vela").estimate()
    arena, constants = (4 * 4 + 12 * 12) * 20, 8
    expected = {
        "Shared_Sram": (arena, constants),
        "Sram_Only": (arena + constants, 0),
        "Dedicated_Sram": (0, arena + constants),
    }
    assert without_runtime(estimate) == expected[mode]
    assert (estimate.npu_cycles, [row.runs_on for row in estimate.layers]) == (0, ["host"])


def test_a_tensor_without_an_address_goes_where_the_runtime_would_put_it(tmp_path):
    path = vela(write_model(tmp_path, "around_the_cpu"), tmp_path).path
    planned = npu_sim.Emulator(npu_sim.load(path)).estimate().arena_parts["tensors"]
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    (entry,) = (entry for entry in model.metadata if entry.name == b"OfflineMemoryAllocation")
    words = model.buffers[entry.buffer].data.copy().view("<i4")
    (floor,) = (op for op in parse(path.read_bytes(), "").subgraphs[0].operators if op.kind == "FLOOR")
    words[3 + floor.outputs[0].index], model.buffers[entry.buffer].data = -1, words.view("u1")
    path.write_bytes(packed(model))
    # The scratch tensor spans the planned part from the first ethos-u operator to the last.
    assert npu_sim.Emulator(npu_sim.load(path)).estimate().arena_parts["tensors"] == planned + 6 * 6 * 8 * 4


def test_a_cpu_operator_that_only_slices_has_a_row():
    estimate = npu_sim.Emulator(npu_sim.load(shared("faults/shuffle_vela.tflite"))).estimate()
    assert without_runtime(estimate) == (78_448, 4112 + 4)
    assert [row.kind for row in estimate.layers if row.host_ms] == ["GATHER"]


def test_state_on_the_cpu_is_in_sram_and_nothing_writable_is_in_flash():
    model = npu_sim.load(shared("corpus/tflite/keyword_scrambled_8bit.tflite"))
    program = npu_sim.Emulator(model, U55, compiler="vela").program
    assert program.sram_bytes - program.arena_parts["runtime"] == 5120 + 320
    assert not any(region.writable for region in program.regions if region.memory is Memory.EXTERNAL)


def test_a_program_that_does_not_fit_is_refused_with_its_need():
    model = npu_sim.load(shared("corpus/tflite/vww_96_int8.tflite"))
    with pytest.raises(npu_sim.DoesNotFitError, match="49,152") as caught:
        npu_sim.Emulator(model, npu_sim.load_target(U55, {"memory.sram.size_bytes": 42 * 1024}), "vela")
    assert caught.value.needed_bytes == 49_152 + caught.value.tensors["runtime"]


def test_on_the_cpu_only_the_tensors_between_layers_take_room(tmp_path):
    n = Net("int8")
    scores = softmax(n, 4, 64)
    flat = n.add("RESHAPE", [scores, n.integers([256])], n.like(scores, [256]))
    estimate = npu_sim.Emulator(npu_sim.load(saved(tmp_path, n, flat)), U55, compiler="cpu").estimate()
    assert (without_runtime(estimate)[0], estimate.npu_cycles) == (2 * 256, 0)
    assert [(row.kind, row.runs_on) for row in estimate.layers] == [("SOFTMAX", "host"), ("RESHAPE", "host")]


def test_parts_that_were_compiled_apart_take_turns_in_one_memory(tmp_path):
    """Each has its own arena and constants. Only the tensor that passes a part by is added to its arena."""
    target, builder = npu_sim.load_target(U55), GraphBuilder()
    x = skip = builder.input("x", (1, 8, 8, 16), DType.INT8)
    alone = []
    for channels in (16, 64):
        n = Net("int8", channels)
        source = saved(tmp_path, n, conv(n, conv(n, n.input(*x.shape), channels), 16))
        model = npu_sim.load(vela(source, tmp_path).path)
        alone.append(npu_sim.Emulator(model).estimate())
        (x,) = builder.add_node(model.graph.nodes[0].operator, [x])
        x = builder.add(ops.Reverse(1), x)
    graph = builder.finish([builder.add(ops.Concat(3), x, skip)])
    program = Compilation(graph, target, left_by_compiler).program(1 << 20)
    assert (
        program.arena_parts["tensors"]
        == max(each.arena_parts["tensors"] for each in alone) + skip.type.nbytes
    )
    assert program.bytes_in(Memory.EXTERNAL) == sum(each.external_bytes for each in alone)


def test_on_the_cpu_a_tosa_convolution_stores_no_accumulators():
    model = npu_sim.load(MODELS / "ds_cnn.tosa")
    allocations = npu_sim.Emulator(model, U55, compiler="cpu").estimate().allocations
    held = {tensor.dtype for tensor in model.graph.tensors() if tensor.name in {a.name for a in allocations}}
    assert held == {DType.INT8}
