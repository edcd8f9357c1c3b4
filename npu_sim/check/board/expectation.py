"""What a board should give: the emulator's values and time, and the values of the other arithmetics."""

import contextlib
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from npu_sim.check.board.readings import Comparison, Reading, Tensors
from npu_sim.check.results import Tolerance
from npu_sim.emulator import Emulator, TargetLike, compiler_for, default_target
from npu_sim.errors import DoesNotFitError, HazardWarning, ModelError
from npu_sim.ir import Layer, Node
from npu_sim.ir.graph import outside_inputs
from npu_sim.model import Model, evaluate_layers
from npu_sim.target.loader import load_target

Evidence = tuple[Tensors, Sequence[Reading]]
"""A sample's inputs, and what the board made of them."""


class Expectation:
    """Every sample starts from the model's initial state."""

    def __init__(
        self,
        model: Model,
        target: TargetLike | None,
        compiler: str | None,
        float_tolerance: float | None = None,
    ) -> None:
        self.model, self.target = model, load_target(target or default_target(model))
        self.compiler = compiler_for(model, self.target, compiler)
        self.notes: list[str] = []
        self._tolerances = _float_tolerances(model, Tolerance(float_share=float_tolerance))
        self._emulator: Emulator | None = None
        try:
            self._emulator = Emulator(model, self.target, compiler)
        except DoesNotFitError as error:
            self.notes.append(f"There is no estimate, because {error}.")
        self.estimate = self._emulator.estimate() if self._emulator else None
        self.vela_version = self._emulator.vela_version if self._emulator else None

    def tensors(self, inputs: Tensors, inner: bool = False) -> dict[str, np.ndarray]:
        """The inputs and the emulator's outputs; with `inner`, the file's other tensors too."""
        values = self.plainly(self.model, inputs) if inner or not self._emulator else dict(inputs)
        if self._emulator:
            self._emulator.reset()
            values |= self._emulator.run(inputs)
        return values

    def plainly(self, model: Model, inputs: Tensors) -> dict[str, np.ndarray]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", HazardWarning)
            return {**inputs, **evaluate_layers(model, inputs, self.target.datapath)}

    def compare(self, readings: Sequence[Reading], tensors: Tensors) -> list[Comparison]:
        return [each.compare(tensors, self._tolerances.get(each.tensor.name, 0)) for each in readings]

    def agrees(self, readings: Sequence[Reading], tensors: Tensors) -> bool:
        return not any(each.differing for each in self.compare(readings, tensors))

    def matching_arithmetics(self, evidence: Sequence[Evidence]) -> list[str]:
        """Those that give the board's outputs for every sample."""
        return [
            name
            for name, model in self.variants.items()
            if all(self.agrees(readings, self.plainly(model, inputs)) for inputs, readings in evidence)
        ]

    @cached_property
    def variants(self) -> dict[str, Model]:
        """The model under each named arithmetic that can express it."""
        found = {}
        for name in self.model.arithmetics:
            with contextlib.suppress(ModelError):
                found[name] = self.model.with_arithmetic(name)
        return found


def _float_tolerances(model: Model, tolerance: Tolerance) -> dict[str, float]:
    """For each float tensor that is computed from floats. One that is only dequantised must be exact."""
    graph = model.graph
    layers: dict[Layer, list[Node]] = {}
    for node in graph.nodes:
        layers.setdefault(node.layer, []).append(node)
    tolerances = {}
    for nodes in layers.values():
        if any(each.dtype.is_float and not each.is_constant for each in outside_inputs(nodes)):
            for tensor in (made for node in nodes for made in node.outputs if made.dtype.is_float):
                for name in {tensor.name, (tensor.origin or tensor).name}:
                    tolerances[name] = tolerance.share_for(tensor.dtype)
    return tolerances
