"""The test cases that a .bpte holds beside its program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_sim.formats.executorch.program import Method, TensorValue, entry, tensor_value
from npu_sim.formats.executorch.reader import reading
from npu_sim.formats.tosa.fields import Record
from npu_sim.ir import require


class BundledCase(NamedTuple):
    """Tensors by name, in logical layout. A case need not have expected outputs."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


def bundled_cases(method: Method) -> list[BundledCase]:
    suites = (suite for suite in method.file.test_suites if suite["method_name"] == method.name)
    cases = []
    for number, case in enumerate(case for suite in suites for case in suite["test_cases"]):
        with reading(f"{method.file.name}, test case {number}"):
            inputs, outputs = case["inputs"], case["expected_outputs"]
            expected = _tensors(outputs, method.interface("output")) if outputs else {}
            cases.append(BundledCase(_tensors(inputs, method.interface("input")), expected))
    return cases


def _tensors(
    values: Sequence[Record], interface: dict[str, tuple[int, TensorValue]]
) -> dict[str, np.ndarray]:
    tensors = {}
    for name, (position, declared) in interface.items():
        value = entry(values, position, "bundled value")
        require(value["item_type"] == "Tensor" and value["item"], f"the value for '{name}' is no tensor")
        bundled = tensor_value(value["item"], memoryview(value["item"]["data"]))
        require(bundled.type == declared.type, f"'{name}' must be {declared.type}, not {bundled.type}")
        tensors[name] = np.asarray(bundled.data)
    return tensors
