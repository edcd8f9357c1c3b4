"""What a lowering needs in order to fold Q/DQ: its target, the quantise and dequantise steps, and tables."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from npu_sim.fixedpoint import tables
from npu_sim.fixedpoint.arithmetic import Arithmetic, Kind, Rule
from npu_sim.fixedpoint.floats import Ties
from npu_sim.formats.kit import quantized, rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq.views import (
    QuantizedViews,
    QuantizedWeights,
    Tabulation,
    TensorEncoding,
    with_quantization,
)
from npu_sim.formats.kit.quantized_type import QuantizedType
from npu_sim.ir import DType, Quantization


class SourceOperator(NamedTuple):
    """What `propagate_targets` needs to know of one source operator. Tensors are given by name."""

    inputs: Collection[str]
    outputs: Collection[str]
    quantizes_to: TensorEncoding | None = None
    commuting_inputs: Collection[str] = ()
    """The inputs that may be quantised before the operator instead of after it."""


def propagate_targets(
    operators: Sequence[SourceOperator], outputs: Iterable[str]
) -> dict[str, TensorEncoding]:
    """Find the tensors whose readers all lead to the same quantisation. `operators` is in execution order."""
    found: dict[str, set[TensorEncoding | None]] = defaultdict(set, {name: {None} for name in outputs})
    for inputs, results, target, commuting in reversed(operators):
        onward = {target} if target else set().union(*(found[name] for name in results))
        for name in inputs:
            found[name] |= onward if target or name in commuting else {None}
    return {
        name: target for name, options in found.items() if len(options) == 1 and (target := options.pop())
    }


@dataclass(frozen=True, kw_only=True)
class QdqContext:
    """A reader makes one for a graph, and a copy with its own `target` for each operator."""

    arithmetic: Arithmetic
    views: QuantizedViews = dataclasses.field(default_factory=QuantizedViews)
    target: TensorEncoding | None = None
    """The quantisation that follows this operator's float result, so that it may be computed in integers."""

    def rule(self, kind: Kind, data: Expr) -> Rule:
        return self.arithmetic.rule(kind, data.dtype.bits)

    def operands(self, *values: Expr) -> list[Expr]:
        """The codes behind `values` if all have some and the result is to be quantised; otherwise none."""
        found = [codes for value in values if (codes := self.views.codes_of(value))]
        return found if self.target and len(found) == len(values) else []

    def quantize(self, real: Expr, encoding: TensorEncoding) -> Expr:
        """The signed codes of a float tensor. A view of other codes is converted without floats."""
        codes = self.views.codes_of(real)
        if codes and encoding.matches(codes):
            return codes
        if codes and codes.data is None and max(codes.dtype.bits, encoding.dtype.bits) > 8:
            return rescaling.requantize(codes, self.rule(Kind.REQUANTIZE, codes), encoding.signed)
        table = _as_table(self.views.tabulation_of(real), encoding)
        return table or rescaling.quantize(real, encoding.signed, Ties.EVEN)

    def dequantize(self, x: Expr, encoding: TensorEncoding, dtype: DType = DType.FP32) -> Expr:
        """The real values of 8- or 16-bit integers, signed or not, that have one scale."""
        signed = self.views.signed(x)
        x.annotate(x.quantization or Quantization(encoding.scale, encoding.zero_point))
        return self.views.dequantized(with_quantization(signed, encoding.signed.quantization), dtype)

    def dequantize_per_channel(self, x: Expr, scales: Expr, zero_points: Expr) -> Expr:
        """The parameters broadcast against `x`, which may be of any integer type, such as a bias's int32."""
        signed, zero_points = self.views.signed(x), zero_points.cast(DType.INT32)
        real = ((x.cast(DType.INT32) - zero_points).cast(DType.FP32) * scales.cast(DType.FP32)).cast(
            scales.dtype
        )
        if x.data is not None and scales.data is not None and zero_points.data is not None:
            signed_zero_points = zero_points.data - rescaling.unsigned_offset(x.dtype)
            self.views.weights[real.tensor] = QuantizedWeights(signed, scales.data, signed_zero_points)
        return real

    def tabulate(
        self,
        result: Expr,
        inputs: Sequence[Expr | None],
        lower: Callable[[Self, Sequence[Expr | None]], Expr],
    ) -> Expr:
        """Turn an elementwise `result` into a lookup table, if it is a function of one tensor's codes.

        `lower` is the lowering that gave `result`. It is run again on constants, for every possible code.
        Without a target the values are only remembered, so that a chain of operators becomes one table.
        """
        varying = [value for value in inputs if value and (value.data is None or value.size > 1)]
        known = [
            each
            for value in varying
            if (each := self.views.tabulation_of(value)) and value.shape == result.shape
        ]
        if len(known) < len(varying) or len({each.codes.tensor for each in known}) != 1:
            return result
        samples = dict(zip(varying, (each.values for each in known), strict=True))
        sampled = [value and (samples.get(value) or value.reshape()) for value in inputs]
        tabulation = Tabulation(known[0].codes, lower(dataclasses.replace(self, target=None), sampled))
        if self.target and (table := _as_table(tabulation, self.target)):
            return self.views.dequantized(table, result.dtype)
        self.views.tabulations[result.tensor] = tabulation
        return result


def _as_table(tabulation: Tabulation | None, encoding: TensorEncoding) -> Expr | None:
    """An 8-bit table is exact. A 16-bit one interpolates, and is used only if it stays within 1 LSB."""
    if (
        tabulation is None
        or tabulation.values.data is None
        or tabulation.codes.dtype is not encoding.signed.dtype
    ):
        return None
    codes, wanted = tabulation.codes, encoding.encode(tabulation.values.data)
    if codes.dtype is DType.INT8:
        return quantized.lookup(codes, wanted, encoding.signed)
    entries = np.append(wanted[:: 1 << tables.FRACTION_BITS], wanted[-1])
    entries[-1] = np.clip(2 * wanted[-1] - wanted[-2], *DType.INT16.range)
    found = tables.interpolate_int16(np.arange(-32768, 32768), entries) / (1 << tables.FRACTION_BITS)
    if np.abs(np.floor(found + 0.5) - wanted).max() > 1:
        return None
    return quantized.interpolated(codes, entries, QuantizedType(DType.INT16)).annotate(
        encoding.signed.quantization
    )
