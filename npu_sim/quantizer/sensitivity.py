"""Predicts how much noise each int8 tensor adds at a model's outputs, relative to their signal."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from npu_sim.formats.datasets import Sample
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Graph, Node, Tensor, ops
from npu_sim.quantizer.equalization import Sensitivity
from npu_sim.quantizer.evaluation import Evaluator, blocks
from npu_sim.quantizer.gradients import Backward, backward, random_signs
from npu_sim.quantizer.planning import QuantizationPlan


def is_product(node: object) -> bool:
    """Whether it is a convolution or a matrix product of real values."""
    return (
        isinstance(node, Node)
        and isinstance(node.operator, ops.Weighted | ops.MatMul)
        and node.output.dtype.is_float
    )


def operands(product: Node) -> tuple[Tensor, ...]:
    """The inputs that are int8 or int16 according to the product's own precision."""
    return product.inputs[: 2 if isinstance(product.operator, ops.MatMul) else 1]


class NoiseModel:
    """`rounded` has the tensors to price. `signals` is the energy of each output over all the samples."""

    def __init__(
        self,
        graph: Graph,
        plan: QuantizationPlan,
        rounded: Mapping[Tensor, QuantizedType],
        samples: Iterable[Sample],
        signals: Mapping[Tensor, float],
    ) -> None:
        self._plan, self._rounded = plan, rounded
        self.stored: dict[Tensor, float] = defaultdict(float)
        """The noise of holding a tensor in int8."""
        self.read: dict[tuple[Node, Tensor], float] = defaultdict(float)
        """The noise of rounding an operand to int8 for one product alone."""
        self.channels: dict[Node, Sensitivity] = {}
        rng, evaluator = np.random.default_rng(0), Evaluator(graph)
        start = {state.tensor: state.initial for state in graph.states}
        updates = {state.update: state.tensor for state in graph.states}
        gradients: dict[Tensor, np.ndarray] = {}
        for sample in samples:
            start |= {tensor: np.asarray(sample[tensor.name], tensor.dtype.numpy) for tensor in graph.inputs}
            # What reaches a state in one run stands in for what the next run would send back to its update.
            gradients = {update: gradients[state] for update, state in updates.items() if state in gradients}
            for tensor, signal in signals.items():
                gradients[tensor] = gradients.get(tensor, 0) + random_signs(tensor.shape, signal**-0.5, rng)
            for step in backward(graph, start, gradients, rng):
                self._add(step)
            for tensor in rounded.keys() & start.keys() & gradients.keys():
                self.stored[tensor] += _noise(start[tensor], gradients[tensor], rounded[tensor])
            if updates:
                start |= {updates[t]: values for t, values in evaluator.stream(sample) if t in updates}

    def _add(self, step: Backward) -> None:
        node = step.node
        if node.output in self._rounded:
            self.stored[node.output] += _noise(step.result, step.gradient, self._rounded[node.output])
        if not is_product(node):
            return
        for tensor, values, gradient in zip(operands(node), step.inputs, step.input_gradients, strict=False):
            if gradient is not None:
                self.read[node, tensor] += _noise(values, gradient, self._plan.params(tensor, DType.INT8))
        if isinstance(node.operator, ops.Weighted) and (gradient := step.input_gradients[0]) is not None:
            operand, result = self.channels.get(node, (0.0, 0.0))
            self.channels[node] = Sensitivity(
                operand + _energies(gradient), result + _energies(step.gradient)
            )


def _energies(gradient: np.ndarray) -> np.ndarray:
    rows = gradient.reshape(-1, gradient.shape[-1])
    return np.einsum("ij,ij->j", rows, rows, dtype=np.float64)


def _noise(values: np.ndarray, gradient: np.ndarray, params: QuantizedType) -> float:
    """Errors are taken as independent, unless they add up to more along the rows or the columns.

    They do where many small values round the same way, as attention weights do to 0, and where rows repeat,
    as in silence.
    """
    low, high = (np.float32((edge - params.zero_point) * params.scale) for edge in params.dtype.range)
    values, gradient = np.atleast_1d(values, gradient)
    independent, by_row, columns = 0.0, 0.0, np.zeros(values.shape[-1])
    for block in blocks(values.shape):
        steps = np.clip(values[block], low, high) / np.float32(params.scale)
        effects = np.nan_to_num((np.rint(steps) - steps) * gradient[block] * np.float32(params.scale))
        independent += float(np.vdot(effects, effects))
        by_row += float(np.square(effects.sum(axis=-1)).sum())
        columns += effects.reshape(-1, len(columns)).sum(axis=0)
    noise = max(independent, by_row, float(columns @ columns))
    return noise if math.isfinite(noise) else 0.0
