"""The layers of the user's model keep their names and kinds through quantising and saving."""

import json
import re

import numpy as np
import pytest

import npu_sim
from npu_sim.formats.kit.expression import Expr
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.quantizer.preparation import prepare
from npu_sim.report import quantization
from npu_sim.report.folding import LONG_TABLE, folded
from npu_sim.report.tables import as_text
from tests.cli.running import cli
from tests.quantizer.support import gaussian
from tests.support import MODELS

WIDTH = 16
GAIN, OFFSET = np.linspace(0.5, 1.5, WIDTH)[None], np.linspace(-1, 1, WIDTH)[None]


class Exporter:
    """Writes each primitive as a layer of its own, under the scope of its module."""

    def __init__(self):
        self.builder, self.scope = GraphBuilder(), ""
        self.x = Expr(self.builder, self.builder.input("x", (4, WIDTH), DType.FP32))

    def __call__(self, kind, function):
        with self.builder.layer(f"{self.scope}/{kind}", kind):
            return function()

    def mean(self, x):
        return self("ReduceMean", lambda: x.mean([1]))

    def model(self, y):
        return npu_sim.Model(self.builder.finish([y.tensor]))


def bert_norm(op, x):
    mean = op.mean(x)
    centred = op("Sub", lambda: x - mean)
    variance = op.mean(op("Pow", lambda: centred * centred))
    shifted = op("Add", lambda: variance + 1e-5)
    deviation = op("Sqrt", lambda: shifted.map(ops.Sqrt()))
    unit = op("Div", lambda: centred / deviation)
    scaled = op("Mul", lambda: unit * GAIN)
    return op("Add", lambda: scaled + OFFSET)


def keras_norm(op, x):
    mean, mean_square = op.mean(x), op.mean(op("Square", lambda: x * x))
    variance = op("Sub", lambda: mean_square - mean * mean + 1e-3)
    inverse = op("Rsqrt", lambda: variance.map(ops.Rsqrt()))
    gain = op("Mul", lambda: inverse * GAIN)
    scaled, offset = op("Mul", lambda: x * gain), op("Sub", lambda: -(mean * gain) + OFFSET)
    return op("Add", lambda: scaled + offset)


def rms_norm(op, x):
    mean_square = op.mean(op("Pow", lambda: x * x))
    inverse = op("Rsqrt", lambda: (mean_square + 1e-6).map(ops.Rsqrt()))
    unit = op("Mul", lambda: x * inverse)
    return op("Mul", lambda: unit * GAIN)


def softmax(op, x):
    peak = op("ReduceMax", lambda: x.reduce(ops.ReduceMax, [1]))
    powers = op("Exp", lambda: (x - peak).map(ops.Exp()))
    total = op("ReduceSum", lambda: powers.reduce(ops.ReduceSum, [1]))
    return op("Div", lambda: powers / total)


def gelu(op, x):
    erf = op("Erf", lambda: (x / np.sqrt(2)).map(ops.Erf()))
    product = op("Mul", lambda: x * (erf + 1))
    return op("Mul", lambda: product * 0.5)


def tanh_gelu(op, x):
    half, inner = op("Mul", lambda: x * 0.5), op("Add", lambda: (x + x * x * x * 0.044715) * 0.7978846)
    tanh = op("Tanh", lambda: inner.map(ops.Tanh()))
    return op("Mul", lambda: half * (tanh + 1))


def silu(op, x):
    gate = op("Sigmoid", lambda: x.map(ops.Sigmoid()))
    return op("Mul", lambda: x * gate)


SPELLINGS = [
    (bert_norm, "LayerNorm"),
    (keras_norm, "LayerNorm"),
    (rms_norm, "RMSNorm"),
    (softmax, "Softmax"),
    (gelu, "GELU"),
    (tanh_gelu, "GELU"),
    (silu, "SiLU"),
]


def stack(blocks):
    op = Exporter()
    x = op.x
    for at in range(blocks):
        before = x
        for name, module in (("norm", bert_norm), ("act", gelu), ("rms", rms_norm), ("gate", silu)):
            op.scope = f"/block.{at}/{name}"
            x = module(op, x)
        op.scope = f"/block.{at}"
        x = op("Add", lambda x=x, before=before: x + before)
    return op.model(x)


def named(layers):
    return [(layer.name, layer.kind) for layer in layers]


@pytest.mark.parametrize(("module", "kind"), SPELLINGS, ids=[module.__name__ for module, _ in SPELLINGS])
def test_a_spelled_out_layer_is_one_row_everywhere(module, kind, tmp_path):
    op = Exporter()
    op.scope = "/net/part"
    model = op.model(module(op, op.x))
    samples = gaussian(model, 8, 0)
    small = npu_sim.quantize(model, samples, "int16x8")
    small.save(tmp_path / "m.tosa")
    estimate = npu_sim.Emulator(npu_sim.load(tmp_path / "m.tosa"), "reference").estimate()
    report = npu_sim.quantization_report(model, small, samples)
    assert named(report.layers) == named(estimate.layers) == [("/net/part", kind)]


def test_the_views_around_an_activation_stay_with_their_own_layers():
    op = Exporter()
    before = op("Transpose", lambda: op.x.transpose(1, 0).reshape(2, 32))
    activated = gelu(op, before)
    model = op.model(op("Transpose", lambda: activated.reshape(8, 8).transpose(1, 0)))
    samples = gaussian(model, 2, 0)
    report = npu_sim.quantization_report(model, npu_sim.quantize(model, samples, "int8"), samples)
    assert [(row.index, row.kind, row.dtype) for row in report.layers] == [
        (0, "Transpose", "int8"),
        (1, "GELU", "int8"),
        (4, "Transpose", "int8"),
    ]


def test_a_value_that_is_needed_elsewhere_keeps_its_row():
    op = Exporter()
    gate = op("Sigmoid", lambda: op.x.map(ops.Sigmoid()))
    product = op("Mul", lambda: op.x * gate)
    graph = op.builder.finish([product.tensor, gate.tensor])
    assert [layer.kind for layer in prepare(graph).layers] == ["Sigmoid", "Mul"]


def test_the_cast_of_an_int64_input_takes_no_source_layers_number():
    op = Exporter()
    tokens = Expr(op.builder, op.builder.input("tokens", (4, WIDTH), DType.INT64))
    gate = op("Tanh", lambda: op.x.map(ops.Tanh()))
    shifted = op("Add", lambda: tokens + 1)
    model = npu_sim.Model(op.builder.finish([gate.tensor, shifted.tensor]))
    samples = {"x": np.ones((2, 4, WIDTH), np.float32), "tokens": np.ones((2, 4, WIDTH), np.int64)}
    layers = npu_sim.quantize(model, samples, "int8").graph.layers
    assert len({layer.index for layer in layers}) == len(layers) == 3
    assert set(model.graph.layers) < set(layers)


def test_a_table_is_named_after_its_activation_and_not_the_gain_behind_it():
    op = Exporter()
    tanh = op("Tanh", lambda: op.x.map(ops.Tanh()))
    model = op.model(op("Mul", lambda: tanh * 3 + 1))
    small = npu_sim.quantize(model, gaussian(model, 2, 0), "int8")
    assert [node.layer.kind for node in small.graph.nodes if node.operator.name == "TABLE"] == ["Tanh"]


@pytest.mark.parametrize("suffix", [".tosa", ".json"])
def test_a_saved_model_has_the_layers_of_its_source(suffix, tmp_path):
    model, path = npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), tmp_path / f"m{suffix}"
    model.save(path)
    assert npu_sim.load(path).graph.layers == model.graph.layers
    npu_sim.load(path).save(tmp_path / "again.tosa")
    assert npu_sim.load(tmp_path / "again.tosa").graph.layers == model.graph.layers


def test_a_side_file_of_version_1_opens_and_a_damaged_layer_is_refused(tmp_path):
    model, side = npu_sim.load(MODELS / "tiny_cnn_int8.tflite"), tmp_path / "m.tosa.interface"
    model.save(tmp_path / "m.tosa")
    stored = json.loads(side.read_text())
    layers = stored.pop("layers")
    side.write_text(json.dumps(stored | {"version": 1}))
    old = npu_sim.load(tmp_path / "m.tosa")
    assert old.inputs == model.inputs
    assert all(node.layer.kind == node.operator.name for node in old.graph.nodes)
    for damage in ({"index": "0"}, {"kind": ""}, {"name": None}, {"results": 3}):
        side.write_text(json.dumps(stored | {"layers": [layers[0] | damage]}))
        with pytest.raises(npu_sim.ModelError, match="damaged"):
            npu_sim.load(tmp_path / "m.tosa")


def test_long_tables_show_a_repeated_block_once(tmp_path):
    model = stack(17)
    samples = gaussian(model, 2, 0)
    small = npu_sim.quantize(model, samples, "int16x8")
    small.save(tmp_path / "m.tosa")
    report = npu_sim.quantization_report(model, small, samples)
    assert len(report.layers) == len(cli("inspect", tmp_path / "m.tosa", "--json").json["layers"]) == 85
    total = npu_sim.Emulator(small, "reference").estimate().npu_cycles
    for text in (as_text(quantization.errors(report)), cli("inspect", tmp_path / "m.tosa").out):
        assert text.count("LayerNorm") <= 2 and text.count(" 5 layers") >= 15
        assert "--json lists every layer" in text
    for targets in (["reference"], ["reference", "reference-fp16"]):
        chosen = [word for target in targets for word in ("--target", target)]
        text = cli("estimate", tmp_path / "m.tosa", *chosen).out.partition("Repeated blocks")[0]
        cycles = re.findall(r"^ *[\d-]+ +(?:like \S+ +\d+ layers|/\S+ +\w+) +([\d,]+)", text, re.MULTILINE)
        assert len(cycles) < 30
        assert sum(int(each.replace(",", "")) for each in cycles) == total


@pytest.mark.parametrize("seed", range(20))
def test_folding_accounts_for_every_row_once(seed):
    rng = np.random.default_rng(seed)
    parts = [list(rng.integers(6, size=rng.integers(1, 12))) * rng.integers(1, 9) for _ in range(5)]
    items = list(enumerate(np.concatenate(parts)))
    rows, notes = folded(items, lambda item: (item[0], "", item[1], [item]), lambda i: i[1], lambda b: (b,))
    assert [item for row in rows for item in row[3]] == items
    assert bool(notes) == (len(rows) < len(items)) and (len(items) > LONG_TABLE or not notes)
    for _, like, _, block in (row for row in rows if row[1]):
        first, last = map(int, like.removeprefix("like ").split("-"))
        assert [kind for _, kind in block] == [kind for _, kind in items[first : last + 1]]
