"""The quantisation error of each layer against the float model: SQNR, largest error and clipping."""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from npu_sim.errors import InputError
from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.datasets import Progress, Sample
from npu_sim.formats.input_roles import BLOCKING
from npu_sim.ir import Graph, Layer, Node, Quantization, Tensor, ops
from npu_sim.ir.passes.collapse import Collapse, find_collapses
from npu_sim.model import Model
from npu_sim.quantizer.chains import Chain, find_steps, is_rounding
from npu_sim.quantizer.def_use import DefUse
from npu_sim.quantizer.evaluation import Evaluator, blocks, compute
from npu_sim.quantizer.output_errors import encoded
from npu_sim.quantizer.preparation import prepare
from npu_sim.quantizer.quantize import Samples, as_dataset
from npu_sim.serialization import Serializable

FORMAT_VERSION = 1
_VIEWS = (ops.Reshape, ops.Identity)
_PROBED, _MANY_VALUES = 4096, 16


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
    collapses: list[Collapse] = field(default_factory=list)
    """The tensors that keep only a few codes, under a scale that they share with a wider one."""


def quantization_report(
    model: Model, quantized: Model, samples: Samples, *, progress: Progress = lambda done: None
) -> QuantizationReport:
    """Runs real-valued `samples` through `model` in float32, and through what `quantize` made of it."""
    graph = prepare(model.graph)
    dataset, meter = as_dataset(graph, samples), _ErrorMeter(graph, quantized.graph)
    for sample in dataset:
        meter.add(sample)
        progress(1)
    return meter.report(len(dataset))


@dataclass
class _Tally:
    difference: Difference = field(default_factory=Difference)
    clipped: int = 0
    changed: int = 0
    levels: set[float] = field(default_factory=set)


class _OnDemand:
    """Advances a stream of results only as far as it is asked, and holds those that will be asked for."""

    def __init__(self, stream: Iterator[tuple[Tensor, np.ndarray]], wanted: Container[Tensor]) -> None:
        self._stream, self._wanted = stream, wanted
        self._held: dict[Tensor, np.ndarray] = {}

    def take(self, tensor: Tensor) -> np.ndarray:
        while tensor.data is None and tensor not in self._held:
            made, values = next(self._stream)
            if made in self._wanted:
                self._held[made] = values
        return self._held.pop(tensor) if tensor.data is None else tensor.data

    def finish(self) -> None:
        """Run to the end, which updates the state."""
        deque(self._stream, maxlen=0)


class _ErrorMeter:
    """Runs the float graph and the integer graph side by side, and compares each tensor as it is made."""

    def __init__(self, graph: Graph, integers: Graph) -> None:
        self._graph = graph
        self._evaluators = Evaluator(graph), Evaluator(integers)
        steps = find_steps(graph)
        self._def_use = DefUse(graph, steps)
        named = {tensor.name: tensor for tensor in integers.tensors()}
        self._lowered = {
            tensor: lowered
            for tensor in graph.tensors()
            if not tensor.is_constant and (lowered := named.get(tensor.name))
            if lowered.shape == tensor.shape and (lowered.quantization or not tensor.dtype.is_float)
        }
        ends = [tensor for tensor in graph.inputs + graph.outputs if not tensor.is_constant]
        for tensor in ends:
            if tensor not in self._lowered:
                raise InputError(f"the second model is not the first one quantised: {tensor!r} is missing")
        chains = [step for step in steps if isinstance(step, Chain)]
        self._fused = self._fused_nodes(chains)
        self._shown = self._shown_tensors(chains)
        known = self._lowered.keys() | self._fused.keys()
        self._rounded = {n.layer: n.output for n in graph.nodes if is_rounding(n) and n.output in known}
        self._tallies = {t: _Tally() for t in (*ends, *self._shown.values(), *self._rounded.values())}
        concatenated = (t for n in graph.nodes if isinstance(n.operator, ops.Concat) for t in n.inputs)
        self._joined = {tensor for tensor in concatenated if self._quantization(tensor)}
        self._codes_seen: dict[Tensor, tuple[int, int]] = {}
        needed = self._joined | set(self._tallies)
        self._readers: Counter[Tensor] = Counter()
        for tensor, node in reversed(self._fused.items()):
            if tensor in needed:
                self._readers.update(each for each in node.inputs if not each.is_constant)
                needed.update(node.inputs)
        self._needed = needed

    def _shown_tensors(self, chains: Sequence[Chain]) -> dict[Layer, Tensor]:
        """Each layer's last result, with a preference for one that the user's file names."""
        shown: dict[Layer, Tensor] = {}
        for node in self._graph.nodes:
            for tensor in node.outputs:
                earlier = shown.get(node.layer)
                is_known = tensor in self._lowered or tensor in self._fused
                if is_known and (tensor.origin or not (earlier and earlier.origin)):
                    shown[node.layer] = tensor
        # A result may have an integer form only before its last reshape, or after the next layer's first.
        for layer, tensor in shown.items():
            while (maker := self._fused.get(tensor)) and isinstance(maker.operator, _VIEWS):
                tensor = maker.inputs[0]
            shown[layer] = tensor if tensor in self._lowered else shown[layer]
        for chain in chains:
            layers = [node.layer for node in chain.nodes if not isinstance(node.operator, _VIEWS)]
            if layers and chain.output in self._lowered and shown.get(layers[-1]) in self._fused:
                shown[layers[-1]] = chain.output
        return shown

    def _fused_nodes(self, chains: Sequence[Chain]) -> dict[Tensor, Node]:
        """The nodes inside a table or a clamp, whose results the integer graph does not have."""
        inside = {node for chain in chains for node in chain.nodes}
        fused: dict[Tensor, Node] = {}
        for node in filter(inside.__contains__, self._graph.nodes):
            is_computable = all(t.is_constant or t in self._lowered or t in fused for t in node.inputs)
            if is_computable and node.output not in self._lowered:
                fused[node.output] = node
        return fused

    def add(self, sample: Sample) -> None:
        floats, integers = self._evaluators
        wanted_codes = {lowered for tensor, lowered in self._lowered.items() if tensor in self._needed}
        codes = _OnDemand(integers.stream(encoded(self._graph, integers.graph, sample)), wanted_codes)
        held: dict[Tensor, np.ndarray] = {}
        readers = self._readers.copy()
        for tensor, wanted in floats.stream(sample):
            if tensor not in self._needed:
                continue
            if node := self._fused.get(tensor):
                # It is the float step on the dequantised values that the table reads.
                (found,) = compute(node, [held[t] if t.data is None else t.data for t in node.inputs])
                readers.subtract(node.inputs)
                held = {kept: values for kept, values in held.items() if readers[kept] > 0}
            else:
                found = codes.take(self._lowered[tensor])
            if readers[tensor] > 0:
                held[tensor] = self._real(tensor, found, tensor.dtype.numpy)
            if tensor in self._tallies:
                self._count(tensor, wanted, found)
            if tensor in self._joined:
                self._note_codes(self._lowered[tensor], wanted, found)
        codes.finish()

    def _note_codes(self, lowered: Tensor, wanted: np.ndarray, found: np.ndarray) -> None:
        """A tensor that has few values in float too, such as a row of zeros, has lost nothing."""
        if lowered in self._codes_seen or np.unique(wanted.flat[:_PROBED]).size >= _MANY_VALUES:
            low, high = self._codes_seen.get(lowered, (found.min(), found.max()))
            self._codes_seen[lowered] = int(min(low, found.min())), int(max(high, found.max()))

    def report(self, samples: int) -> QuantizationReport:
        in_order = sorted(self._shown, key=lambda layer: layer.index)
        layers = [self._layer_error(layer, self._shown[layer]) for layer in in_order]
        inputs, outputs = (
            [self._error(t) for t in side if t in self._lowered]
            for side in (self._graph.inputs, self._graph.outputs)
        )
        collapses = find_collapses(self._evaluators[1].graph, self._codes_seen)
        return QuantizationReport(samples, inputs, layers, outputs, collapses=collapses)

    def _quantization(self, tensor: Tensor) -> Quantization | None:
        lowered = self._lowered.get(tensor)
        return lowered.quantization if lowered and tensor.dtype.is_float else None

    def _real(self, tensor: Tensor, values: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        real = np.asarray(values, dtype)
        known = self._quantization(tensor)
        return np.asarray((real - known.zero_point) * known.scale) if known else real

    def _count(self, tensor: Tensor, all_wanted: np.ndarray, all_found: np.ndarray) -> None:
        tally, known = self._tallies[tensor], self._quantization(tensor)
        difference, is_rounded = tally.difference, tensor in self._rounded.values()
        if known:
            low, high = self._real(tensor, np.array(self._lowered[tensor].dtype.range))
            may_saturate = self._def_use.may_saturate(tensor)
        for block in blocks(tensor.shape, whole=0) if tensor.type.size else ():
            wanted = np.asarray(all_wanted[block], np.float64).ravel()
            found = self._real(tensor, all_found[block]).ravel()
            if not math.isfinite(wanted @ wanted) or not (known or np.isfinite(found).all()):
                usable = np.isfinite(wanted) & np.isfinite(found)
                wanted, found = wanted[usable], found[usable]
            if known and may_saturate:
                # A masked score lies far below the range, and any value that is low enough stands for it.
                if wanted.min(initial=low) < (masked := min(low - (high - low), BLOCKING / 2)):
                    wanted, found = wanted[wanted >= masked], found[wanted >= masked]
                wanted = np.clip(wanted, low, high)
            elif known and not low <= wanted.min(initial=low) <= wanted.max(initial=high) <= high:
                tally.clipped += int(
                    np.count_nonzero((wanted < low - known.scale) | (wanted > high + known.scale))
                )
            errors = np.abs(found - wanted)
            difference.elements += wanted.size
            difference.signal += float(wanted @ wanted)
            difference.noise += float(errors @ errors)
            difference.largest_error = max(difference.largest_error, float(errors.max(initial=0)))
            if is_rounded:
                tally.changed += int(np.count_nonzero(errors > 0.5))
                tally.levels.update(np.unique(wanted).tolist())

    def _error(self, tensor: Tensor) -> TensorError:
        tally, lowered = self._tallies[tensor], self._lowered.get(tensor)
        difference, largest = tally.difference, float(tally.difference.largest_error)
        known = lowered.quantization if lowered else None
        scale, zero_point = (known.scale, known.zero_point) if known else (None, None)
        dtype, clipped = str(lowered.dtype) if lowered else None, tally.clipped / max(difference.elements, 1)
        return TensorError(tensor.name, dtype, scale, zero_point, difference.sqnr_db, largest, clipped)

    def _layer_error(self, layer: Layer, tensor: Tensor) -> LayerError:
        rounding = self._tallies[self._rounded[layer]] if layer in self._rounded else None
        return LayerError(
            **vars(dataclasses.replace(self._error(tensor), name=layer.name)),
            index=layer.index,
            kind=layer.kind,
            codes=len(rounding.levels) if rounding else None,
            codes_changed=rounding.changed / max(rounding.difference.elements, 1) if rounding else None,
        )
