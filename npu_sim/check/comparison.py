"""Compares a model with an oracle, layer by layer and at its outputs."""

import dataclasses
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.check.compiled import StreamLayers, is_delegate_source, like_source, zero_point_of
from npu_sim.check.layer_causes import explain_layers, rule_of
from npu_sim.check.mismatch.layers import DifferingStep, evidence_of_layers
from npu_sim.check.mismatch.reading import Diagnosis, read_mismatch
from npu_sim.check.oracles.base import Oracle, OracleInfo
from npu_sim.check.oracles.bundled import ADVICE, BundledOutputs
from npu_sim.check.oracles.choice import choose_oracle
from npu_sim.check.oracles.registry import open_oracle
from npu_sim.check.results import CheckResult, LayerCheck, OutputCheck, TensorCheck, Tolerance
from npu_sim.check.stepping import FileValues, Key, Stepper, key_of
from npu_sim.compiler.compilation import compiled_for
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import HazardWarning, InputError, UnavailableError, UnpredictableError
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.ethosu.departures.locator import SampleDepartures
from npu_sim.ethosu.segment import segments_of
from npu_sim.fixedpoint.difference import top_class
from npu_sim.formats.datasets import Dataset, Progress, Sample, dataset_for
from npu_sim.ir import DType, Tensor, ops
from npu_sim.ir.context import host_datapath
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.ir.passes.mapping.mapper import map_to_stages
from npu_sim.machine.program import Compute, HostCall
from npu_sim.model import Model
from npu_sim.runs import measure_accuracy

DEFAULT_SAMPLES = 10
_STEPS_KEPT = 3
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
    sequence: bool = False,
    python: Path | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Run `inputs`, or `samples` seeded ones, here and in an oracle.

    A stateful model takes them in order; labelled samples each start from a reset state, unless they are
    one `sequence`.

    Without `inputs`, `against` or `source`, a .bpte is compared with all the cases that it holds.

    For a Vela-compiled model the oracle runs `source`, the model that it was compiled from. `python` is the
    interpreter that has tflite-runtime. Raises UnavailableError if the oracle is missing or cannot run,
    and InputError if it gives no tensor to compare.
    """
    notes: list[str] = []
    if not (against or source) and inputs is None and (bundled := BundledOutputs.of(model)):
        against, inputs = bundled, bundled.inputs
    require_runnable(model.graph)
    if source:
        model = like_source(model, source)
        if is_delegate_source(model, source):
            notes.append(
                f"Compared: {segments_of(model.graph)[0].compiled.layer.name}, and nothing around it."
            )
    elif compiled_for(model.graph) and not isinstance(against, Oracle):
        wanted = "a delegate's TOSA" if model.format == "executorch" else "the original"
        raise UnavailableError(f"no oracle runs the compiled {model.name}; give {wanted} with --source")
    dataset = dataset_for(model.graph, inputs, samples, seed)
    emulator, original = Emulator(model, target, compiler), source or model
    # A runtime has rules and known gaps, but not the faults of hardware.
    may_be_hardware = isinstance(against, Oracle)
    with ExitStack() as stack:
        if not against:
            choice = choose_oracle(original, is_compiled=emulator.compiler == "vela")
            if choice.model is not original:
                model = original = choice.model
                emulator = Emulator(model, target, compiler)
            against = stack.enter_context(choice.open())
            notes += choice.notes
        elif not isinstance(against, Oracle):
            against = stack.enter_context(open_oracle(against, original, python))
        comparison = _OracleComparison(emulator, original)
        for sample in dataset:
            if labels is not None and not sequence and original.graph.states:
                against.reset()
                comparison.reset()
            comparison.add(sample, against)
            if progress:
                progress(1)
    comparison.judge(tolerance := tolerance or Tolerance(), against.info)
    layers = comparison.compared_layers()
    outputs = [row for row in comparison.outputs.values() if row.total.elements]
    if not (layers or outputs):
        raise InputError(
            f"nothing was compared: {against.info.name} holds no output of {original.name}, "
            "and none of the inner tensors that its program stores"
        )
    if isinstance(against, BundledOutputs) and any(row.total.differing for row in outputs):
        notes.append(ADVICE)
    accuracy = {}
    if labels is not None:
        accuracy = measure_accuracy(emulator, dataset, labels, sequence=sequence)
        accuracy[against.info.name] = float(np.mean(np.asarray(labels) == comparison.their_classes))
    return CheckResult(
        model.arithmetic,
        against.info,
        len(dataset),
        tolerance,
        layers,
        outputs,
        accuracy,
        comparison.departures(),
        model=model.name,
        target=emulator.target.name,
        compiler=emulator.compiler,
        vela_version=emulator.vela_version,
        notes=[*notes, *comparison.hazards.values(), *map(str, comparison.departures())],
        diagnosis=comparison.diagnosis() if may_be_hardware else None,
    )


class _OracleComparison:
    """Outputs come from the emulator, and inner tensors from the plain operators on its datapath.

    For a command stream the inner tensors are the stream's own. A layer's own error then has two parts:
    the stream against the source model, which is Vela's, and the source model against the oracle.
    """

    def __init__(self, emulator: Emulator, original: Model) -> None:
        self._emulator, self._original = emulator, original
        is_ours = emulator.compiler == "npu-sim" and original is emulator.model
        self._mapped = map_to_stages(original.graph, emulator.target.datapath if is_ours else None)
        graph = self._mapped.graph
        commands = list(emulator.program.all_commands())
        on_host = {node.layer for each in commands if isinstance(each, HostCall) for node in each.nodes}
        on_host -= {each.layer for each in commands if isinstance(each, Compute)}
        self._stepper = Stepper(graph, emulator.target.datapath, on_host)
        self._keys = {tensor.name: key_of(tensor) for tensor in original.graph.tensors()}
        # Without its source, a compiled file has no layers to compare, only outputs.
        self._tensors = {} if compiled_for(graph) else self._stepper.watched
        has_stream = compiled_for(emulator.graph) and not compiled_for(graph)
        self._stream = StreamLayers(emulator.graph, graph, self._tensors) if has_stream else None
        # The stream is read with the model's own arithmetic, which is not what an altered datapath gives.
        datapath = emulator.target.datapath
        self._is_plain = datapath == dataclasses.replace(
            host_datapath(datapath), accumulator_bits=datapath.accumulator_bits, overflow=datapath.overflow
        )
        self._producers = graph.producers()
        self.layers = {
            key: LayerCheck(
                self._producers[t].layer, t.origin.name if t.origin else t.name, (t.origin or t).dtype
            )
            for key, t in self._tensors.items()
        }
        self.outputs = {
            t: OutputCheck(self._producers[t].layer if t in self._producers else None, t.name, t.dtype)
            for t in graph.outputs
        }
        self.their_classes: list[int] = []
        self._own_state: dict[str, np.ndarray] = {}
        self._forced_state: dict[str, np.ndarray] = {}
        self._differing_steps: list[DifferingStep] = []
        self.hazards: dict[tuple[object, str], str] = {}

    def reset(self) -> None:
        self._emulator.reset()
        self._own_state, self._forced_state = {}, {}
        if self._stream:
            self._stream.locator.reset()

    def add(self, sample: Sample, oracle: Oracle) -> None:
        findings, streamed = self._stream.step(sample) if self._stream else (None, None)
        try:
            shown = oracle.run(sample)
        except UnavailableError as refusal:
            if wrong := [each for each in self.departures() if each.is_miscompiled]:
                found = f"Against npu-sim's own run of the source, Vela miscompiled {wrong[0]}"
                raise UnavailableError(f"{refusal}\n{found}") from refusal
            raise
        ours = self._run(sample, findings)
        held = [tensor for tensor in self.outputs if tensor.name in shown]
        for tensor in held:
            self._add_output(tensor, ours[tensor.name], shown)
        self.their_classes += [int(shown[tensor.name].argmax()) for tensor in held[:1] if tensor.type.size]
        if self.layers:
            by_key = {self._keys[name]: value for name, value in shown.items()}
            self._add_layers(sample, by_key, streamed if self._is_plain else None)

    def _run(self, sample: Sample, findings: SampleDepartures | None) -> Mapping[str, np.ndarray]:
        try:
            with warnings.catch_warnings(action="ignore", category=HazardWarning):
                ours = self._emulator.run(sample)
        except UnpredictableError:
            # The source ran, so a miscompiled layer raised this. The trace ignores it, and has the outputs.
            if not (findings and any(each.is_miscompiled for each in findings.departures.values())):
                raise
            return self._original.named_outputs(findings.outputs)
        found = {(each.layer, each.rule): str(each) for each in self._emulator.hazards}
        self.hazards = found | self.hazards
        return ours

    def _add_output(self, tensor: Tensor, ours: np.ndarray, shown: Mapping[str, np.ndarray]) -> None:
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
        row.total.add(ours, theirs, zero_point_of(tensor))

    def _add_layers(self, sample: Sample, shown: FileValues, streamed: FileValues | None) -> None:
        """Run twice: on our own values for `total`, and with the oracle's forced in for `own`."""
        unforced = self._stepper.step(sample, self._own_state)
        theirs = {
            k: shown[k].reshape(v.shape)
            for k, v in unforced.items()
            if k in shown and shown[k].size == v.size
        }
        zero_points = {key: zero_point_of(self._tensors[key]) for key in theirs}
        for key in theirs:
            self.layers[key].total.add((streamed or unforced)[key], theirs[key], zero_points[key])
        differing = not all(np.array_equal(unforced[key], theirs[key]) for key in theirs)
        state_before = dict(self._forced_state)
        forced = unforced
        if differing or self._own_state:
            forced = self._stepper.step(sample, self._forced_state, theirs)
        known = {key for key in theirs if self.layers[key].own.differing}
        wrong = {k for k in theirs if self.layers[k].own.add(forced[k], theirs[k], zero_points[k])}
        if wrong - known or (wrong and len(self._differing_steps) < _STEPS_KEPT):
            self._differing_steps.append(DifferingStep(sample, state_before, theirs))

    def judge(self, tolerance: Tolerance, oracle: OracleInfo) -> None:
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
        datapath, unmapped = self._emulator.target.datapath, {}
        for key, row in self.layers.items():
            if row.layer in self._mapped.losses:
                row.stage_losses = self._mapped.losses[row.layer] if row.own.differing else {}
            if row.stage_losses:
                continue
            unmapped[key] = row
            if row.own.differing and row.layer and model.arithmetic and not row.dtype.is_float:
                row.rule = rule_of(model, model.arithmetic, row.layer)
        plain = host_datapath(datapath) if self._mapped.losses else datapath
        explain_layers(model, plain, unmapped, self._differing_steps, oracle)
        if self._stream:
            outputs_differ = any(row.total.differing for row in self.outputs.values())
            self._stream.attribute_errors(self.layers, outputs_differ)

    def diagnosis(self) -> Diagnosis | None:
        """Of the layers that pass, and those that fail for no reason yet known."""
        keys = {
            key
            for key, row in self.layers.items()
            if not row.own.differing or not (row.passed or row.explained_by)
        }
        if not any(self.layers[key].own.differing for key in keys):
            return None
        datapath = self._emulator.target.datapath
        return read_mismatch(
            evidence_of_layers(self._mapped.graph, datapath, keys, self._differing_steps), datapath
        )

    def _step_size(self, tensor: Tensor) -> float:
        """The distance between the values of a float tensor that holds dequantised integers; otherwise 0."""
        producer = self._producers.get(tensor)
        if producer and isinstance(producer.operator, ops.Movement):
            return self._step_size(producer.inputs[0])
        return producer.operator.scale if producer and isinstance(producer.operator, ops.Dequantize) else 0

    def compared_layers(self) -> list[LayerCheck]:
        """What lies inside a layer, or a stream does not store, is listed only if an error starts there."""
        stored = self._stream.read if self._stream and self._is_plain else self.layers
        compared = {key: row for key, row in self.layers.items() if row.total.elements}
        listed = {key: row for key, row in compared.items() if key in stored}
        inner = self._inside_layers(listed) if self._original.format == "tosa" else set()
        return [
            row for key, row in compared.items() if (key in listed and key not in inner) or row.own.differing
        ]

    def _inside_layers(self, rows: Mapping[Key, LayerCheck]) -> set[Key]:
        """A saved model has a tensor for each operator of a source layer. Each layer keeps its last row."""
        graph = self._mapped.graph
        readers, last = graph.consumers(), {row.layer: key for key, row in rows.items()}
        return {
            key
            for key, row in rows.items()
            if key != last[row.layer]
            and self._tensors[key] not in graph.outputs
            and all(node.layer == row.layer for node in readers.get(self._tensors[key], ()))
        }

    def departures(self) -> list[Departure]:
        return list(self._stream.locator.departures.values()) if self._stream else []
