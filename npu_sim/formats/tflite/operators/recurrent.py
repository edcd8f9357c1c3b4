"""LSTM and SVDF, unrolled, with tflite-micro's integer kernels. Their variable tensors become state."""

import math

import numpy as np

from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.formats.kit import quantized, sigmoid, weighted
from npu_sim.formats.kit.emit import cast, clamp, reduce, reshape
from npu_sim.formats.kit.movement import concat, crop_axis, split, transpose
from npu_sim.formats.kit.recurrent import check_steps
from npu_sim.formats.kit.rescaling import Codes, centred, finish_with, rescale, saturate, scale_of
from npu_sim.formats.tflite.call import Call, Lowering
from npu_sim.formats.tflite.operators.weighted import weights_for
from npu_sim.ir import DType, Quantization, Tensor, ops, require
from npu_sim.ir.ops import rules

# The file orders the gates input, forget, cell, output. Here the three logistic ones lie side by side.
_GATES = (0, 1, 3, 2)
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19
_VARIANTS = {"peepholes": 10, "a projection": 16, "layer normalisation": 21}
_GATE_EXPONENT = -12
_GATE = Codes(DType.INT16, Quantization(2.0**_GATE_EXPONENT))


class _FloatCell:
    """The arithmetic of one LSTM step."""

    def __init__(self, call: Call) -> None:
        self.call, self.builder = call, call.builder

    def finish(self, data: Tensor, first_weights: int) -> weighted.Finish:
        return weighted.unfinished

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return self.call.step(ops.Add(), left, right)

    def mul(self, left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        return self.call.step(ops.Mul(), left, right)

    def logistic(self, data: Tensor) -> Tensor:
        return self.call.step(ops.Sigmoid(), data)

    def tanh(self, data: Tensor) -> Tensor:
        return self.call.step(ops.Tanh(), data)

    def clip(self, cell: Tensor, limit: float) -> Tensor:
        return clamp(self.builder, cell, -limit, limit)


class _IntegerCell(_FloatCell):
    def finish(self, data: Tensor, first_weights: int) -> weighted.Finish:
        gates = [self.call.input(first_weights + gate) for gate in _GATES]
        scales = np.repeat([scale_of(gate) for gate in gates], gates[0].shape[0])
        rule = self.call.rule(Kind.OTHER if data.dtype is DType.INT8 else Kind.CONVOLUTION)
        return finish_with(self.builder, rule, scale_of(data), scales, _GATE)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        total = self.call.step(ops.Add(), centred(self.builder, left), centred(self.builder, right))
        result = saturate(self.builder, total, DType.INT16)
        result.quantization = left.quantization
        return result

    def mul(self, left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        return quantized.mul(
            self.builder, left, right, self.call.rule(), Codes(like.dtype, like.quantization)
        )

    def logistic(self, data: Tensor) -> Tensor:
        return sigmoid.logistic(self.builder, data, *sigmoid.power_of_two_factors(_GATE_EXPONENT))

    def tanh(self, data: Tensor) -> Tensor:
        return sigmoid.tanh(
            self.builder, data, *sigmoid.power_of_two_factors(round(math.log2(scale_of(data))))
        )

    def clip(self, cell: Tensor, limit: float) -> Tensor:
        return super().clip(cell, int(min(limit / scale_of(cell), 32767)))


def _lstm(call: Call) -> Tensor:
    _require_plain_lstm(call)
    builder, data, time_major = call.builder, call.input(), call.option("timeMajor")
    arithmetic = _FloatCell(call) if data.dtype.is_float else _IntegerCell(call)
    sequence = data if time_major else transpose(builder, data, (1, 0, 2))
    steps, batch, _ = sequence.shape
    check_steps(steps)
    weights, recurrent = (_stacked(call, first) for first in (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS))
    bias = concat(builder, [call.input(_BIASES + gate) for gate in _GATES], 0)
    driven = weighted.fully_connected(
        builder, sequence, weights, bias, arithmetic.finish(data, _INPUT_WEIGHTS)
    )
    hidden, cell = (reshape(builder, call.input(at), (1, batch, 1, -1)) for at in (_HIDDEN, _CELL))
    finish, units, history = arithmetic.finish(hidden, _RECURRENT_WEIGHTS), hidden.shape[-1], []
    for drive in split(builder, driven, 1, [batch] * steps):
        gates = arithmetic.add(drive, weighted.fully_connected(builder, hidden, recurrent, None, finish))
        switches, candidate = split(builder, gates, -1, [3 * units, units])
        admit, keep, show = split(builder, arithmetic.logistic(switches), -1, [units] * 3)
        fresh = arithmetic.mul(admit, arithmetic.tanh(candidate), cell)
        cell = arithmetic.add(arithmetic.mul(keep, cell, cell), fresh)
        if call.option("cellClip") > 0:
            cell = arithmetic.clip(cell, call.option("cellClip"))
        hidden = arithmetic.mul(arithmetic.tanh(cell), show, hidden)
        history.append(hidden)
    call.scope.update(call.source(_HIDDEN), hidden)
    call.scope.update(call.source(_CELL), cell)
    shape = (steps, batch, units) if time_major else (batch, steps, units)
    return reshape(builder, concat(builder, history, 1 if time_major else 2), shape)


def _require_plain_lstm(call: Call) -> None:
    rules.require_rank(call.input().type, 3)
    require(call.has(_INPUT_WEIGHTS), "coupled input and forget gates are not supported")
    for variant, position in _VARIANTS.items():
        require(not call.has(position), f"an LSTM with {variant} is not supported")
    require(not call.option("diagonalRecurrentTensors"), "diagonal recurrent weights are not supported")
    require(call.activation == "TANH", f"the cell's activation must be TANH, not {call.activation}")


def _stacked(call: Call, first: int) -> Tensor:
    gates = [weights_for(call, call.input(), first + gate) for gate in _GATES]
    rules.require_rank(gates[0].type, 2, "weights")
    require(len({gate.type for gate in gates}) == 1, "the gates' weights must have one shape and type")
    return concat(call.builder, gates, 0)


def _svdf(call: Call) -> Tensor:
    builder, data, rank = call.builder, call.input(), call.option("rank")
    feature_weights, time_weights = (weights_for(call, data, position) for position in (1, 2))
    rules.require_rank(time_weights.type, 2, "time weights")
    filters, memory = time_weights.shape
    require(rank > 0 and filters % rank == 0, f"the rank {rank} must divide the {filters} filters")
    state = reshape(builder, call.input(4), (-1, filters, memory))
    features = reshape(builder, _features(call, data, feature_weights, state), (-1, filters, 1))
    older = [crop_axis(builder, state, 2, 1, memory - 1)] if memory > 1 else []
    state = concat(builder, [*older, features], 2)
    call.scope.update(call.source(4), state)
    history, taps = (
        reshape(builder, side, (-1, filters // rank, rank * memory)) for side in (state, time_weights)
    )
    history = history if not weighted.zero_point(state) else centred(builder, history)
    products = call.step(ops.Mul(), history, cast(builder, taps, history.dtype))
    sums = reshape(builder, reduce(builder, ops.ReduceSum(0), products, [2]), (-1, filters // rank))
    if call.has(3):
        sums = call.step(ops.Add(), sums, call.input(3))
    if data.dtype.is_float:
        return call.activated(sums)
    rule, output = call.rule(), call.limited("NONE")
    real = rule.real_scale(scale_of(call.input(4)), scale_of(time_weights), output.scale)
    return rescale(builder, sums, real, rule, output)


def _features(call: Call, data: Tensor, weights: Tensor, state: Tensor) -> Tensor:
    if data.dtype.is_float:
        return weighted.fully_connected(call.builder, data, weights, None)
    rule = call.rule()
    codes = Codes(state.dtype, Quantization(scale_of(state)))
    finish = finish_with(call.builder, rule, scale_of(data), scale_of(weights), codes)
    features = weighted.fully_connected(call.builder, data, weights, None, finish)
    if weighted.zero_point(state):  # The kernel adds it after saturating, and lets the sum wrap.
        moved = call.step(ops.Add(), centred(call.builder, features), weighted.zero_point(state))
        features = cast(call.builder, moved, state.dtype)
    features.quantization = state.quantization
    return features


LOWERINGS: dict[str, Lowering] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm, "SVDF": _svdf}
