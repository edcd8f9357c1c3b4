"""LSTM and SVDF, unrolled, with tflite-micro's integer kernels. Their variable tensors become state."""

import math

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import quantized, sigmoid, weighted
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.movement import transpose_or_reshape
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.formats.kit.recurrent import check_steps
from npu_sim.formats.kit.rescaling import centred, finish_with, rescale, saturate
from npu_sim.formats.tflite.context import OperatorContext, lowers
from npu_sim.formats.tflite.operators.weighted import weights_for
from npu_sim.ir import DType, Quantization, ops, require
from npu_sim.ir.ops import rules

# The file orders the gates input, forget, cell, output. Here the three logistic ones lie side by side.
_GATES = (0, 1, 3, 2)
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19
_VARIANTS = {"peepholes": 10, "a projection": 16, "layer normalisation": 21}
_GATE_EXPONENT = -12
_GATE = QuantizedType(DType.INT16, Quantization(2.0**_GATE_EXPONENT))


class _FloatCell:
    """The arithmetic of one LSTM step."""

    def __init__(self, context: OperatorContext) -> None:
        self.context = context

    def finish(self, data: Expr, first_weights: int) -> weighted.Finish:
        return weighted.unfinished

    def add(self, left: Expr, right: Expr) -> Expr:
        return left + right

    def mul(self, left: Expr, right: Expr, like: Expr) -> Expr:
        return left * right

    def logistic(self, data: Expr) -> Expr:
        return data.map(ops.Sigmoid())

    def tanh(self, data: Expr) -> Expr:
        return data.map(ops.Tanh())

    def clip(self, cell: Expr, limit: float) -> Expr:
        return cell.clamp(-limit, limit)


class _IntegerCell(_FloatCell):
    def finish(self, data: Expr, first_weights: int) -> weighted.Finish:
        gates = [self.context.input(first_weights + gate) for gate in _GATES]
        scales = np.repeat([gate.scale for gate in gates], gates[0].shape[0])
        rule = self.context.rule(Kind.OTHER if data.dtype is DType.INT8 else Kind.CONVOLUTION)
        return finish_with(rule, data.scale, scales, _GATE)

    def add(self, left: Expr, right: Expr) -> Expr:
        total = centred(left) + centred(right)
        result = saturate(total, DType.INT16)
        return result.annotate(left.quantization)

    def mul(self, left: Expr, right: Expr, like: Expr) -> Expr:
        return quantized.mul(left, right, self.context.rule(), QuantizedType(like.dtype, like.quantization))

    def logistic(self, data: Expr) -> Expr:
        return sigmoid.logistic(data, *sigmoid.power_of_two_factors(_GATE_EXPONENT))

    def tanh(self, data: Expr) -> Expr:
        return sigmoid.tanh(data, *sigmoid.power_of_two_factors(round(math.log2(data.scale))))

    def clip(self, cell: Expr, limit: float) -> Expr:
        return super().clip(cell, int(min(limit / cell.scale, 32767)))


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(context: OperatorContext) -> Expr:
    _require_plain_lstm(context)
    data, time_major = context.input(), context.option("timeMajor")
    arithmetic = _FloatCell(context) if data.dtype.is_float else _IntegerCell(context)
    sequence = data if time_major else transpose_or_reshape(data, (1, 0, 2))
    steps, batch, _ = sequence.shape
    check_steps(steps)
    weights, recurrent = (_stacked(context, first) for first in (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS))
    bias = concatenate([context.input(_BIASES + gate) for gate in _GATES], 0)
    projected = weighted.fully_connected(sequence, weights, bias, arithmetic.finish(data, _INPUT_WEIGHTS))
    hidden, cell = (context.input(at).reshape(1, batch, 1, -1) for at in (_HIDDEN, _CELL))
    finish, units, history = arithmetic.finish(hidden, _RECURRENT_WEIGHTS), hidden.shape[-1], []
    for step in projected.split(1, [batch] * steps):
        gates = arithmetic.add(step, weighted.fully_connected(hidden, recurrent, None, finish))
        gate_sums, candidate = gates.split(-1, [3 * units, units])
        input_gate, forget_gate, output_gate = arithmetic.logistic(gate_sums).split(-1, [units] * 3)
        fresh = arithmetic.mul(input_gate, arithmetic.tanh(candidate), cell)
        cell = arithmetic.add(arithmetic.mul(forget_gate, cell, cell), fresh)
        if context.option("cellClip") > 0:
            cell = arithmetic.clip(cell, context.option("cellClip"))
        hidden = arithmetic.mul(arithmetic.tanh(cell), output_gate, hidden)
        history.append(hidden)
    context.scope.update(context.source(_HIDDEN), hidden.tensor)
    context.scope.update(context.source(_CELL), cell.tensor)
    shape = (steps, batch, units) if time_major else (batch, steps, units)
    return concatenate(history, 1 if time_major else 2).reshape(*shape)


def _require_plain_lstm(context: OperatorContext) -> None:
    rules.require_rank(context.input().type, 3)
    require(context.has(_INPUT_WEIGHTS), "coupled input and forget gates are not supported")
    for variant, position in _VARIANTS.items():
        require(not context.has(position), f"an LSTM with {variant} is not supported")
    require(not context.option("diagonalRecurrentTensors"), "diagonal recurrent weights are not supported")
    require(context.activation == "TANH", f"the cell's activation must be TANH, not {context.activation}")


def _stacked(context: OperatorContext, first: int) -> Expr:
    gates = [weights_for(context, context.input(), first + gate) for gate in _GATES]
    rules.require_rank(gates[0].type, 2, "weights")
    require(len({gate.type for gate in gates}) == 1, "the gates' weights must have one shape and type")
    return concatenate(gates, 0)


@lowers("SVDF")
def _svdf(context: OperatorContext, data: Expr) -> Expr:
    rank = context.option("rank")
    feature_weights, time_weights = (weights_for(context, data, position) for position in (1, 2))
    rules.require_rank(time_weights.type, 2, "time weights")
    filters, memory = time_weights.shape
    require(rank > 0 and filters % rank == 0, f"the rank {rank} must divide the {filters} filters")
    state = context.input(4).reshape(-1, filters, memory)
    features = _features(context, data, feature_weights, state).reshape(-1, filters, 1)
    older = [state.narrow(2, 1, memory - 1)] if memory > 1 else []
    state = concatenate([*older, features], 2)
    context.scope.update(context.source(4), state.tensor)
    history, taps = (side.reshape(-1, filters // rank, rank * memory) for side in (state, time_weights))
    history = history if not state.zero_point else centred(history)
    products = history * taps.cast(history.dtype)
    sums = products.reduce(ops.ReduceSum, [2]).reshape(-1, filters // rank)
    if context.has(3):
        sums = sums + context.input(3)
    if data.dtype.is_float:
        return context.activated(sums)
    rule, output = context.rule(), context.limited("NONE")
    real = rule.real_scale(context.input(4).scale, time_weights.scale, output.scale)
    return rescale(sums, real, rule, output)


def _features(context: OperatorContext, data: Expr, weights: Expr, state: Expr) -> Expr:
    if data.dtype.is_float:
        return weighted.fully_connected(data, weights, None)
    rule = context.rule()
    codes = QuantizedType(state.dtype, Quantization(state.scale))
    finish = finish_with(rule, data.scale, weights.scale, codes)
    features = weighted.fully_connected(data, weights, None, finish)
    if state.zero_point:  # The kernel adds it after saturating, and lets the sum wrap.
        moved = centred(features) + state.zero_point
        features = moved.cast(state.dtype)
    return features.annotate(state.quantization)
