"""Makes the file to flash: has Vela compile a model, checks that very file against it, and saves it."""

import dataclasses
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files, limits
from npu_sim.compiler import toolchain
from npu_sim.compiler.vela import flashing
from npu_sim.compiler.vela.driver import is_given_whole
from npu_sim.compiler.vela.installation import VelaLike, using_vela
from npu_sim.compiler.vela.settings import VelaSettings
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import InputError, UnpredictableError, UnsupportedError
from npu_sim.ethosu.departures.departure import Departure
from npu_sim.ethosu.departures.locator import Locator
from npu_sim.ethosu.interface import paired, with_interface
from npu_sim.ethosu.segment import segments_of
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.datasets import Dataset, dataset_for
from npu_sim.formats.tflite.container import parse
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Node, Quantization, Tensor, ops
from npu_sim.ir.ops.interpreter import require_runnable, run_graph
from npu_sim.ir.passes.copying import copy_graph
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.model import Model, PathLike, TensorInfo, load
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

FORMAT_VERSION = 1
DEFAULT_ARRAY = "model_data"
_HEADERS, _C_FILES = (".h", ".hpp"), (".c", ".cc", ".cpp")
_LAYERS_NAMED = 5


@dataclass(frozen=True)
class Deployment:
    """Vela's file for a model, and how it compares with that model."""

    source: Model
    content: bytes = field(repr=False)
    settings: VelaSettings = field(repr=False)
    estimate: Estimate = field(repr=False)
    inputs: list[TensorInfo]
    """Those of the compiled file, in its order, which need not be the source's."""
    outputs: list[TensorInfo]
    samples: int
    tolerance: int
    differences: dict[str, Difference]
    """For each of the source's outputs."""
    departures: list[Departure]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether the outputs are within the tolerance, and no layer was miscompiled."""
        return not any(each.is_miscompiled for each in self.departures) and all(
            each.largest_error <= self.tolerance for each in self.differences.values()
        )

    @property
    def operators(self) -> list[str]:
        """Every kind of operator in the file, each of which the firmware must register."""
        subgraphs = parse(self.content, self.source.name).subgraphs
        return sorted({operator.kind for subgraph in subgraphs for operator in subgraph.operators})

    @property
    def verdict(self) -> str:
        differing = sum(each.differing for each in self.differences.values())
        if not differing:
            return f"the outputs equal those of {self.source.name} on {self.samples:,} samples, bit for bit"
        elements = sum(each.elements for each in self.differences.values())
        largest = max(each.largest_error for each in self.differences.values())
        return (
            f"{differing:,} of {elements:,} output values differ from those of {self.source.name} "
            f"on {self.samples:,} samples, by up to {largest:g} LSB"
        )

    def save(self, *paths: PathLike, array_name: str = DEFAULT_ARRAY) -> list[Path]:
        """Write each .tflite or C file, and Vela's settings beside the first. Returns every file written."""
        *models, beside = written = reserve_files(paths, array_name, self.source.sources)
        if not self.passed:
            reasons = "; ".join([self.verdict, *map(str, self.departures)])
            raise InputError(f"Vela's file failed its check, so it is not saved: {reasons}")
        estimate = self.estimate
        remarks = [
            f"{self.source.name}, compiled by Vela {estimate.vela_version} for {estimate.target}.",
            f"SHA-256 {hashlib.sha256(self.content).hexdigest()}",
            f"Checked by npu-sim: {self.verdict}.",
            *self.notes,
        ]
        for path in models:
            is_header = path.suffix.lower() in _HEADERS
            if is_header or path.suffix.lower() in _C_FILES:
                files.write_file(path, flashing.as_c_array(self.content, array_name, remarks, is_header))
            else:
                files.write_file(path, self.content)
        given, options = self.source.name, self.source.options
        if not is_given_whole(self.source):
            given = f"{Path(given).stem}.tosa"
            remarks.append("Vela was given the model as npu-sim writes it in TOSA 1.0.")
        elif options.shapes or options.function:
            remarks.append(
                f"Vela's copy had the shapes {dict(options.shapes)} and the chosen signature first."
            )
        files.write_file(beside, flashing.as_settings_file(self.settings, beside.name, given, remarks))
        return written

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "model": self.source.name,
            "passed": self.passed,
            "file_bytes": len(self.content),
            "operators": self.operators,
            "inputs": [each.to_dict() for each in self.inputs],
            "outputs": [each.to_dict() for each in self.outputs],
            "samples": self.samples,
            "tolerance": self.tolerance,
            "differences": {name: each.to_dict() for name, each in self.differences.items()},
            "departures": [each.to_dict() for each in self.departures],
            "notes": list(self.notes),
            "estimate": self.estimate.to_dict(),
        }


def reserve_files(paths: Sequence[PathLike], array_name: str, sources: Sequence[Path] = ()) -> list[Path]:
    """The files that `Deployment.save` would write, with the settings last. Refuses any that it cannot."""
    models, suffixes = list(map(Path, paths)), (".tflite", *_C_FILES, *_HEADERS)
    if not models or any(path.suffix.lower() not in suffixes for path in models):
        raise InputError(f"the name of a file to flash must end in one of {', '.join(suffixes)}")
    if not re.fullmatch(r"[A-Za-z_]\w*", array_name, re.ASCII):
        raise InputError(f"the array's name must be a C identifier, not '{array_name}'")
    written = [*models, Path(f"{os.fspath(models[0])}.ini")]
    files.reserve_outputs(written, sources)
    return written


@limits.within_memory("compile the model")
def compile_model(
    model: Model,
    target: TargetLike,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    *,
    samples: int = 10,
    seed: int = 0,
    tolerance: int = 0,
    vela: VelaLike | None = None,
) -> Deployment:
    """Compile with Vela, and run its file and `model` on `inputs`, or on `samples` seeded ones.

    `tolerance` is the error of an output that passes, in LSB. Raises DoesNotFitError if the program needs
    more memory than the target has, and UnsupportedError if Vela gives no single file that uses the NPU.
    """
    model.require_shapes()
    require_runnable(model.graph)
    if toolchain.is_compiled(model):
        raise InputError(f"{model.name} is already compiled; give the model that it was made from")
    target = target if isinstance(target, Target) else load_target(target)
    dataset = dataset_for(model.graph, inputs, samples, seed)
    core, ends = (model.graph, {}) if is_given_whole(model) else _without_float_ends(model.graph)
    with using_vela(vela):
        build = toolchain.build(dataclasses.replace(model, graph=core), target, "vela")
    output, estimate = build.vela_output, build.estimate()
    if not (output and segments_of(build.graph)) or (core.states and not is_given_whole(model)):
        raise _no_file(model, build, estimate)
    content, notes = output.content, list(build.notes)
    if not is_given_whole(model):
        content = flashing.with_scales(content, _scales(_loaded(content).graph, core))
    if ends:
        notes.append("The file takes and gives integers: the firmware must quantise and dequantise them.")
    compiled = _loaded(content)
    graph = with_interface(compiled.graph, core)
    differences, departures = _compare(Emulator(Model(graph), target), core, model.graph, ends, dataset)
    return Deployment(
        model,
        content,
        output.settings,
        estimate,
        compiled.inputs,
        compiled.outputs,
        len(dataset),
        tolerance,
        differences,
        departures,
        tuple(notes),
    )


def _loaded(content: bytes) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        files.write_file(path := Path(folder, "model_vela.tflite"), content)
        return load(path)


def _without_float_ends(source: Graph) -> tuple[Graph, dict[str, Node]]:
    """The integer part of a Q/DQ model, and by name the node that was cut from each float input or output."""
    graph = copy_graph(source)
    readers, writers, ends = graph.consumers(), graph.producers(), dict[str, Node]()

    def moved(tensor: Tensor, nodes: list[Node], kind: type) -> Tensor:
        if len(nodes) != 1 or not isinstance(nodes[0].operator, kind):
            return tensor
        codes = nodes[0].output if kind is ops.Quantize else nodes[0].inputs[0]
        if codes.is_constant or codes in (*graph.inputs, *graph.outputs):
            return tensor
        ends[tensor.name], codes.name = nodes[0], tensor.name
        return codes

    for position, tensor in enumerate(graph.inputs):
        if tensor not in graph.outputs:
            graph.inputs[position] = moved(tensor, readers[tensor], ops.Quantize)
    for position, tensor in enumerate(graph.outputs):
        if tensor in writers and not readers[tensor]:
            graph.outputs[position] = moved(tensor, [writers[tensor]], ops.Dequantize)
    graph.nodes = [node for node in graph.nodes if node not in ends.values()]
    return graph, ends


def _scales(compiled: Graph, source: Graph) -> dict[int, Quantization]:
    """The source's quantisation of each input and output, by the tensor's number in the compiled file."""
    ours = paired(compiled.inputs, source.inputs, "input") + paired(
        compiled.outputs, source.outputs, "output"
    )
    scales = {}
    for tensor, original in zip(ours, source.inputs + source.outputs, strict=True):
        # An unsigned tensor that Vela's file calls signed has no zero point in that type.
        if original.quantization and tensor.dtype is original.dtype and tensor.origin:
            assert tensor.origin.index is not None
            scales[tensor.origin.index] = original.quantization
    return scales


def _compare(
    emulator: Emulator, core: Graph, source: Graph, ends: Mapping[str, Node], dataset: Dataset
) -> tuple[dict[str, Difference], list[Departure]]:
    locator, state = Locator(emulator.model.graph, core), dict[str, np.ndarray]()
    differences = {tensor.name: Difference() for tensor in core.outputs}
    for sample in dataset:
        values = bind_inputs(source, sample)
        for position, tensor in enumerate(core.inputs):
            if end := ends.get(tensor.name):
                (values[position],) = end.operator.execute(Context(), [values[position]], [tensor.type])
        expected = run_graph(core, values, Context(), state)
        findings = locator.step(values)
        try:
            found = emulator.machine.run(values, Context(emulator.target.datapath))
        except UnpredictableError:
            # A miscompiled layer can break a rule that the source keeps. The trace still has the outputs.
            if not any(each.is_miscompiled for each in findings.departures.values()):
                raise
            found = findings.outputs
        for tensor, ours, theirs in zip(core.outputs, found, expected, strict=True):
            differences[tensor.name].add(ours, theirs)
    return differences, list(locator.departures.values())


def _no_file(model: Model, build: toolchain.ProgramBuild, estimate: Estimate) -> UnsupportedError:
    lines = [f"{row.layer}: {row.reason}" for row in estimate.layers if row.runs_on != "npu"]
    if len(lines) > _LAYERS_NAMED:
        lines[_LAYERS_NAMED:] = [f"and {len(lines) - _LAYERS_NAMED} more"]
    if not segments_of(build.graph):
        is_float = any(tensor.dtype.is_float for tensor in model.graph.tensors())
        why = "Vela puts none of its layers on the NPU" + ". Run npu-sim quantize first" * is_float
    elif model.graph.states and not lines:
        why = "only a TFLite model keeps its state in Vela's file"
    else:
        why = "Vela takes it only in parts, since it has no CPU fallback for TOSA"
    return UnsupportedError(
        "\n  ".join([f"{model.name} gives no file to flash: {why}.", *build.notes, *lines])
    )
