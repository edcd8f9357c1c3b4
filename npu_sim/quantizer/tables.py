"""Turns a chain into a table, or into less where it only scales and clamps."""

import dataclasses
import functools
import math

import numpy as np

from npu_sim.fixedpoint.tables import FRACTION_BITS, INT16_ENTRIES
from npu_sim.formats.kit import emit, quantized, rescaling
from npu_sim.formats.kit.rescaling import Codes, scale_of
from npu_sim.formats.kit.weighted import zero_point
from npu_sim.ir import DType, Quantization, Tensor, ops
from npu_sim.quantizer.chains import Chain, Scaling
from npu_sim.quantizer.emitter import Emitter, to_codes

_SPACING = 1 << FRACTION_BITS
_KNOTS = (np.arange(INT16_ENTRIES) - INT16_ENTRIES // 2) * _SPACING
"""The int16 codes that fall exactly on an entry."""
_KNOTS_PER_OCTAVE = 16


def lower_chain(at: Emitter, chain: Chain) -> Tensor:
    source = at.held[chain.root]
    if scaling := chain.as_scaling():
        return _scaled(at, chain, source, scaling)
    if source.dtype is DType.INT8:
        output = at.plan.codes(chain.output, DType.INT8)
        reals = scale_of(source) * (quantized.INT8_CODES - zero_point(source))
        result = quantized.lookup(at.builder, source, to_codes(chain(reals), output), output)
    elif (
        chain.is_steep
        and chain.root in at.plan.spans
        and at.plan.spans[chain.root].low >= 0
        and not chain.split_at_rounding()
    ):
        result = _interpolated(at, chain, *_logarithmic_index(at, source))
    else:
        index, knots = _linear_index(at, at.read(chain.root) if source.dtype is DType.INT32 else source)
        result = _staircase(at, chain, index, knots) or _interpolated(at, chain, index, knots)
    return result if result.shape == chain.output.shape else at.relabelled(result, chain.output.shape)


def _scaled(at: Emitter, chain: Chain, source: Tensor, scaling: Scaling) -> Tensor:
    """The codes stay, and mean something else. The plan has already fitted a private root to them."""
    gain, low, high = scaling
    if source.dtype is DType.INT32:
        source, gain = at.convert(source, at.plan.codes(chain.output), gain), 1.0
    meant = Codes(source.dtype, Quantization(scale_of(source) * gain, zero_point(source)))
    clamped = emit.clamp(at.builder, source, *(int(to_codes(edge, meant)) for edge in (low, high)))
    return at.relabelled(clamped, chain.output.shape, gain)


def _linear_index(at: Emitter, codes: Tensor) -> tuple[Tensor, np.ndarray]:
    """An index, and the real value at each entry. Codes that are few, such as levels, each get an entry."""
    if at.bound(codes) * _SPACING <= DType.INT16.range[1]:
        codes = at.convert(codes, Codes(DType.INT16, Quantization(scale_of(codes) / _SPACING)))
    return codes, _KNOTS * scale_of(codes)


def _logarithmic_index(at: Emitter, codes: Tensor) -> tuple[Tensor, np.ndarray]:
    """The exponent and leading bits of code + 1, as a float has them: 16 entries for each of 32 octaves.

    With z leading zeros the exponent is 31 - z, and n = (code + 1) << (z - 1) lies in [2**30, 2**31).
    So the index is (31 - z) * 2**11 + (n >> 19) - 2**11 - 2**15.
    """
    step = functools.partial(emit.elementwise, at.builder)
    positive = step(ops.Add(), step(ops.Maximum(), at.widened(codes), 0), 1)
    zeros = step(ops.Clz(), positive)
    leading = step(
        ops.ArithmeticRightShift(), step(ops.LogicalLeftShift(), positive, step(ops.Sub(), zeros, 1)), 19
    )
    octave = step(ops.LogicalLeftShift(), step(ops.Sub(), 14, zeros), 11)
    index = rescaling.saturate(at.builder, step(ops.Add(), octave, leading), DType.INT16)
    octaves, parts = np.divmod(np.arange(INT16_ENTRIES), _KNOTS_PER_OCTAVE)
    return index, (2.0**octaves * (1 + parts / _KNOTS_PER_OCTAVE) - 1) * scale_of(codes)


def _looked_up(at: Emitter, index: Tensor, reals: np.ndarray, unit: float) -> Tensor:
    entries = np.rint(reals / unit).astype(np.int64)
    result = at.builder.add(ops.Table(tuple(entries.tolist())), index)
    return at.described(result, unit / _SPACING, np.abs(entries).max() * _SPACING)


def _reach(reals: np.ndarray) -> float:
    """What must fit int16: each entry, and the difference of each two neighbours."""
    return float(max(np.abs(reals).max(), np.abs(np.diff(reals)).max())) or 1.0


def _interpolated(at: Emitter, chain: Chain, index: Tensor, knots: np.ndarray) -> Tensor:
    """The entries reach a little beyond the output's codes, so that the last segment keeps its slope."""
    output = at.plan.codes(chain.output)
    # The plan's span, because a staircase's codes could hold far more than it ever gives.
    most = 2.25 * at.plan.spans[chain.output].peak or 1.0
    reals = np.clip(np.nan_to_num(chain(knots)), -most, most)
    return at.convert(_looked_up(at, index, reals, _reach(reals) / 32766), output)


def _staircase(at: Emitter, chain: Chain, index: Tensor, knots: np.ndarray) -> Tensor | None:
    """Interpolation would blur the edges. So the table holds the values before they are rounded, and the
    rescale that drops its fraction bits does the rounding."""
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
    if (reach := _reach(reals) + 1) > 1 << 14:
        return None
    unit = 2.0 ** (math.ceil(math.log2(reach)) - 15)
    # The rescale takes halves up, and a whole number must stay what it is.
    reals += {ops.Floor.name: -0.5, ops.Ceil.name: 0.5 - unit}.get(operator.name, 0)
    codes = at.convert(_looked_up(at, index, reals, unit), Codes(DType.INT16, Quantization(1.0)))
    if tail is None:
        return codes
    at.held[levels] = codes
    if levels.dtype.is_float and codes.shape == levels.shape:
        codes.name = levels.name
        codes.origin = levels.origin and dataclasses.replace(levels.origin, dtype=codes.dtype)
    return lower_chain(at, tail)
