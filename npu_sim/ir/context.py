"""The context in which operators compute: it narrows values on the datapath and records hazards."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.accumulator import Accumulator, Overflow, narrow
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.floats import round_to_type
from npu_sim.ir.dtypes import DType
from npu_sim.ir.layer import Layer
from npu_sim.serialization import Serializable


@dataclass(frozen=True)
class Hazard(Serializable):
    """A rule that `count` values of a layer broke. The run went on, with the result that `rule` states."""

    layer: Layer
    rule: str
    count: int
    unpredictable: bool
    """Whether TOSA leaves the result open. It defines float overflow, but not integer overflow."""

    def __str__(self) -> str:
        verdict = "; TOSA calls this result unpredictable" if self.unpredictable else ""
        return f"{self.layer}: {self.rule} ({self.count:,} values){verdict}"


def host_datapath(npu: Datapath) -> Datapath:
    """A CPU does integer arithmetic as the model states it, whatever the NPU's datapath is."""
    return Datapath(float_ties=npu.float_ties, round_ties=npu.round_ties)


class Context:
    """One run's datapath and findings. Every narrowing passes through here, so a subclass can meter it."""

    def __init__(self, datapath: Datapath | None = None) -> None:
        self.datapath = datapath or Datapath()
        self.layer = Layer(0, "", "")
        self._counts: Counter[tuple[Layer, str, bool]] = Counter()

    @property
    def hazards(self) -> list[Hazard]:
        """In the order in which they first happened."""
        return [Hazard(layer, rule, count, open_) for (layer, rule, open_), count in self._counts.items()]

    @contextmanager
    def on_host(self) -> Iterator[None]:
        npu, self.datapath = self.datapath, host_datapath(self.datapath)
        try:
            yield
        finally:
            self.datapath = npu

    @contextmanager
    def on_engine_of(self, operator: str, kind: str) -> Iterator[None]:
        """Compute on the datapath of the engine that takes this operator."""
        whole = self.datapath
        self.datapath = whole.of_engine(whole.engine_for(operator, kind))
        try:
            yield
        finally:
            self.datapath = whole

    def report(self, rule: str, count: int, *, unpredictable: bool = True) -> None:
        if count:
            self._counts[self.layer, rule, unpredictable] += int(count)

    def require(self, holds: np.ndarray, values: np.ndarray, rule: str) -> None:
        """Raise for a failed TOSA REQUIRE that leaves no result to continue with."""
        if not holds.all():
            culprit = np.broadcast_to(values, holds.shape)[~holds].flat[0]
            raise UnpredictableError(
                f"{self.layer}: the result is unpredictable: {rule}, but found {culprit}"
            )

    def accumulated(self, exact: np.ndarray, dtype: DType) -> np.ndarray:
        """A finished int64 or float64 sum, narrowed to the accumulator's width."""
        if dtype.is_float:
            return self.rounded(exact, dtype)
        bits, overflow = min(dtype.bits, self.datapath.accumulator_bits), self.datapath.overflow
        held, count = narrow(exact, bits, overflow)
        outcome = "wrapped" if overflow == Overflow.WRAP else "saturated"
        self.report(f"the {bits}-bit accumulator overflowed and {outcome}", count)
        return held.astype(dtype.numpy, copy=False)

    def accumulated_in(self, accumulator: Accumulator, addends: Iterable[np.ndarray]) -> np.ndarray:
        """The int64 sum of `addends`, taken in order, in an accumulator that the operator itself states."""
        held, count = accumulator.add_up(addends)
        outcome = "wrapped" if accumulator.overflow == Overflow.WRAP else "saturated"
        self.report(f"the {accumulator.bits}-bit accumulator overflowed and {outcome}", count)
        return held

    def wrapped(self, exact: np.ndarray, dtype: DType) -> np.ndarray:
        """An elementwise int64 result in its own type."""
        held, count = narrow(exact, dtype.bits, Overflow.WRAP)
        self.report(f"the result overflowed {dtype} and wrapped", count)
        return held.astype(dtype.numpy, copy=False)

    def saturated(self, exact: np.ndarray, dtype: DType) -> np.ndarray:
        """A result clipped to its type, which is normal and no hazard."""
        low, high = dtype.range
        return np.minimum(np.maximum(exact, low), high).astype(dtype.numpy)

    def rounded(self, wide: np.ndarray, dtype: DType) -> np.ndarray:
        """A float64 result, rounded once to its own type."""
        result = round_to_type(wide, dtype.numpy, self.datapath.float_ties)
        infinite = np.isinf(result)
        if infinite.any():
            overflowed = np.count_nonzero(infinite & np.isfinite(wide))
            self.report_overflow(dtype, overflowed)
        return result

    def report_overflow(self, dtype: DType, count: int) -> None:
        self.report(f"the result overflowed {dtype} to infinity", count, unpredictable=False)

    def report_new_nans(
        self, wide: np.ndarray, inputs: Sequence[np.ndarray], compute: Callable[..., np.ndarray]
    ) -> None:
        """Report the NaNs in `wide = compute(*inputs)` that it did not merely inherit from an input.

        Computing again with 2 in place of every input that is not NaN leaves only the inherited NaNs. The
        count therefore does not depend on tiling or batching.
        """
        if wide.dtype.kind == "f" and (made := np.isnan(wide)).any():
            tame = (np.where(np.isnan(each), np.nan, 2).astype(each.dtype) for each in inputs)
            count = np.count_nonzero(made & ~np.isnan(compute(*tame)))
            self.report("the result is NaN, though no operand was", count, unpredictable=False)
