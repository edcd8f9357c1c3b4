"""What a board should give: the emulator's values and time, and each diagnosis candidate's values."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from npu_sim.check.board import departures
from npu_sim.check.board.readings import BoardReading, TensorComparison, Tensors
from npu_sim.check.diagnosis import (
    USUAL_WIDTH_STEP,
    Candidate,
    arithmetic_candidates,
    datapath_candidates,
    diagnose,
    width_candidates,
)
from npu_sim.check.mismatch.causes import WIDTH_BITS
from npu_sim.check.mismatch.evidence import Evidence, Observation, log2_choose
from npu_sim.check.results import Tolerance
from npu_sim.emulator import Emulator, TargetLike, compiler_for, default_target
from npu_sim.errors import DoesNotFitError, HazardWarning
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, DType, Layer, Node
from npu_sim.ir.graph import outside_inputs
from npu_sim.model import Model, evaluate_layers
from npu_sim.target.loader import load_target

BoardAnswer = tuple[Tensors, Sequence[BoardReading]]
"""A sample's inputs, and the outputs that the board gave."""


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
        values = self.evaluated(inputs) if inner or not self._emulator else dict(inputs)
        if self._emulator:
            self._emulator.reset()
            values |= self._emulator.run(inputs)
        return values

    def evaluated(self, inputs: Tensors, candidate: Candidate | None = None) -> dict[str, np.ndarray]:
        """The inputs and every tensor of the file, from the reference operators and not the program."""
        model = candidate.model if candidate and candidate.model else self.model
        datapath = candidate.applied_to(self.target.datapath) if candidate else self.target.datapath
        with warnings.catch_warnings(action="ignore", category=HazardWarning):
            return {**inputs, **evaluate_layers(model, inputs, datapath)}

    def compare(self, readings: Sequence[BoardReading], tensors: Tensors) -> list[TensorComparison]:
        return [each.compare(tensors, self._tolerances.get(each.tensor.name, 0)) for each in readings]

    def agrees(self, readings: Sequence[BoardReading], tensors: Tensors) -> bool:
        return not any(each.differing for each in self.compare(readings, tensors))

    @cached_property
    def arithmetics(self) -> list[Candidate]:
        return arithmetic_candidates(self.model)

    def with_stated_arithmetic(self, name: object) -> Model | None:
        """The model as the board says that it rounds, unless the user chose, or Vela's program does."""
        if not name or self.model.options.arithmetic or self.compiler == "vela":
            return None
        return next((each.model for each in self.arithmetics if each.name == name), None)

    def known_departures(self, is_linux: bool, may_use_npu: bool) -> list[str]:
        """The layers that the board's tools are known to get wrong."""
        found, on_cpu = [], self.model.graph
        if may_use_npu and self.compiler != "cpu":
            found += departures.vela_suspects(self.model.graph, self.target.npu.configuration)
        if may_use_npu and self.compiler == "vela" and self._emulator:
            on_cpu = self._emulator.graph
        if is_linux or self.target.host.runtime == "litert":
            return found + departures.litert_suspects(on_cpu)
        return found + departures.cmsis_nn_suspects(on_cpu)

    def diagnose(self, answers: Sequence[BoardAnswer], datapaths: bool = True) -> list[Candidate]:
        """The candidates that give the board's outputs for every sample."""

        def reproduces(candidate: Candidate) -> bool:
            return all(self.agrees(readings, self._replay(inputs, candidate)) for inputs, readings in answers)

        own, types = self.target.datapath, {each.dtype for each in self.model.graph.tensors()}
        widest = 48 if types & {DType.INT48, DType.INT64} or own.has_stages else 32
        settings = datapath_candidates(own) if datapaths else []
        if datapaths:
            # Among all widths, one could give a few small errors by chance. Then only the usual ones count.
            step = 1 if self._surprise(answers) >= WIDTH_BITS else USUAL_WIDTH_STEP
            settings += width_candidates(own, widest, step)
        return diagnose([*self.arithmetics, *settings], reproduces)

    def _surprise(self, answers: Sequence[BoardAnswer]) -> float:
        """A bound, in bits, on how hard the errors are to guess."""
        compared = (
            each for inputs, readings in answers for each in self.compare(readings, self.tensors(inputs))
        )
        return sum(
            log2_choose(each.elements, each.differing) + each.differing for each in compared if each.elements
        )

    def evidence(self, answers: Sequence[BoardAnswer]) -> Evidence:
        """The integer outputs that the board gave exactly."""
        evidence = Evidence()
        for number, (inputs, readings) in enumerate(answers):
            exact = [
                each for each in readings if each.kind == BoardReading.kind and each.values.dtype.kind in "iu"
            ]
            tensors = self.tensors(inputs) if exact else {}
            for each in exact:
                name, ours = each.tensor.name, each.expected(tensors)
                source, dtype = f"sample {number}/{name}", DType.from_numpy(ours.dtype)
                evidence.add(
                    Observation.of(source, name, dtype, ours, each.values, ours != each.values, source)
                )
        return evidence

    def _replay(self, inputs: Tensors, candidate: Candidate) -> Tensors:
        """Another datapath runs the same program, so host layers and Vela's constants stay as flashed."""
        if candidate.model or not (emulator := self._emulator):
            return self.evaluated(inputs, candidate)
        emulator.reset()
        context = Context(candidate.applied_to(self.target.datapath))
        outputs = emulator.machine.run(bind_inputs(emulator.graph, inputs), context)
        return {**inputs, **self.model.named_outputs(outputs)}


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
