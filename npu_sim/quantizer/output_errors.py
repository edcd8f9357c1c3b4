"""The error of a quantised graph at its outputs alone, which is cheaper than the report of every layer."""

from collections.abc import Iterable

import numpy as np

from npu_sim.fixedpoint.difference import Difference
from npu_sim.formats.datasets import Sample
from npu_sim.formats.values import quantize_values
from npu_sim.ir import Graph
from npu_sim.quantizer.evaluation import Evaluator


def encoded(graph: Graph, integers: Graph, sample: Sample) -> Sample:
    """A sample of the float graph as the quantised graph takes it, rounded as `--quantize-input` does."""
    reals = {tensor.name for tensor in graph.inputs if tensor.dtype.is_float}
    return sample | {
        tensor.name: quantize_values(sample[tensor.name], tensor, f"input '{tensor.name}'")
        for tensor in integers.inputs
        if tensor.name in reals
    }


def output_errors(graph: Graph, integers: Graph, samples: Iterable[Sample]) -> list[Difference]:
    """One difference for each output, in real units, over the elements that are finite in float."""
    floats, quantized = Evaluator(graph), Evaluator(integers)
    differences = [Difference() for _ in graph.outputs]
    for sample in samples:
        results = floats.run(sample), quantized.run(encoded(graph, integers, sample))
        for difference, lowered, wanted, found in zip(differences, integers.outputs, *results, strict=True):
            if wanted.dtype.kind == "f" and (known := lowered.quantization):
                found = (found.astype(np.float64) - known.zero_point) * known.scale
            usable = np.isfinite(wanted)
            difference.add(found[usable], wanted[usable])
    return differences
