"""One use of a MIL operation, with the source of its expected result."""

from dataclasses import dataclass, field

import numpy as np

from tests.formats.mil.programs import inferred

_RNG = np.random.default_rng(7)


def normal(*shape):
    return _RNG.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return np.abs(normal(*shape)) + np.float32(0.1)


def ints(*values):
    return np.array(values, np.int32)


@dataclass
class Case:
    """`inputs` vary at run time and `fixed` are constants. Without a `twin`, coremltools is asked."""

    kind: str
    inputs: dict
    fixed: dict = field(default_factory=dict)
    twin: object = None
    opset: str = "iOS18"

    def build(self, mb, *values):
        given = dict(zip(self.inputs, values, strict=True))
        if self.kind in ("concat", "stack", "einsum"):
            given = {"values": tuple(values)}
        return getattr(mb, self.kind)(**given, **self.fixed)

    def expected(self):
        arrays = list(self.inputs.values())
        return self.twin(*arrays) if self.twin else inferred(self.build, arrays, self.opset)


def case(kind, x=None, twin=None, opset="iOS18", inputs=None, **fixed):
    return Case(kind, inputs or ({} if x is None else {"x": x}), fixed, twin, opset)


def onnx_node(kind, *operands, outputs=1, **attributes):
    """The outputs of one ONNX node in onnxruntime. An operand of None is left out."""
    import onnxruntime
    from onnx import helper, numpy_helper

    names = ["" if value is None else f"in{at}" for at, value in enumerate(operands)]
    results = [f"out{at}" for at in range(outputs)]
    constants = [numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, operands, strict=True) if n]
    node = helper.make_node(kind, names, results, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], "twin", [], declared, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})


def twin(kind, *constants, **attributes):
    return lambda *inputs: onnx_node(kind, *inputs, *constants, **attributes)
