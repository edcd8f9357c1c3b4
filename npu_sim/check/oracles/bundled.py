"""The expected outputs in an ExecuTorch .bpte, standing as an oracle for its own inputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.formats.datasets import Dataset
from npu_sim.formats.executorch.bundle import BundledCase, bundled_cases
from npu_sim.formats.executorch.program import PteFile
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.model import Model

ADVICE = (
    "A bundle's outputs often come from PyTorch's simulated quantisation, which can be a few LSB from any "
    "integer program. --tolerance allows for that, and --source compares a delegate exactly."
)


class BundledOutputs(Oracle):
    """Answers the samples of `inputs`, in their order."""

    def __init__(self, model: Model, cases: Sequence[BundledCase]) -> None:
        self.info = OracleInfo("bundled outputs", model.name, {"samples": len(cases)})
        self.inputs = Dataset(len(cases), lambda: (case.inputs for case in cases))
        self._cases = iter(cases)

    @classmethod
    def of(cls, model: Model) -> "BundledOutputs | None":
        """None unless the model's file holds expected outputs for its method."""
        if model.format != "executorch" or model.path is None:
            return None
        file = PteFile(read_model_bytes(model.path), str(model.path))
        cases = bundled_cases(file.method(model.options.function))
        return cls(model, cases) if any(case.outputs for case in cases) else None

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return next(self._cases).outputs
