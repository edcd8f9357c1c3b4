"""The quantisation error of each layer against the float model: SQNR, largest error and clipping."""

import dataclasses
import itertools
from dataclasses import dataclass, field

import numpy as np

from npu_sim.errors import InputError
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.datasets import Progress
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import Graph, Layer, Tensor
from npu_sim.model import Model
from npu_sim.quantizer.calibration import trace
from npu_sim.quantizer.chains import Chain, find_steps, is_rounding
from npu_sim.quantizer.emitter import quantize_values
from npu_sim.quantizer.planning import DefUse
from npu_sim.quantizer.preparation import prepare
from npu_sim.quantizer.quantize import Samples, as_dataset
from npu_sim.serialization import Serializable

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorError:
    """The error of a tensor, including the error accumulated in earlier layers."""

    name: str
    dtype: str | None
    """None for a tensor that exists only inside a table."""
    scale: float | None
    zero_point: int | None
    sqnr_db: float
    max_error: float
    clipped: float
    """The share of the float model's values that are clipped, unless the plan clips them on purpose."""


@dataclass(frozen=True)
class LayerError(TensorError):
    index: int
    kind: str
    codes: int | None
    """For a layer that rounds, how many different results the float model gave."""
    codes_changed: float | None
    """For a layer that rounds, the share of its results that differ from the float model's."""


@dataclass(frozen=True)
class QuantizationReport(Serializable):
    samples: int
    inputs: list[TensorError]
    layers: list[LayerError]
    outputs: list[TensorError]
    version: int = FORMAT_VERSION


def quantization_report(
    model: Model, quantized: Model, samples: Samples, *, progress: Progress = lambda done: None
) -> QuantizationReport:
    """Runs real-valued `samples` through `model` in float32, and through what `quantize` made of it."""
    graph = prepare(model.graph)
    dataset, meter = as_dataset(graph, samples), _ErrorMeter(graph, quantized.graph)
    reals, to_encode = itertools.tee(dataset)
    for wanted, integers in zip(
        trace(graph, reals), trace(quantized.graph, map(meter.quantized_inputs, to_encode)), strict=True
    ):
        meter.add(wanted, integers)
        progress(1)
    return meter.report(len(dataset))


@dataclass
class _Tally:
    difference: Difference = field(default_factory=Difference)
    clipped: int = 0
    changed: int = 0
    levels: set[float] = field(default_factory=set)


class _ErrorMeter:
    def __init__(self, graph: Graph, integers: Graph) -> None:
        self._graph = graph
        steps = find_steps(graph)
        self._def_use = DefUse(graph, steps)
        self._chains = [step for step in steps if isinstance(step, Chain)]
        named = {tensor.name: tensor for tensor in integers.tensors()}
        self._lowered = {
            tensor: lowered
            for tensor in graph.tensors()
            if not tensor.is_constant and (lowered := named.get(tensor.name))
            if lowered.shape == tensor.shape and (lowered.quantization or not tensor.dtype.is_float)
        }
        for tensor in graph.inputs + graph.outputs:
            if tensor not in self._lowered and not tensor.is_constant:
                raise InputError(f"the second model is not the first one quantised: {tensor!r} is missing")
        self._rounded = {node.layer: node.output for node in graph.nodes if is_rounding(node)}
        self._tallies: dict[Tensor, _Tally] = {}

    def quantized_inputs(self, sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        reals = (tensor for tensor in self._graph.inputs if tensor.dtype.is_float)
        return sample | {t.name: quantize_values(sample[t.name], self._params(t)) for t in reals}

    def add(self, wanted: dict[Tensor, np.ndarray], integers: dict[Tensor, np.ndarray]) -> None:
        found = {t: self._dequantized(t, integers[lowered]) for t, lowered in self._lowered.items()}
        # Tensors inside a table are not in the integer graph: evaluate them from the dequantised input.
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
            [self._error(t) for t in side if t in self._lowered]
            for side in (self._graph.inputs, self._graph.outputs)
        )
        return QuantizationReport(samples, inputs, layers, outputs)

    def _params(self, tensor: Tensor) -> QuantizedType:
        return QuantizedType(self._lowered[tensor].dtype, self._lowered[tensor].quantization)

    def _dequantized(self, tensor: Tensor, values: np.ndarray) -> np.ndarray:
        params, wide = self._params(tensor), values.astype(np.float64)
        return (wide - params.zero_point) * params.scale if tensor.dtype.is_float else wide

    def _count(self, tensor: Tensor, wanted: np.ndarray, found: np.ndarray) -> None:
        tally, usable = self._tallies.setdefault(tensor, _Tally()), np.isfinite(wanted) & np.isfinite(found)
        wanted, found = wanted[usable], found[usable]
        if tensor in self._lowered and tensor.dtype.is_float:
            params = self._params(tensor)
            within = np.clip(wanted, *self._dequantized(tensor, np.array(params.dtype.range)))
            if self._def_use.may_saturate(tensor):
                wanted = within
            tally.clipped += int(np.count_nonzero(np.abs(wanted - within) > params.scale))
        tally.difference.add(found, wanted)
        if tensor in self._rounded.values():
            tally.changed += Difference.between(found, wanted, allowed=0.5).differing
            tally.levels.update(np.unique(wanted).tolist())

    def _error(self, tensor: Tensor) -> TensorError:
        tally, lowered = self._tallies[tensor], self._lowered.get(tensor)
        difference, largest = tally.difference, float(tally.difference.largest_error)
        known = lowered.quantization if lowered else None
        scale, zero_point = (known.scale, known.zero_point) if known else (None, None)
        dtype, clipped = str(lowered.dtype) if lowered else None, tally.clipped / max(difference.elements, 1)
        return TensorError(tensor.name, dtype, scale, zero_point, difference.sqnr_db, largest, clipped)

    def _layer_error(self, layer: Layer, tensor: Tensor) -> LayerError:
        rounding = self._tallies.get(self._rounded[layer]) if layer in self._rounded else None
        return LayerError(
            **vars(dataclasses.replace(self._error(tensor), name=layer.name)),
            index=layer.index,
            kind=layer.kind,
            codes=len(rounding.levels) if rounding else None,
            codes_changed=rounding.changed / max(rounding.difference.elements, 1) if rounding else None,
        )
