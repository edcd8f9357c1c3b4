"""The work behind one output value, as a test bench drives it, stated as a model of one layer."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npu_sim.errors import InputError
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import DType, GraphBuilder, Tensor, ops
from npu_sim.layers import LayerBuilder
from npu_sim.model import Model
from npu_sim.target.schema import Target

_TYPES = {str(each): each for each in (DType.INT8, DType.INT16, DType.INT32, DType.INT48)}
_SUMS = {DType.INT8: DType.INT32, DType.INT16: DType.INT48}
_RESCALE_FIELDS = ("bias", "input_zp", "weight_zp", "multiplier", "shift", "output_zp", "clamp", "table")


@dataclass(frozen=True)
class Transaction:
    """A sum of products, then a rescale, a clamp and a table, each of which may be left out.

    Without `weights`, the one value goes straight to the output pipeline. A target that lists its stages
    takes their registers in `stages`, in place of everything from `bias` to `table`.
    """

    values: Sequence[int]
    weights: Sequence[int] | None = None
    dtype: str = "int8"
    """The type of `values`."""
    bias: int = 0
    input_zp: int = 0
    weight_zp: int = 0
    multiplier: int | None = None
    shift: int = 0
    rounding: str = "single"
    """The layer's rule, which the target's `datapath.rounding` may override."""
    output_zp: int = 0
    output_dtype: str | None = None
    """The type that the rescale gives. Left out, `dtype`."""
    clamp: tuple[int, int] | None = None
    table: Sequence[int] | None = None
    stages: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings of each stage used, in order, as `LayerBuilder.stage` takes them."""

    def as_layer(self, target: Target) -> tuple[Model, dict[str, np.ndarray]]:
        """The model and its input."""
        dtype = _dtype("dtype", self.dtype)
        values = _integers("values", self.values, dtype)
        count = 1 if self.weights is None else len(self.weights)
        if len(values) != count or not count:
            raise InputError(f"a transaction needs one value for each weight, not {len(values)} for {count}")
        values = values.reshape(1, 1, 1, -1)
        model = self._staged(target, values) if target.datapath.has_stages else self._plain(values, dtype)
        return model, {"x": values}

    def _staged(self, target: Target, values: np.ndarray) -> Model:
        if given := [name for name in _RESCALE_FIELDS if np.any(getattr(self, name))]:
            raise InputError(f"{target.name} lists its stages, so {given[0]} belongs in a stage's settings")
        layer = LayerBuilder(target, values.shape, self.dtype)
        if self.weights is not None:
            layer.convolve(np.reshape(self.weights, values.shape))
        for name, settings in self.stages.items():
            layer.stage(name, **settings)
        return layer.model()

    def _plain(self, values: np.ndarray, dtype: DType) -> Model:
        if self.stages:
            raise InputError(
                "the target lists no datapath.stages, so give multiplier, shift, clamp and table"
            )
        self._require_effects()
        builder = GraphBuilder("transaction")
        value = source = builder.input("x", values.shape, dtype)
        with builder.layer("transaction", "TRANSACTION"):
            if self.weights is not None:
                value = self._summed(builder, value, self.weights)
            if self.multiplier is not None:
                value = builder.add(self._rescale(self.multiplier), value)
            if self.clamp is not None:
                if np.shape(self.clamp) != (2,):
                    raise InputError("clamp must be the least and the greatest value")
                low, high = _integers("clamp", self.clamp, value.dtype).tolist()
                value = builder.add(ops.Clamp(low=low, high=high), value)
            if self.table is not None:
                value = builder.add(
                    ops.Table(tuple(_integers("table", self.table, DType.INT16).tolist())), value
                )
        if value is source:
            raise InputError("a transaction needs weights, a multiplier, a clamp or a table")
        return Model(builder.finish([value]))

    def _require_effects(self) -> None:
        """A setting of a step that is left out would be lost from the expected value."""
        sums, rescales = self.weights is not None, self.multiplier is not None
        needs = {
            "weights": (sums, ("bias", "weight_zp")),
            "a multiplier": (rescales, ("shift", "output_zp", "output_dtype")),
            "weights or a multiplier": (sums or rescales, ("input_zp",)),
        }
        for what, (is_given, names) in needs.items():
            if not is_given and (lost := [name for name in names if getattr(self, name)]):
                raise InputError(f"{lost[0]} needs {what}")

    def _summed(self, builder: GraphBuilder, value: Tensor, weights: Sequence[int]) -> Tensor:
        if value.dtype not in _SUMS:
            raise InputError(f"products are of int8 or int16 values, not {value.dtype}")
        kernel = builder.constant(_integers("weights", weights, DType.INT8).reshape(value.shape), DType.INT8)
        bias = builder.constant(_integers("bias", [self.bias], _SUMS[value.dtype]), _SUMS[value.dtype])
        return builder.add(ops.Conv2d(input_zp=self.input_zp, weight_zp=self.weight_zp), value, kernel, bias)

    def _rescale(self, multiplier: int) -> ops.Rescale:
        if self.rounding not in list(Rounding):
            raise InputError(f"rounding must be one of {', '.join(Rounding)}, not '{self.rounding}'")
        return ops.Rescale(
            dtype=_dtype("output_dtype", self.output_dtype or self.dtype),
            multiplier=(_whole("multiplier", multiplier),),
            shift=(_whole("shift", self.shift),),
            input_zp=self.input_zp if self.weights is None else 0,
            output_zp=self.output_zp,
            rounding=Rounding(self.rounding),
        )


def _dtype(name: str, given: str) -> DType:
    if given not in _TYPES:
        raise InputError(f"{name} must be one of {', '.join(_TYPES)}, not '{given}'")
    return _TYPES[given]


def _whole(name: str, given: int) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise InputError(f"{name} must be a whole number: the scale is multiplier / 2^shift") from None


def _integers(name: str, given: Sequence[int], dtype: DType) -> np.ndarray:
    values, (low, high) = np.asarray(given), dtype.range
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a list of whole numbers")
    if outside := values[(values < low) | (values > high)].tolist():
        raise InputError(f"{name} must fit {dtype}, as {outside[0]} does not")
    return values.astype(dtype.numpy)
