"""Small models of single operators, most of which no file of the corpus has."""

import contextlib
import random
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import npu_sim
from tools.fuzz.damage import EDGES
from tools.fuzz.sample import Sample, use_model

_REAL_EDGES = (0, -1, 1e-45, 1e-10, 1000, 1e10, 3e38, np.inf, -np.inf, np.nan)


def tosa(folder: Path) -> Iterator[Sample]:
    from tests.formats.tosa.support import single
    from tests.ir.ops.test_against_reference import FAMILIES

    for make in FAMILIES:
        for seed, suffix in enumerate((".tosa", ".json") * 2):
            path = folder / f"{make.__name__}_{seed}{suffix}"
            single(*make(np.random.default_rng(seed)))[0].save(path)
            yield Sample(path, use_model)


def tflite(folder: Path) -> Iterator[Sample]:
    from tests.formats.tflite.cases import CASES, drawn

    for case, (_, types) in CASES.items():
        for dtype in types:
            path = folder / f"{case}_{dtype}.tflite"
            path.write_bytes(drawn(case, dtype, 0).to_bytes())
            yield Sample(path, use_model)


def onnx(folder: Path) -> Iterator[Sample]:
    """Those of the onnx package's own cases that load, with all inputs but the first as constants."""
    from onnx import numpy_helper

    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    for case in cases:
        graph, (inputs, _), path = case.model.graph, case.data_sets[0], folder / f"{case.name}.onnx"
        if "expanded" in case.name or not all(isinstance(each, np.ndarray | np.generic) for each in inputs):
            continue
        for declared, value in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
        path.write_bytes(case.model.SerializeToString())
        with contextlib.suppress(npu_sim.Error):
            npu_sim.load(path)
            yield Sample(path, use_model, damage=_with_one_extreme)


def _with_one_extreme(content: bytes, rng: random.Random) -> bytes:
    """A changed byte cannot make a number of protobuf's large, so this changes the parsed model."""
    from onnx import ModelProto, numpy_helper

    model = ModelProto.FromString(content)
    graph, whole = model.graph, rng.choice((*EDGES, 1 << 40, (1 << 63) - 1, -(1 << 63)))
    dimensions = [each for value in graph.input[:1] for each in value.type.tensor_type.shape.dim]
    attributes = [each for node in graph.node for each in node.attribute]
    chosen = rng.choice([*dimensions[-2:], *attributes, *attributes, *graph.initializer, None])
    if chosen is None:
        model.opset_import[0].version = rng.randrange(7, 26)
    elif hasattr(chosen, "dim_value"):
        chosen.dim_value = rng.choice((0, 1, 2, 7, 255, -1, 1 << 30, 1 << 40))
    elif hasattr(chosen, "ints"):
        chosen.i, chosen.f = whole, rng.choice(_REAL_EDGES)
        if chosen.ints:
            chosen.ints[rng.randrange(len(chosen.ints))] = whole
    elif (values := numpy_helper.to_array(chosen).copy()).size:
        with np.errstate(all="ignore"):
            extreme = np.array(rng.choice(_REAL_EDGES) if values.dtype.kind == "f" else whole)
            values.flat[rng.randrange(values.size)] = extreme.astype(values.dtype)
        chosen.CopyFrom(numpy_helper.from_array(values, chosen.name))
    return model.SerializeToString()
