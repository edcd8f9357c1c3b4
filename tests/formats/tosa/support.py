"""Small TOSA files and graphs, and comparison with Arm's reference model."""

import json
import warnings

import numpy as np

import npu_sim
from npu_sim.check.oracles.tosa_ref import TosaReference
from npu_sim.formats.tosa import legacy_schema, schema
from npu_sim.ir import DType, GraphBuilder
from tests.support import package


def tensor(name, shape, kind="INT32", values=None, **more):
    record = {"name": name, "shape": list(shape), "type": kind, **more}
    if values is not None:
        record["data"] = list(DType[kind].pack(np.asarray(values)))
    return record


def op(kind, inputs, outputs, **attribute):
    return {"op": kind, "inputs": inputs.split(), "outputs": outputs.split(), "attribute": attribute}


def block(operators, tensors, inputs="x", outputs="y", name="main"):
    constants = [
        op("CONST", "", each["name"]) for each in tensors if "data" in each and "variable" not in each
    ]
    listed = {"operators": constants + operators, "tensors": tensors}
    return {"name": name, **listed, "inputs": inputs.split(), "outputs": outputs.split()}


def document(*blocks, version=(1, 0)):
    for operator in (operator for each in blocks for operator in each["operators"]):
        kind, attribute = operator["op"], operator.pop("attribute", {})
        table = schema.attribute_type(kind) if version >= (1, 0) else legacy_schema.ATTRIBUTE_TYPES.get(kind)
        if table:
            operator.update(attribute_type=table, attribute=attribute)
    label = {"_major": version[0], "_minor": version[1], "_patch": 0, "_draft": False}
    if version < (0, 51):
        return {"version": label, "blocks": list(blocks)}
    return {"version": label, "regions": [{"name": each["name"], "blocks": [each]} for each in blocks]}


def load_json(folder, *blocks, version=(1, 0), **options):
    path = folder / "model.json"
    path.write_text(json.dumps(document(*blocks, version=version)))
    return npu_sim.load(path, **options)


def random_values(rng, shape, dtype):
    """Over the whole range, with the extremes overrepresented."""
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape) * 4).astype(dtype.numpy)
    low, high = (-7, 7) if dtype is DType.INT4 else dtype.range
    values = rng.integers(low, high, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.1, rng.choice([low, high], shape), values).astype(dtype.numpy)


def single(operator, *operands):
    """A model of one operator, and its inputs. Each operand is an array and its type."""
    builder = GraphBuilder()
    tensors = [builder.input(f"x{at}", np.shape(value), dtype) for at, (value, dtype) in enumerate(operands)]
    model = npu_sim.Model(builder.finish([builder.add(operator, *tensors, name="y")]))
    return model, {f"x{at}": np.asarray(value, dtype.numpy) for at, (value, dtype) in enumerate(operands)}


def result(operator, *operands):
    return npu_sim.evaluate(*single(operator, *operands))["y"]


def assert_matches_reference(model, *steps):
    """Every tensor that the reference model shows has our bits and type."""
    package("tosa_tools")
    state = {}
    origins = {each.name: each.origin.name for each in model.graph.tensors() if each.origin}
    origins |= {each.name: each.name for each in model.outputs}
    with TosaReference(model) as oracle, warnings.catch_warnings():
        warnings.simplefilter("ignore", npu_sim.HazardWarning)
        for inputs in steps:
            ours, theirs = npu_sim.evaluate_layers(model, inputs, state=state), oracle.run(inputs)
            assert {each.name for each in model.outputs} <= theirs.keys()
            for name, value in theirs.items():
                np.testing.assert_array_equal(ours[origins[name]], value, err_msg=name, strict=True)
