"""A context that measures sums and fp16 values, and counts saturation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from npu_sim.fixedpoint.accumulator import Accumulator, bits_needed, signed_range
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, Layer


@dataclass(frozen=True)
class MeterReading:
    sums: int = 0
    lowest: int = 0
    highest: int = 0
    """The range of the exact integer sums, bias included, and of zero, which an accumulator starts from."""
    overflows: int = 0
    narrowed: int = 0
    """How many values could have saturated."""
    saturated_low: int = 0
    saturated_high: int = 0

    @property
    def bits(self) -> int:
        return bits_needed(self.lowest, self.highest) if self.sums else 0

    @property
    def saturated(self) -> int:
        return self.saturated_low + self.saturated_high

    def __add__(self, other: "MeterReading") -> "MeterReading":
        totals = {name: value + getattr(other, name) for name, value in vars(self).items()}
        extremes = {"lowest": min(self.lowest, other.lowest), "highest": max(self.highest, other.highest)}
        return MeterReading(**totals | extremes)


@dataclass
class Fp16Reading:
    values: int = 0
    peak: float = 0
    """The largest finite magnitude before rounding, which is above 65,504 if a value overflowed."""
    overflows: int = 0
    underflows: int = 0
    """Values other than zero that were rounded to zero."""


class Meter(Context):
    """It counts integers only on the NPU's datapath, and fp16 on the host too, where its range is equal."""

    def __init__(self, datapath: Datapath | None = None) -> None:
        super().__init__(datapath)
        self._is_on_npu, self._reading = True, MeterReading()
        self._has_stages = self.datapath.has_stages
        self.fp16: dict[Layer, Fp16Reading] = defaultdict(Fp16Reading)

    @contextmanager
    def on_host(self) -> Iterator[None]:
        was_on_npu, self._is_on_npu = self._is_on_npu, False
        try:
            with super().on_host():
                yield
        finally:
            self._is_on_npu = was_on_npu

    def take(self) -> MeterReading:
        """What has happened since the last call."""
        reading, self._reading = self._reading, MeterReading()
        return reading

    def accumulated(self, exact: np.ndarray, dtype: DType) -> np.ndarray:
        if self._is_on_npu and not dtype.is_float:
            low, high = signed_range(min(dtype.bits, self.datapath.accumulator_bits))
            overflows = int(np.count_nonzero((exact < low) | (exact > high)))
            self._reading += MeterReading(
                exact.size, int(exact.min(initial=0)), int(exact.max(initial=0)), overflows
            )
        return super().accumulated(exact, dtype)

    def accumulated_in(self, accumulator: Accumulator, addends: Iterable[np.ndarray]) -> np.ndarray:
        exact = np.zeros((), np.int64)

        def summing() -> Iterator[np.ndarray]:
            nonlocal exact
            for addend in addends:
                exact = exact + addend
                yield addend

        before = self._counts.total()
        held = super().accumulated_in(accumulator, summing())
        if self._is_on_npu:
            extremes = int(exact.min(initial=0)), int(exact.max(initial=0))
            self._reading += MeterReading(exact.size, *extremes, self._counts.total() - before)
        return held

    def rounded(self, wide: np.ndarray, dtype: DType) -> np.ndarray:
        result = super().rounded(wide, dtype)
        if dtype is DType.FP16:
            reading, finite = self.fp16[self.layer], np.isfinite(wide)
            reading.values += wide.size
            reading.peak = max(reading.peak, float(np.max(np.abs(wide), where=finite, initial=0)))
            reading.overflows += int(np.count_nonzero(finite & np.isinf(result)))
            reading.underflows += int(np.count_nonzero((result == 0) & (wide != 0)))
        return result

    def saturated(self, exact: np.ndarray, dtype: DType) -> np.ndarray:
        if self._is_on_npu:
            below, above = (
                int(np.count_nonzero(out)) for out in (exact < dtype.range[0], exact > dtype.range[1])
            )
            # A value passes many stages, and is counted where it is written.
            narrowed = 0 if self._has_stages and dtype.bits > 16 else exact.size
            self._reading += MeterReading(narrowed=narrowed, saturated_low=below, saturated_high=above)
        return super().saturated(exact, dtype)
