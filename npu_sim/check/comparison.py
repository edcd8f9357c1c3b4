"""Compares a model with an oracle, layer by layer and at its outputs."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import ops
from npu_sim.check.diagnosis import Evidence, explain, rule_of
from npu_sim.check.oracles.base import Oracle
from npu_sim.check.oracles.registry import default_oracle, open_oracle
from npu_sim.check.results import CheckResult, LayerCheck, OutputCheck, TensorCheck, Tolerance
from npu_sim.check.statistics import top_class
from npu_sim.check.stepping import Seen, Stepper, key_of
from npu_sim.compiler.driver import compiled_for
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import HazardWarning, UnavailableError
from npu_sim.formats.datasets import Dataset, Progress, Sample, dataset_for
from npu_sim.ir import DType, Tensor
from npu_sim.machine.program import Compute, HostCall
from npu_sim.model import Model
from npu_sim.runs import measure_accuracy

DEFAULT_SAMPLES = 10
_EVIDENCE_KEPT = 3
"""Steps kept for diagnosis, besides each that shows a layer to differ for the first time."""


def check_model(
    model: Model,
    against: str | Oracle | None = None,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    tolerance: Tolerance | None = None,
    target: TargetLike | None = None,
    compiler: str | None = None,
    source: Model | None = None,
    labels: ArrayLike | None = None,
    python: Path | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Run `inputs`, or `samples` seeded ones, here and in an oracle. A stateful model takes them in order.

    For a Vela-compiled model the oracle runs `source`, the model that it was compiled from. `python` is the
    interpreter that has tflite-runtime. Raises UnavailableError if the oracle is missing or cannot run.
    """
    if source:
        from npu_sim.check.compiled import like_source

        model = like_source(model, source)
    elif compiled_for(model.graph) and not isinstance(against, Oracle):
        raise UnavailableError(f"no oracle runs the compiled {model.name}; give the original with --source")
    dataset = dataset_for(model.graph, inputs, samples, seed)
    emulator, original = Emulator(model, target, compiler), source or model
    comparison = _Comparison(emulator, original)
    with ExitStack() as stack:
        if not isinstance(against, Oracle):
            against = stack.enter_context(open_oracle(against or default_oracle(original), original, python))
        for sample in dataset:
            comparison.add(sample, against.run(sample))
            if progress:
                progress(1)
    comparison.judge(tolerance := tolerance or Tolerance())
    accuracy = {} if labels is None else measure_accuracy(emulator, dataset, labels)
    if labels is not None:
        accuracy[against.info.name] = float(np.mean(np.asarray(labels) == comparison.their_classes))
    return CheckResult(
        model.name,
        emulator.target.name,
        model.arithmetic,
        against.info,
        len(dataset),
        tolerance,
        [row for row in comparison.layers.values() if row.total.elements],
        [row for row in comparison.outputs.values() if row.total.elements],
        comparison.notes(),
        accuracy,
    )


class _Comparison:
    """Outputs come from the emulator, and inner tensors from the plain operators on its datapath."""

    def __init__(self, emulator: Emulator, original: Model) -> None:
        self._emulator, self._original = emulator, original
        graph = original.graph
        commands = list(emulator.program.all_commands())
        on_host = {node.layer for each in commands if isinstance(each, HostCall) for node in each.nodes}
        on_host -= {each.layer for each in commands if isinstance(each, Compute)}
        # A compiled model has other inner tensors than its source.
        self._is_compiled = bool(compiled_for(emulator.graph))
        self._stepper = Stepper(graph, emulator.target.datapath, on_host)
        self._keys = {tensor.name: key_of(tensor) for tensor in graph.tensors()}
        self._tensors = {} if self._is_compiled else {key: t for key, (_, t) in self._stepper.watched.items()}
        self._makers = graph.producers()
        self.layers = {
            key: LayerCheck(
                self._makers[t].layer, t.origin.name if t.origin else t.name, (t.origin or t).dtype
            )
            for key, t in self._tensors.items()
        }
        self.outputs = {
            t: OutputCheck(self._makers[t].layer if t in self._makers else None, t.name, t.dtype)
            for t in graph.outputs
        }
        self.their_classes: list[int] = []
        self._free_state: dict[str, np.ndarray] = {}
        self._led_state: dict[str, np.ndarray] = {}
        self._evidence: list[Evidence] = []
        self._steps: list[tuple[Sample, Sample]] = []
        self._hazards: dict[tuple[object, str], str] = {}

    def add(self, sample: Sample, shown: Mapping[str, np.ndarray]) -> None:
        with warnings.catch_warnings(action="ignore", category=HazardWarning):
            ours = self._emulator.run(sample)
        self._hazards = {
            (each.layer, each.rule): str(each) for each in self._emulator.hazards
        } | self._hazards
        held = [tensor for tensor in self.outputs if tensor.name in shown]
        differing = sum(self._add_output(tensor, ours[tensor.name], shown) for tensor in held)
        self.their_classes += [int(shown[tensor.name].argmax()) for tensor in held[:1] if tensor.type.size]
        if not self._is_compiled:
            self._add_layers(sample, {self._keys[name]: value for name, value in shown.items()})
        elif differing or self._original.graph.states:
            self._steps.append((sample, {tensor.name: shown[tensor.name] for tensor in held}))

    def _add_output(self, tensor: Tensor, ours: np.ndarray, shown: Mapping[str, np.ndarray]) -> int:
        theirs, row = shown[tensor.name], self.outputs[tensor]
        if theirs.size != ours.size:
            raise UnavailableError(
                f"the oracle gives '{tensor.name}' shape {list(theirs.shape)}, not {tensor.type}"
            )
        theirs = theirs.reshape(ours.shape)
        if ours.size > 1:
            agree = top_class(ours) == top_class(theirs)
            row.rankings += agree.size
            row.agreeing_rankings += int(agree.sum())
        return row.total.add(ours, theirs, _zero_point(tensor))

    def _add_layers(self, sample: Sample, shown: Seen) -> None:
        free = self._stepper.step(sample, self._free_state)
        theirs = {
            k: shown[k].reshape(v.shape) for k, v in free.items() if k in shown and shown[k].size == v.size
        }
        zero_points = {key: _zero_point(self._tensors[key]) for key in theirs}
        differing = sum(
            self.layers[key].total.add(free[key], theirs[key], zero_points[key]) for key in theirs
        )
        state_before = dict(self._led_state)
        led = self._stepper.step(sample, self._led_state, theirs) if differing or self._free_state else free
        known = {key for key in theirs if self.layers[key].own.differing}
        wrong = {key for key in theirs if self.layers[key].own.add(led[key], theirs[key], zero_points[key])}
        if wrong - known or (wrong and len(self._evidence) < _EVIDENCE_KEPT):
            self._evidence.append(Evidence(sample, state_before, theirs))

    def judge(self, tolerance: Tolerance) -> None:
        """Set what each row may differ by, and look for the cause of each difference."""
        model = self._original
        has_fp16 = any(
            tensor.dtype is DType.FP16 and not tensor.is_constant for tensor in model.graph.tensors()
        )
        share = tolerance.share_for(DType.FP16 if has_fp16 else DType.FP32)
        rows: list[tuple[Tensor, TensorCheck]] = [
            (self._tensors[key], row) for key, row in self.layers.items()
        ]
        for tensor, row in [*rows, *self.outputs.items()]:
            steps = tolerance.lsb * self._step_size(tensor)
            row.allowed_error = steps + share * row.total.peak if row.dtype.is_float else tolerance.lsb
        for row in self.layers.values():
            if row.own.differing and row.layer and model.arithmetic and not row.dtype.is_float:
                row.rule = rule_of(model, model.arithmetic, row.layer)
        explain(model, self._emulator.target.datapath, self.layers, self._evidence)

    def _step_size(self, tensor: Tensor) -> float:
        """The distance between the values of a float tensor that holds dequantised integers; otherwise 0."""
        maker = self._makers.get(tensor)
        if maker and isinstance(maker.operator, ops.Movement):
            return self._step_size(maker.inputs[0])
        return maker.operator.scale if maker and isinstance(maker.operator, ops.Dequantize) else 0

    def notes(self) -> list[str]:
        notes = list(self._hazards.values())
        has_source = self._is_compiled and not compiled_for(self._original.graph)
        if has_source and any(row.total.differing for row in self.outputs.values()):
            from npu_sim.check.compiled import vela_departures

            samples, expected = zip(*self._steps, strict=True)
            departures = vela_departures(Model(self._emulator.graph), self._original, samples, expected)
            unexplained = "None of Vela's known departures from tflite-micro explains the difference."
            notes += [str(departure) for departure in departures] or [unexplained]
        return notes


def _zero_point(tensor: Tensor) -> int:
    held = tensor.quantization.zero_point if tensor.quantization else 0
    return held + (tensor.origin.offset if tensor.origin else 0)
