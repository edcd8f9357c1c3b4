"""Turns a RESCALE into the multipliers, addends and shifts that the kernels use."""

from typing import NamedTuple

import numpy as np

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding, addend
from npu_sim.ir import DType, ops
from npu_sim.ir.fused import Pipeline
from npu_sim.kernels.builder import bias_of, require_supported
from npu_sim.kernels.calls import Requantize, ScaleMode, ScaleVector

_BY_ADDEND = (Rounding.SINGLE, Rounding.DOUBLE, Rounding.DOUBLE_UP, Rounding.TRUNCATE, Rounding.HALF_AWAY)


class IntegerScale(NamedTuple):
    """(value * multiplier + addend) >> shift, for each channel or for all."""

    multiplier: np.ndarray
    shift: np.ndarray
    addend: np.ndarray
    negative_addend: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    """Values from `lowest` to `highest` overflow nothing and break no rule."""


def _factors(rescale: ops.Rescale, datapath: Datapath) -> tuple[np.ndarray, np.ndarray]:
    multipliers, shifts = rescale.factors_on(datapath)
    return np.atleast_1d(multipliers), np.atleast_1d(shifts)


def real_scale(rescale: ops.Rescale, datapath: Datapath) -> np.ndarray:
    """The scale of a rule that rounds in floats."""
    multipliers, shifts = _factors(rescale, datapath)
    real = np.ldexp(multipliers.astype(np.float64), -shifts)
    require_supported(real.max() < 2.0**31 and rescale.rounding.uses_floats)
    return real


def integer_scale(rescale: ops.Rescale, source: DType, datapath: Datapath) -> IntegerScale:
    rounding = datapath.rounding_for(rescale.rounding)
    multipliers, shifts = _factors(rescale, datapath)
    require_supported(
        rounding in _BY_ADDEND and multipliers.max() < 1 << 31 and 0 <= shifts.min() <= shifts.max() <= 63
    )
    positive, negative = (addend(np.full_like(shifts, sign), shifts, rounding) for sign in (0, -1))
    must_fit_int32 = not rescale.scale32 or source.numpy.itemsize == 8
    # The greatest product plus addend: what shifts to the greatest int32, or else the greatest int64.
    ceiling = np.iinfo(np.int64).max >> (np.maximum(32 - shifts, 0) if must_fit_int32 else 0)
    divisors = np.maximum(multipliers, 1)
    lowest, highest = -((ceiling - divisors + 1) // divisors) - 1, (ceiling - positive) // divisors
    if not must_fit_int32:
        reach = 1 << np.maximum(np.atleast_1d(rescale.factors[1]) - 1, 0)
        lowest, highest = np.maximum(lowest, -reach), np.minimum(highest, reach - 1)
    return IntegerScale(multipliers, shifts, positive, negative, lowest, highest)


class _UpperWordScale(NamedTuple):
    """((value << left_shift) * multiplier + addend) >> 32 >> shift"""

    multiplier: np.ndarray
    shift: np.ndarray
    addend: np.ndarray
    negative_addend: np.ndarray
    left_shift: np.ndarray


class Epilogue(NamedTuple):
    """The rescale and clamp that a GEMM or depthwise kernel applies while its sums are in registers."""

    stage: Requantize
    dtype: DType
    steps: int
    """How many steps of the pipeline it replaces."""
    scale: _UpperWordScale | np.ndarray | None

    def factors(self, channels: np.ndarray) -> np.ndarray:
        """The int32 `ScaleVector`s for vectors of channels: [..., lanes] gives [..., factor, lanes]."""
        vectors = np.zeros((len(ScaleVector), *channels.shape), np.int32)
        if isinstance(self.scale, np.ndarray):
            vectors[ScaleVector.EVEN_MULTIPLIER] = self.scale.take(channels, mode="wrap").view(np.int32)
        elif self.scale:
            multiplier, shift, positive, negative, left = (
                row.take(channels, mode="wrap") for row in self.scale
            )
            vectors[ScaleVector.SHIFT], vectors[ScaleVector.LEFT_SHIFT] = shift, left
            for even, wide in (
                (ScaleVector.EVEN_MULTIPLIER, multiplier),
                (ScaleVector.EVEN_ADDEND, positive),
                (ScaleVector.EVEN_NEGATIVE_ADDEND, negative),
            ):
                for parity in (0, 1):
                    vectors[even + parity] = np.ascontiguousarray(wide[..., parity::2]).view(np.int32)
        return np.moveaxis(vectors, 0, -2)


RAW_SUMS = Epilogue(Requantize(ScaleMode.NONE), DType.INT32, 0, None)


def fuse_epilogue(steps: Pipeline, largest: np.ndarray, datapath: Datapath) -> Epilogue:
    """The rescale to bytes and the clamp that start a pipeline. `largest` bounds each channel's sums."""
    rescale = steps[0].operator if steps else None
    if type(rescale) is not ops.Rescale:
        return RAW_SUMS
    dtype, bias = rescale.dtype, bias_of(rescale.dtype)
    require_supported(
        dtype.bits == 8 and not (rescale.input_zp or rescale.output_unsigned) and abs(rescale.output_zp) < 256
    )
    clamp = steps[1].operator if len(steps) > 1 else None
    low, high = (int(clamp.low), int(clamp.high)) if isinstance(clamp, ops.Clamp) else dtype.range
    scale: _UpperWordScale | np.ndarray
    if datapath.rounding_for(rescale.rounding) is Rounding.FLOAT32_EVEN:
        scaling, scale = ScaleMode.FLOAT, real_scale(rescale, datapath).astype(np.float32)
        require_supported((scale * largest < 1 << 30).all())
    else:
        scale = _to_upper_word(integer_scale(rescale, DType.INT32, datapath), largest)
        # After a ReLU it does not matter how negative sums are rounded.
        one_addend = low >= rescale.output_zp or (scale.addend == scale.negative_addend).all()
        scaling = ScaleMode.UNIFORM if one_addend and not scale.left_shift.any() else ScaleMode.SIGNED
    stage = Requantize(scaling, rescale.output_zp + bias, low + bias, high + bias)
    return Epilogue(stage, dtype, 1 + isinstance(clamp, ops.Clamp), scale)


def _to_upper_word(scale: IntegerScale, largest: np.ndarray) -> _UpperWordScale:
    """The same scale with every shift at least 32, so that a result is in the product's upper word.

    What a shift lacks is made up by shifting the multiplier left, as far as it has room, and then the sum.
    """
    lacking = np.maximum(32 - scale.shift, 0)
    room = np.where(scale.multiplier > 0, 31 - np.frexp(scale.multiplier)[1], 32)
    left = np.maximum(lacking - room, 0)
    require_supported(((largest <= scale.highest) & (largest < 1 << (31 - left))).all())
    multiplier = scale.multiplier << (lacking - left)
    addends = scale.addend << lacking, scale.negative_addend << lacking
    return _UpperWordScale(multiplier, scale.shift + lacking - 32, *addends, left)
