"""Clamping and table lookup."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npu_sim.fixedpoint import tables
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import Context, DType, TensorType, WorkClass, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Clamp(Elementwise):
    name = "CLAMP"
    work = WorkClass.SIMPLE
    tosa_types = (*rules.NARROW_INTEGERS, *rules.FLOATS)

    low: float
    high: float
    ignore_nan: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        require(not (math.isnan(self.low) or math.isnan(self.high)), "the limits must not be NaN")
        require(self.low <= self.high, f"max_val {self.high} is below min_val {self.low}")
        if data.dtype.is_integer:
            least, greatest = data.dtype.range
            fits = least <= self.low and self.high <= greatest
            require(fits, f"the limits {self.low} and {self.high} must fit {data.dtype}")
        return data

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        number = result.dtype.numpy.type
        raised = (np.fmax if self.ignore_nan else np.maximum)(inputs[0], number(self.low))
        return np.minimum(raised, number(self.high))


@dataclass(frozen=True)
class Table(Elementwise):
    """int8 gives int8, from 256 entries. int16 gives int32 with 7 fraction bits, from 513."""

    name = "TABLE"
    work = WorkClass.LOOKUP
    tosa_types = rules.NARROW_INTEGERS

    entries: tuple[int, ...]

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.entries, np.int8 if len(self.entries) == tables.INT8_ENTRIES else np.int16)

    def array_on(self, datapath: Datapath) -> np.ndarray:
        """The entries that the datapath keeps. Only an interpolated table can be thinned out."""
        is_interpolated = len(self.entries) == tables.INT16_ENTRIES
        return tables.thin_out(self.array, datapath.table_entries) if is_interpolated else self.array

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (data,) = inputs
        count = tables.INT8_ENTRIES if data.dtype is DType.INT8 else tables.INT16_ENTRIES
        require(len(self.entries) == count, f"{data.dtype} needs {count} entries, not {len(self.entries)}")
        low, high = min(self.entries), max(self.entries)
        least, greatest = data.dtype.range
        require(least <= low and high <= greatest, f"entries from {low} to {high} do not fit {data.dtype}")
        return data if data.dtype is DType.INT8 else TensorType(data.shape, DType.INT32)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        if result.dtype is DType.INT8:
            return tables.lookup_int8(inputs[0], self.array)
        if self._steep.any():
            segments = (inputs[0].astype(np.intp) + 32768) >> tables.FRACTION_BITS
            context.report(
                "neighbouring table entries differ by more than int16", self._steep[segments].sum()
            )
        return tables.interpolate_int16(inputs[0], self.array_on(context.datapath)).astype(np.int32)

    @cached_property
    def _steep(self) -> np.ndarray:
        slopes = np.diff(self.entries)
        return (slopes < -32768) | (slopes > 32767)
