"""How far a quantised model is from the float model that it came from, layer by layer."""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npu_sim.errors import InputError
from npu_sim.formats.datasets import Progress
from npu_sim.formats.kit.rescaling import Codes
from npu_sim.ir import Graph, Layer, Tensor
from npu_sim.model import Model
from npu_sim.quantizer.calibration import trace
from npu_sim.quantizer.chains import Chain, find_steps, is_rounding
from npu_sim.quantizer.emitter import to_codes
from npu_sim.quantizer.planning import Wiring
from npu_sim.quantizer.preparation import prepare
from npu_sim.quantizer.quantize import Samples, as_dataset

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorError:
    """The error of a tensor, with all that the layers before it added."""

    name: str
    dtype: str | None
    """None for a tensor that exists only inside a table."""
    scale: float | None
    zero_point: int | None
    sqnr_db: float
    max_error: float
    clipped: float
    """The share of the float model's values that lie beyond the codes' range and matter."""


@dataclass(frozen=True)
class LayerError(TensorError):
    index: int
    kind: str
    codes: int | None
    """For a layer that rounds, how many different results the float model gave."""
    codes_changed: float | None
    """For a layer that rounds, the share of its results that differ from the float model's."""


@dataclass(frozen=True)
class QuantizationReport:
    samples: int
    inputs: list[TensorError]
    layers: list[LayerError]
    outputs: list[TensorError]

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self)}


def quantization_report(
    model: Model, quantized: Model, samples: Samples, *, progress: Progress = lambda done: None
) -> QuantizationReport:
    """Runs real-valued `samples` through `model` in float32, and through what `quantize` made of it."""
    graph = prepare(model.graph)
    dataset, comparison = as_dataset(graph, samples), _Comparison(graph, quantized.graph)
    reals, to_encode = itertools.tee(dataset)
    for wanted, codes in zip(
        trace(graph, reals), trace(quantized.graph, map(comparison.encoded, to_encode)), strict=True
    ):
        comparison.add(wanted, codes)
        progress(1)
    return comparison.report(len(dataset))


@dataclass
class _Tally:
    signal: float = 0.0
    noise: float = 0.0
    worst: float = 0.0
    count: int = 0
    clipped: int = 0
    changed: int = 0
    levels: set[float] = field(default_factory=set)

    @property
    def sqnr_db(self) -> float:
        if not (self.noise and self.signal):
            return -math.inf if self.noise else math.inf
        return 10 * math.log10(self.signal / self.noise)


class _Comparison:
    def __init__(self, graph: Graph, integers: Graph) -> None:
        self._graph = graph
        steps = find_steps(graph)
        self._wiring, self._chains = Wiring(graph, steps), [step for step in steps if isinstance(step, Chain)]
        named = {tensor.name: tensor for tensor in integers.tensors()}
        self._held = {
            tensor: held
            for tensor in graph.tensors()
            if (held := named.get(tensor.name)) and held.shape == tensor.shape and not tensor.is_constant
            if bool(held.quantization) or not tensor.dtype.is_float
        }
        for tensor in graph.inputs + graph.outputs:
            if tensor not in self._held and not tensor.is_constant:
                raise InputError(
                    f"the second model is not the first one quantised: it has no codes for {tensor!r}"
                )
        self._rounded = {node.layer: node.output for node in graph.nodes if is_rounding(node)}
        self._tallies: dict[Tensor, _Tally] = {}

    def encoded(self, sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        reals = (tensor for tensor in self._graph.inputs if tensor.dtype.is_float)
        return sample | {t.name: to_codes(sample[t.name], self._codes(t)) for t in reals}

    def add(self, wanted: dict[Tensor, np.ndarray], codes: dict[Tensor, np.ndarray]) -> None:
        found = {tensor: self._decoded(tensor, codes[held]) for tensor, held in self._held.items()}
        # A table gives what the float nodes would give for the value that its index stands for.
        for chain in self._chains:
            _, after_rounding = chain.split_at_rounding() or (None, None)
            for part in (after_rounding, chain):
                if part and part.root in found:
                    found = part.values(found[part.root].ravel()) | found
        for tensor, values in found.items():
            self._count(tensor, wanted[tensor].astype(np.float64).ravel(), values.ravel())

    def report(self, samples: int) -> QuantizationReport:
        shown: dict[Layer, Tensor] = {}
        for node in self._graph.nodes:
            for tensor in filter(self._tallies.__contains__, node.outputs):
                if tensor.origin or not (node.layer in shown and shown[node.layer].origin):
                    shown[node.layer] = tensor
        layers = [
            self._layer_error(layer, shown[layer]) for layer in sorted(shown, key=lambda each: each.index)
        ]
        inputs, outputs = (
            [self._error(t) for t in side if t in self._held]
            for side in (self._graph.inputs, self._graph.outputs)
        )
        return QuantizationReport(samples, inputs, layers, outputs)

    def _codes(self, tensor: Tensor) -> Codes:
        return Codes(self._held[tensor].dtype, self._held[tensor].quantization)

    def _decoded(self, tensor: Tensor, values: np.ndarray) -> np.ndarray:
        codes, wide = self._codes(tensor), values.astype(np.float64)
        return (wide - codes.zero_point) * codes.scale if tensor.dtype.is_float else wide

    def _count(self, tensor: Tensor, wanted: np.ndarray, found: np.ndarray) -> None:
        tally, usable = self._tallies.setdefault(tensor, _Tally()), np.isfinite(wanted) & np.isfinite(found)
        wanted, found = wanted[usable], found[usable]
        if tensor in self._held and tensor.dtype.is_float:
            codes = self._codes(tensor)
            within = np.clip(wanted, *self._decoded(tensor, np.array(codes.dtype.range)))
            if self._wiring.may_saturate(tensor):
                wanted = within
            tally.clipped += int(np.count_nonzero(np.abs(wanted - within) > codes.scale))
        errors = np.abs(found - wanted)
        tally.signal += float(wanted @ wanted)
        tally.noise += float(errors @ errors)
        tally.worst = max(tally.worst, float(errors.max(initial=0)))
        tally.count += errors.size
        if tensor in self._rounded.values():
            tally.changed += int(np.count_nonzero(errors > 0.5))
            tally.levels.update(np.unique(wanted).tolist())

    def _error(self, tensor: Tensor) -> TensorError:
        tally, held = self._tallies[tensor], self._held.get(tensor)
        known = held.quantization if held else None
        scale, zero_point = (known.scale, known.zero_point) if known else (None, None)
        dtype, clipped = str(held.dtype) if held else None, tally.clipped / max(tally.count, 1)
        return TensorError(tensor.name, dtype, scale, zero_point, tally.sqnr_db, tally.worst, clipped)

    def _layer_error(self, layer: Layer, tensor: Tensor) -> LayerError:
        rounding = self._tallies.get(self._rounded[layer]) if layer in self._rounded else None
        return LayerError(
            **vars(dataclasses.replace(self._error(tensor), name=layer.name)),
            index=layer.index,
            kind=layer.kind,
            codes=len(rounding.levels) if rounding else None,
            codes_changed=rounding.changed / max(rounding.count, 1) if rounding else None,
        )
