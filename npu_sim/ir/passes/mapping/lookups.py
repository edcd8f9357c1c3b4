"""Fits a function of one int8 or int16 tensor into a table stage, and the stages after it."""

import math
from collections.abc import Sequence

import numpy as np

from npu_sim.fixedpoint.accumulator import signed_range
from npu_sim.fixedpoint.interpolation import LookupTable
from npu_sim.fixedpoint.stages import StageKind, saturate
from npu_sim.ir import DType, ops
from npu_sim.ir.passes.mapping.fitting import Fit, StageUse, fit_affine
from npu_sim.ir.passes.mapping.recipes import Affine, Slot


def fit_lookup(wanted: np.ndarray, source: DType, dtype: DType, stream: Sequence[Slot]) -> Fit | None:
    """`wanted` holds the unrounded result for each input, from the least on. None without a table stage."""
    at = next((at for at, (_, stage) in enumerate(stream) if stage.kind == StageKind.TABLE), None)
    if at is None or any(
        stage.bits < source.bits or stage.kind == StageKind.POOL for _, stage in stream[:at]
    ):
        return None
    engine, stage = stream[at]
    count, codes = stage.entries[0], np.arange(source.range[0], source.range[1] + 1)
    # The entries cover only the inputs over which the function varies; beyond its ends a table is flat.
    moving = np.flatnonzero(np.diff(wanted))
    first, last = (int(moving[0]), int(moving[-1]) + 1) if moving.size else (0, 1)
    index_shift = min(max(math.ceil(math.log2((last - first) / (count - 1))), 0), stage.max_shift)
    samples = _balanced(wanted, first + (np.arange(count) << index_shift), 1 << index_shift)
    limit = signed_range(min(stage.operand_bits, stage.bits))[1]
    spare_bits = math.floor(math.log2((limit + 1) / max(np.abs(wanted).max(), 1)))
    fits = []
    for fraction_bits in dict.fromkeys((min(spare_bits, 0), min(spare_bits, 16))):
        entries = np.clip(np.rint(samples * 2.0**fraction_bits), -limit - 1, limit).astype(np.int64)
        table = LookupTable(tuple(entries.tolist()), int(codes[first]), index_shift)
        lookup = ops.StageTable(engine=engine, stage=stage, tables=(table,))
        reach = entries.min(keepdims=True), entries.max(keepdims=True)
        affine = Affine(np.array([2.0**-fraction_bits]), np.zeros(1), reach, dtype, *dtype.range)
        # The fit starts at the table, which it passes by, because that may be the stream's last stage.
        if not (tail := fit_affine(affine, stream[at:], stage.bits, 1)):
            continue
        values = saturate(lookup.exact(codes), stage.bits)
        for use in tail.uses:
            assert isinstance(use.operator, ops.ElementwiseStage)
            operands = [use.operand] if isinstance(use.operand, np.ndarray) else []
            values = saturate(use.operator.exact(values, *operands), use.operator.stage.bits)
        errors = saturate(values, dtype.bits) - wanted
        noise = float(np.mean(errors**2) - np.mean((np.rint(wanted) - wanted) ** 2))
        loss = f"interpolates between {count} entries (up to {np.abs(errors).max():.2g} LSB)"
        losses = {stage.name: loss} | tail.losses if noise > 0 else {}
        fits.append(Fit((StageUse(lookup), *tail.uses), noise, float(np.ptp(wanted)), losses))
    return min(fits, key=lambda fit: fit.cost, default=None)


def _balanced(wanted: np.ndarray, knots: np.ndarray, spacing: int) -> np.ndarray:
    """The function at the knots, each moved to cancel the mean error of the chords on either side of it."""
    positions = np.arange(len(wanted))
    # The last knot may lie just past the last input, where the function continues in a straight line.
    beyond = np.clip(knots - positions[-1], 0, 1) * (wanted[-1] - wanted[-2])
    samples = np.interp(knots, positions, wanted) + beyond
    if spacing == 1:
        return np.asarray(samples)
    errors = wanted - np.interp(positions, knots, samples)
    nearest = np.clip(np.rint((positions - knots[0]) / spacing).astype(int), 0, len(knots) - 1)
    counts = np.maximum(np.bincount(nearest, minlength=len(knots)), 1)
    return np.asarray(samples + np.bincount(nearest, errors, len(knots)) / counts)
