"""Lowers an elementwise chain to a TABLE, or to a change of scale and a CLAMP where that is enough."""

import math

import numpy as np

from npu_sim.fixedpoint.tables import FRACTION_BITS, INT16_ENTRIES
from npu_sim.formats.kit import quantized, rescaling
from npu_sim.formats.kit.quantized_type import QuantizedType, scale_of, zero_point
from npu_sim.ir import DType, Quantization, Tensor, ops
from npu_sim.quantizer.calibration import Range
from npu_sim.quantizer.chains import Chain, ClampedGain
from npu_sim.quantizer.emitter import INT32_LIMIT, Emitter, quantize_values

_SPACING = 1 << FRACTION_BITS
_KNOTS = (np.arange(INT16_ENTRIES) - INT16_ENTRIES // 2) * _SPACING
"""The int16 inputs that fall exactly on an entry."""
_KNOTS_PER_OCTAVE = 16
_FEW_KNOTS = 16
"""A function that bends within this many entries of 0 needs a finer table than its input's range gives."""


def lower_chain(emitter: Emitter, chain: Chain) -> Tensor:
    source = emitter.lowered[chain.root]
    if scaling := chain.as_clamped_gain():
        return _scaled(emitter, chain, source, scaling)
    if source.dtype is DType.INT8:
        output = emitter.plan.params(chain.output, DType.INT8)
        reals = scale_of(source) * (quantized.INT8_CODES - zero_point(source))
        result = quantized.lookup(emitter.expr(source), quantize_values(chain(reals), output), output).tensor
    elif (
        chain.is_steep
        and chain.root in emitter.plan.ranges
        and emitter.plan.ranges[chain.root].low >= 0
        and not chain.split_at_rounding()
    ):
        result = _interpolated(emitter, chain, *_logarithmic_index(emitter, source))
    else:
        narrow = emitter.read(chain.root) if source.dtype is DType.INT32 else source
        index, knots = _linear_index(emitter, narrow, emitter.plan.ranges.get(chain.root))
        result = (
            _step_function(emitter, chain, index, knots)
            or _ramp_and_bend(emitter, chain, index, knots)
            or _interpolated(emitter, chain, index, knots)
        )
    return result if result.shape == chain.output.shape else emitter.reinterpret(result, chain.output.shape)


def _scaled(emitter: Emitter, chain: Chain, source: Tensor, scaling: ClampedGain) -> Tensor:
    """Fold a constant gain into the scale; the integers do not change, apart from the clamp."""
    gain, low, high = scaling
    if source.dtype is DType.INT32:
        source, gain = emitter.requantize(source, emitter.plan.params(chain.output), gain), 1.0
    scaled = QuantizedType(source.dtype, Quantization(scale_of(source) * gain, zero_point(source)))
    clamped = emitter.expr(source).clamp(*quantize_values(np.array([low, high]), scaled).tolist())
    return emitter.reinterpret(clamped.tensor, chain.output.shape, gain)


def _linear_index(emitter: Emitter, values: Tensor, range_: Range | None) -> tuple[Tensor, np.ndarray]:
    """A table index, and the real input at each entry. An input with few values gets an entry for each."""
    codes = min(emitter.bound(values), 2 * range_.peak / scale_of(values) if range_ else math.inf)
    if codes * _SPACING <= DType.INT16.range[1]:
        spread = QuantizedType(DType.INT16, Quantization(scale_of(values) / _SPACING))
        values = emitter.requantize(values, spread)
    return values, _KNOTS * scale_of(values)


def _logarithmic_index(emitter: Emitter, values: Tensor) -> tuple[Tensor, np.ndarray]:
    """The exponent and leading bits of value + 1, as a float has them: 16 entries for each of 32 octaves.

    With z leading zeros the exponent is 31 - z, and n = (value + 1) << (z - 1) lies in [2**30, 2**31).
    So the index is (31 - z) * 2**11 + (n >> 19) - 2**11 - 2**15. That shift rounds, because Vela
    makes every right shift round on a U55 or U65.
    """
    positive = emitter.expr(emitter.widened(values)).map(ops.Maximum(), 0) + 1
    zeros = positive.map(ops.Clz())
    leading = positive.map(ops.LogicalLeftShift(), zeros - 1).map(ops.ArithmeticRightShift(True), 19)
    octave = (14 - zeros).map(ops.LogicalLeftShift(), 11)
    index = rescaling.saturate(octave + leading, DType.INT16).tensor
    octaves, parts = np.divmod(np.arange(INT16_ENTRIES), _KNOTS_PER_OCTAVE)
    return index, (2.0**octaves * (1 + parts / _KNOTS_PER_OCTAVE) - 1) * scale_of(values)


def _looked_up(emitter: Emitter, index: Tensor, reals: np.ndarray, unit: float) -> Tensor:
    entries = np.rint(reals / unit).astype(np.int64)
    result = emitter.builder.add(ops.Table(tuple(entries.tolist())), index)
    return emitter.with_scale(result, unit / _SPACING, np.abs(entries).max() * _SPACING)


def _peak(reals: np.ndarray) -> float:
    """The largest entry or difference between neighbouring entries; both must fit int16."""
    return float(max(np.abs(reals).max(), np.abs(np.diff(reals)).max())) or 1.0


def _interpolated(emitter: Emitter, chain: Chain, index: Tensor, knots: np.ndarray) -> Tensor:
    """The entries reach a little beyond the output's range, so that the last segment keeps its slope."""
    output = emitter.plan.params(chain.output)
    # Use the planned range: a discrete output's parameters may cover far more than it ever takes.
    most = 2.25 * emitter.plan.ranges[chain.output].peak or 1.0
    reals = np.clip(np.nan_to_num(chain(knots)), -most, most)
    return emitter.requantize(_looked_up(emitter, index, reals, _peak(reals) / 32766), output)


def _ramp_and_bend(emitter: Emitter, chain: Chain, values: Tensor, knots: np.ndarray) -> Tensor | None:
    """Lower a function like GELU as a ReLU plus a table of the difference, which covers only the bend.

    A few huge inputs would otherwise spread the entries so far that the usual ones fall between two.
    """
    output, reals = emitter.plan.params(chain.output), chain(knots)
    if chain.split_at_rounding() or not np.isfinite(reals).all():
        return None
    quarter = len(knots) // 4
    slope = float((reals[-1] - reals[-quarter]) / (knots[-1] - knots[-quarter]))
    rest = reals - slope * np.maximum(knots, 0)
    is_bent = np.abs(rest - np.where(knots < 0, rest[0], rest[-1])) > np.abs(reals).max() / (1 << 18)
    reach = int(np.abs(_KNOTS[is_bent]).max(initial=0)) // _SPACING + 1
    if reach > _FEW_KNOTS or slope * knots[-1] < np.abs(reals).max() / 2:
        return None
    zoom = reach * _SPACING / -_KNOTS[0]
    index = emitter.requantize(values, QuantizedType(DType.INT16, Quantization(scale_of(values) * zoom)))
    rest = chain(knots * zoom) - slope * np.maximum(knots * zoom, 0)
    # Both parts come out at one scale, at which the ramp's end fits int32.
    unit = max(_peak(rest) / 32766, slope * knots[-1] * _SPACING / INT32_LIMIT)
    bend, positive = _looked_up(emitter, index, rest, unit), emitter.expr(values).clamp(0).tensor
    ramp = emitter.requantize(positive, QuantizedType(DType.INT32, bend.quantization), slope)
    total = emitter.builder.add(ops.Add(), ramp, bend)
    emitter.with_scale(total, scale_of(bend), emitter.bound(ramp) + emitter.bound(bend))
    return emitter.requantize(total, output)


def _step_function(emitter: Emitter, chain: Chain, index: Tensor, knots: np.ndarray) -> Tensor | None:
    """Lower a chain that rounds. Interpolation would blur its jumps, so the table holds the values before
    rounding, and the rescale that drops the table's fraction bits rounds them."""
    parts = chain.split_at_rounding()
    if parts is None:
        return None
    head, tail = parts
    operator, levels = head.nodes[-1].operator, head.output
    reals = np.nan_to_num(head.values(knots)[head.nodes[-1].inputs[0]].astype(np.float64))
    if isinstance(operator, ops.Quantize):
        reals = reals / operator.scale + operator.zero_point
    if levels.dtype.is_integer:
        reals = np.clip(reals, *levels.dtype.range)
    if (reach := _peak(reals) + 1) > 1 << 14:
        return None
    unit = 2.0 ** (math.ceil(math.log2(reach)) - 15)
    # The rescale rounds half up; these offsets turn that into floor or ceil, exact on whole numbers.
    reals += {ops.Floor.name: -0.5, ops.Ceil.name: 0.5 - unit}.get(operator.name, 0)
    whole_numbers = QuantizedType(DType.INT16, Quantization(1.0))
    values = emitter.requantize(_looked_up(emitter, index, reals, unit), whole_numbers)
    if tail is None:
        return values
    emitter.lowered[levels] = values
    if levels.dtype.is_float and values.shape == levels.shape:
        emitter.bind(levels, values)
    return lower_chain(emitter, tail)
