"""A tensor that keeps only a few codes under a shared scale is named, and no other is."""

import onnx
import pytest

import npu_sim
from npu_sim.formats.kit.expression import concatenate, elementwise
from npu_sim.ir import ops
from npu_sim.ir.passes.collapse import find_collapses
from npu_sim.report import quantization
from npu_sim.report.tables import as_text
from tests.cli.running import cli
from tests.formats.tflite.support import saved
from tests.quantizer.support import gaussian, model_of
from tests.support import MODELS
from tools.examples.tflite_writer import Writer


def head(folder, shared, join="Concat<axis=1>", dtype="int8"):
    """A detector's head in QDQ form, as another tool would have quantised it."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        head ({dtype}[1,4] boxes, {dtype}[1,4] logits) => ({dtype}[1,N] y)
        <float shared = {{{shared}}}, float tenth = {{0.1}}, float fine = {{0.008}}, {dtype} z = {{0}}> {{
            b = DequantizeLinear(boxes, shared, z)
            l = DequantizeLinear(logits, tenth, z)
            s = Sigmoid(l)
            q = QuantizeLinear(s, fine, z)
            d = DequantizeLinear(q, fine, z)
            j = {join}(b, d)
            y = QuantizeLinear(j, shared, z)
        }}""")
    model.graph.node[2].name, model.graph.node[5].name = "scores", "join"
    onnx.save(model, folder / "head.onnx")
    return folder / "head.onnx"


@pytest.mark.parametrize("join", ["Concat<axis=1>", "Add"])
def test_scores_under_the_scale_of_boxes_are_named_with_the_cause(join, tmp_path):
    (found,) = find_collapses(npu_sim.load(head(tmp_path, 0.5, join)).graph)
    assert (found.layer.name, found.shared_in.name, found.codes, found.scale) == ("scores", "join", 3, 0.5)
    assert find_collapses(npu_sim.load(head(tmp_path, 0.02, join)).graph) == []


@pytest.mark.parametrize("command", ["run", "inspect", "estimate"])
def test_a_command_warns_and_so_it_does_for_the_saved_model(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of(lambda x, y: concatenate([x * 300, y.map(ops.Sigmoid())], 1), (1, 40), (1, 20))
    npu_sim.quantize(model, gaussian(model, 4, 0), "int8").save("own.tosa")
    for path, kind in ((head(tmp_path, 2.5), "(Sigmoid)"), ("own.tosa", "(SIGMOID)")):
        done = cli(command, path)
        assert done.code == 0 and f"{kind} collapses to " in done.err


def test_the_report_knows_from_the_samples_what_no_bound_shows():
    model = model_of(lambda x, y: concatenate([x, elementwise(ops.MatMul(), y, y)], 1), (1, 8, 8), (1, 8, 8))
    samples = gaussian(model, 4, 0)
    samples["x0"] *= 2000
    small = npu_sim.quantize(model, samples, "int8")
    assert find_collapses(small.graph) == []
    report = npu_sim.quantization_report(model, small, samples)
    assert [each.shared_in.kind for each in report.collapses] == ["CONCAT"]
    assert "collapses to" in as_text(quantization.errors(report))
    assert (
        npu_sim.quantization_report(model, npu_sim.quantize(model, samples, "int16x8"), samples).collapses
        == []
    )


def test_a_tensor_that_is_constant_in_float_has_lost_nothing():
    model = model_of(lambda x, y: concatenate([x, y], 1), (8, 8), (8, 8))
    samples = gaussian(model, 2, 0)
    samples["x1"] *= 0
    assert (
        npu_sim.quantization_report(model, npu_sim.quantize(model, samples, "int8"), samples).collapses == []
    )


@pytest.mark.parametrize(
    ("wide", "narrow", "count"), [([4, 8], [8], 0), ([8], [4, 8], 1)], ids=["bias", "mask"]
)
def test_a_small_bias_is_no_collapse_but_scores_under_a_broadcast_mask_are(wide, narrow, count, tmp_path):
    writer = Writer()
    operands = [writer.input(wide, "int16", 1e-2, 0), writer.input(narrow, "int16", 2e-7, 0)]
    writer.operator("SUB", operands, [writer.output([4, 8], "int16", 1e-2, 0)], "Sub")
    assert len(find_collapses(npu_sim.load(saved(writer, tmp_path)).graph)) == count


def test_sound_models_have_none():
    graphs = [npu_sim.load(MODELS / name).graph for name in ("tiny_cnn_int8.tflite", "tiny_cnn_qdq.onnx")]
    graphs.append(npu_sim.load(MODELS / "ds_cnn.tosa").graph)
    assert [found for graph in graphs for found in find_collapses(graph)] == []
