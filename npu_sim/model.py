"""Loads a model, and evaluates it with the reference interpreter, without a target."""

import importlib
import os
import warnings
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files, limits
from npu_sim.errors import HazardWarning, InputError, ModelError
from npu_sim.fixedpoint.arithmetic import ARITHMETICS, arithmetic_named
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.detect import default_arithmetic, format_of, read_graph
from npu_sim.formats.fixed_inputs import as_arrays, with_fixed_inputs
from npu_sim.formats.open_shapes import OpenShapeError, shapes_in_files
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Hazard, Node, Shape, Tensor
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.ir.ops.verifier import verify
from npu_sim.ir.passes.mapping.mapper import map_to_stages
from npu_sim.ir.printer import format_graph

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. real = scale * (value - zero_point); both are None where the file gives none."""

    name: str
    shape: Shape
    dtype: np.dtype
    scale: float | None
    zero_point: int | None
    dim_order: tuple[int, ...] | None = None
    """How a board holds the axes, the outermost first, if not row-major. Arrays here always have `shape`."""

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorInfo":
        known = tensor.quantization
        scale, zero_point = (known.scale, known.zero_point) if known else (None, None)
        return cls(tensor.name, tensor.shape, tensor.dtype.numpy, scale, zero_point, tensor.dim_order)

    def to_dict(self) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name != "dim_order"}
        order = {"dim_order": list(self.dim_order)} if self.dim_order else {}
        return fields | {"shape": list(self.shape), "dtype": self.dtype.name} | order


@dataclass(frozen=True, eq=False)
class Model:
    """A verified graph with one fixed shape. `path` is None for a model that was made in memory."""

    graph: Graph = field(repr=False)
    path: Path | None = None
    format: str = "tosa"
    options: LoadOptions = field(default_factory=LoadOptions)
    sources: tuple[Path, ...] = field(default=(), repr=False)
    """Every file that the model was read from, with its weights and side file."""

    def __post_init__(self) -> None:
        verify(self.graph)

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.graph.name

    @property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo.of(tensor) for tensor in self.graph.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return [TensorInfo.of(tensor) for tensor in self.graph.outputs]

    def require_shapes(self) -> None:
        """Raise OpenShapeError if an input has a placeholder for an extent that the user must choose."""
        if self.graph.signatures:
            raise OpenShapeError.of(self.graph.signatures)

    def save(self, path: PathLike) -> None:
        """Write TOSA 1.0 (`.tosa`, or `.json`) or ONNX (`.onnx`). Refuses what it cannot express."""
        self.require_shapes()
        destination = Path(path)
        writer = {".tosa": "tosa", ".json": "tosa", ".onnx": "onnx"}.get(destination.suffix.lower())
        if writer is None:
            raise InputError(f"cannot save to {destination}: its name must end in .tosa, .json or .onnx")
        from npu_sim.formats.tosa import side_file

        beside = side_file.path_for(destination) if writer == "tosa" else None
        files.reserve_outputs([destination, beside], self.sources)
        importlib.import_module(f"npu_sim.formats.{writer}.writer").write(self.graph, destination)

    def with_arithmetic(self, arithmetic: str) -> "Model":
        """The same file, read again with another runtime's rounding."""
        if self.path is None:
            raise InputError(f"{self.name} was not read from a file, so its arithmetic is fixed")
        options = self.options
        return load(self.path, options.shapes, arithmetic, function=options.function, fixed=options.fixed)

    @property
    def arithmetic(self) -> str | None:
        """The name of the rounding rules in use; None where the file states its own, as TOSA does."""
        default = default_arithmetic(self.format) if self.path else None
        return default and (self.options.arithmetic or default)

    @property
    def arithmetics(self) -> list[str]:
        """The names that `with_arithmetic` takes."""
        return list(ARITHMETICS) if self.arithmetic else []

    def named_outputs(self, values: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        return {tensor.name: value for tensor, value in zip(self.graph.outputs, values, strict=True)}

    def __str__(self) -> str:
        return format_graph(self.graph)


@limits.within_memory("load the model")
def load(
    path: PathLike,
    shapes: Mapping[str, Sequence[int]] | None = None,
    arithmetic: str | None = None,
    *,
    tosa_version: str | None = None,
    function: str | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
) -> Model:
    """Read a TOSA, TFLite, ONNX or Core ML model. See `LoadOptions` for the arguments."""
    source = Path(path)
    wanted = {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
    if arithmetic is not None:
        arithmetic_named(arithmetic)
    options = LoadOptions(wanted, arithmetic, tosa_version, function, as_arrays(fixed or {}))
    with files.job() as job:
        files.note_source(source)
        graph = read_graph(source, options)
    found = {tensor.name: tensor.shape for tensor in graph.inputs}
    for name, shape in wanted.items():
        if name not in found:
            raise InputError(f"{source.name} has no input '{name}'; its inputs are {list(found)}")
        if found[name] != shape:
            raise ModelError(f"input '{name}' has the fixed shape {list(found[name])}, not {list(shape)}")
    if options.fixed and format_of(source) != "onnx":
        # The model is no longer its file, which Vela and the oracles would otherwise be given.
        graph = with_fixed_inputs(graph, options.fixed)
        graph.name = source.name
        return Model(graph, sources=tuple(job.sources))
    return Model(graph, source, format_of(source), options, tuple(job.sources))


def load_for_inputs(
    path: PathLike,
    sources: Sequence[PathLike],
    shapes: Mapping[str, Sequence[int]] | None = None,
    arithmetic: str | None = None,
    **options: Any,
) -> Model:
    """As `load`, but an extent that is still open is taken from the input files in `sources`, or refused."""
    try:
        model = load(path, shapes, arithmetic, **options)
        model.require_shapes()
    except OpenShapeError as cause:
        if not (found := shapes_in_files(cause.signatures, sources)):
            raise
        model = load(path, {**found, **(shapes or {})}, arithmetic, **options)
        model.require_shapes()
    return model


@limits.within_memory("evaluate the model")
def evaluate(
    model: Model,
    inputs: Mapping[str, ArrayLike],
    datapath: Datapath | None = None,
    *,
    state: MutableMapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """The outputs by name. An overflow gives a `HazardWarning` that names its layer.

    A datapath with stages gives the bits of the model as it is mapped onto them.
    A stateful model starts afresh, unless each step is given the same dictionary as `state`.
    """
    context = Context(datapath)
    outputs = run_graph(map_to_stages(model.graph, datapath).graph, _bound(model, inputs), context, state)
    warn_of(context.hazards)
    return model.named_outputs(np.array(value, order="C") for value in outputs)


@limits.within_memory("evaluate the model")
def evaluate_layers(
    model: Model,
    inputs: Mapping[str, ArrayLike],
    datapath: Datapath | None = None,
    *,
    state: MutableMapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """As `evaluate`, but with the file's inner tensors too, in the file's names, layouts and types."""
    inner: dict[str, np.ndarray] = {}

    def keep(node: Node, tensor: Tensor, value: np.ndarray) -> np.ndarray:
        if tensor.origin:
            inner[tensor.origin.name] = tensor.origin.to_file(value)
        return value

    context = Context(datapath)
    graph = map_to_stages(model.graph, datapath).graph
    outputs = run_graph(graph, _bound(model, inputs), context, state, keep)
    warn_of(context.hazards)
    return inner | model.named_outputs(np.array(value, order="C") for value in outputs)


def _bound(model: Model, inputs: Mapping[str, ArrayLike]) -> list[np.ndarray]:
    try:
        return bind_inputs(model.graph, inputs)
    except InputError as cause:
        if not model.graph.signatures:
            raise
        raise OpenShapeError(f"{cause}: {OpenShapeError.of(model.graph.signatures)}") from None


def warn_of(hazards: Iterable[Hazard]) -> None:
    for hazard in hazards:
        warnings.warn(str(hazard), HazardWarning, stacklevel=3)
