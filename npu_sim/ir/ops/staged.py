"""Operators that each state one stage of an engine's output pipeline, with the values of its registers.

They carry their stage's widths and rounding, so they give the same bits on any datapath. `infer` refuses a
value that the stage cannot hold.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from npu_sim.fixedpoint.accumulator import Overflow, signed_range, wrap
from npu_sim.fixedpoint.interpolation import LookupTable
from npu_sim.fixedpoint.stages import Granularity, PipelineStage, StageKind, saturate, shift_left
from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, require
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.elementwise import Elementwise
from npu_sim.ir.ops.sums import widen

_LONGEST_INDEX_SHIFT = 32


@dataclass(frozen=True, kw_only=True)
class Staged(rules.Typed):
    """An operator that is stated in one engine's own arithmetic, and so runs on that engine alone."""

    tosa_types: ClassVar[tuple[DType, ...]] = ()

    engine: str


@dataclass(frozen=True, kw_only=True)
class StageOperator(Staged):
    """One stage of the engine's pipeline."""

    kinds: ClassVar[tuple[StageKind, ...]]

    stage: PipelineStage

    def output_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        self.check(self.stage.kind in self.kinds, f"is of kind '{self.stage.kind}', not '{self.kinds[0]}'")
        return super().output_types(inputs)

    def check(self, holds: object, rule: str) -> None:
        require(holds, f"stage '{self.stage.name}' {rule}")

    def check_range(self, name: str, value: int, least: int, greatest: int) -> None:
        self.check(least <= value <= greatest, f"holds {name} from {least} to {greatest}, not {value}")

    def check_width(self, name: str, value: int, bits: int) -> None:
        self.check_range(name, value, *(signed_range(bits) if bits else (0, 0)))

    def check_function(self, function: str) -> None:
        offered = self.stage.offered_functions
        self.check(function in offered, f"has no function '{function}', only {', '.join(offered)}")


class Conversion(NamedTuple):
    """(value - offset) * scale / 2**shift."""

    offset: int = 0
    scale: int = 1
    shift: int = 0


@dataclass(frozen=True, kw_only=True)
class ElementwiseStage(StageOperator, Elementwise):
    """The result is int32, or int48 from a stage of more than 32 bits."""

    extra_types: ClassVar[tuple[DType, ...]] = (*rules.INTEGERS, DType.INT48)

    @abstractmethod
    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        """The int64 result, before it is saturated."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].shape, DType.INT32 if self.stage.bits <= 32 else DType.INT48)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        exact = self.exact(*map(widen, inputs))
        if self.stage.bits < result.dtype.bits:
            exact = saturate(exact, self.stage.bits)
        return context.saturated(exact, result.dtype)

    def check_conversion(self, conversion: Conversion, longest_shift: int, role: str = "") -> None:
        self.check_width(f"an {role}offset", conversion.offset, self.stage.offset_bits)
        self.check_width(f"{'an' if role else 'a'} {role}scale", conversion.scale, self.stage.operand_bits)
        self.check_range(f"{'an' if role else 'a'} {role}shift", conversion.shift, 0, longest_shift)

    def converted(self, values: np.ndarray, conversion: Conversion) -> np.ndarray:
        return self.stage.scaled(values - conversion.offset, conversion.scale, conversion.shift)


@dataclass(frozen=True, kw_only=True)
class StageShift(ElementwiseStage):
    """With no shift, it also stands for a bypassed stage of any kind, which only saturates."""

    name = "STAGE_SHIFT"
    work = WorkClass.SIMPLE
    kinds = tuple(StageKind)

    shift: int = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        longest = self.stage.max_shift if self.stage.kind == StageKind.SHIFT else 0
        self.check_range("a shift", self.shift, 0, longest)
        return super().infer(inputs)

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        return self.stage.shifted(values, self.shift)


@dataclass(frozen=True, kw_only=True)
class OperandStage(ElementwiseStage):
    """The operand is `operand` for the whole layer, or else a second input of the first one's rank.

    That input has a value for each element, or for each channel of the last axis.
    """

    arity = None

    function: str
    operand: int | None = None
    shift: int = 0
    conversion: Conversion | None = None
    """The converter that an operand from memory passes first."""

    def granularity(self, inputs: Sequence[Shape]) -> Granularity:
        if self.operand is not None:
            return Granularity.LAYER
        data, operand = inputs
        per_channel = operand == (*[1] * (len(data) - 1), *data[-1:])
        self.check(
            per_channel or operand == data,
            f"needs an operand for each channel or element of {list(data)}, not of shape {list(operand)}",
        )
        # With a single pixel the two are the same, so either will do.
        only_elements = operand == data and Granularity.CHANNEL not in self.stage.granularity
        return Granularity.CHANNEL if per_channel and not only_elements else Granularity.ELEMENT

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        stage = self.stage
        self.check(len(inputs) == 1 + (self.operand is None), "takes exactly one operand")
        self.check_function(self.function)
        self.check_range("a shift", self.shift, 0, stage.max_shift)
        granularity = self.granularity([each.shape for each in inputs])
        bits = stage.operand_bits_for(granularity)
        # A bypassed multiplier leaves the shift, and is stated as a factor of 1.
        if not (self.function == "multiply" and self.operand == 1):
            self.check(granularity in stage.granularity, f"takes no operand for each {granularity}")
        if self.operand is not None:
            self.check_width("an operand", self.operand, bits)
        else:
            rules.require_type(inputs[1], rules.INTEGERS, "operand")
            fits = inputs[1].dtype is operand_type(bits) or inputs[1].dtype.bits <= bits
            self.check(fits, f"holds operands of {bits} bits, not {inputs[1].dtype}")
        if self.conversion is not None:
            self.check(stage.operand_converter and self.operand is None, "has no converter for this operand")
            self.check_conversion(self.conversion, 63, "operand's ")
        return super().infer(inputs)

    def operand_of(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        if self.operand is not None:
            return np.array(self.operand, np.int64)
        operand = saturate(inputs[0], self.stage.operand_bits)
        if self.conversion is None:
            return operand
        return saturate(self.converted(operand, self.conversion), self.stage.widened_operand_bits)


def operand_type(bits: int) -> DType:
    """The narrowest type in which memory holds an operand of this width."""
    return next(dtype for dtype in rules.INTEGERS if bits <= dtype.bits)


@dataclass(frozen=True, kw_only=True)
class StageAlu(OperandStage):
    """The sum, maximum or minimum of the value and operand * 2**shift."""

    name = "STAGE_ALU"
    work = WorkClass.ADD
    kinds = (StageKind.ALU,)

    function: str = "add"

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        other = shift_left(self.operand_of(operand), self.shift, self.stage.widened_operand_bits)
        return np.asarray({"add": np.add, "max": np.maximum, "min": np.minimum}[self.function](values, other))


@dataclass(frozen=True, kw_only=True)
class StageMultiply(OperandStage):
    """value * operand / 2**shift. The function "prelu" passes values that are not negative unchanged."""

    name = "STAGE_MULTIPLY"
    work = WorkClass.MULTIPLY
    kinds = (StageKind.MULTIPLY,)

    function: str = "multiply"

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        product = self.stage.scaled(values, self.operand_of(operand), self.shift)
        if self.function != "prelu":
            return product
        passed = wrap(values, self.stage.bits) if self.stage.prelu_overflow == Overflow.WRAP else values
        return np.where(values < 0, product, passed)


@dataclass(frozen=True, kw_only=True)
class StageRelu(ElementwiseStage):
    name = "STAGE_RELU"
    work = WorkClass.SIMPLE
    kinds = (StageKind.RELU,)

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0)


@dataclass(frozen=True, kw_only=True)
class StageConvert(ElementwiseStage):
    """(value - offset) * scale / 2**shift, saturated to `dtype` and to the stage's width."""

    name = "STAGE_CONVERT"
    work = WorkClass.SIMPLE
    kinds = (StageKind.CONVERT,)

    dtype: DType
    offset: int = 0
    scale: int = 1
    shift: int = 0

    @property
    def conversion(self) -> Conversion:
        return Conversion(self.offset, self.scale, self.shift)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        widest = operand_type(min(self.stage.bits, 32))
        self.check(
            self.dtype in rules.INTEGERS and self.dtype.bits <= widest.bits, f"cannot give {self.dtype}"
        )
        self.check_conversion(self.conversion, self.stage.max_shift)
        return TensorType(inputs[0].shape, self.dtype)

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        return self.converted(values, self.conversion)


@dataclass(frozen=True, kw_only=True)
class StageTable(ElementwiseStage):
    """Looks a value up in the stage's first table, or in both. A table that alone covers it answers."""

    name = "STAGE_TABLE"
    work = WorkClass.LOOKUP
    kinds = (StageKind.TABLE,)
    extra_types = rules.INTEGERS

    tables: tuple[LookupTable, ...]
    below_both: int = 0
    """The position of the table that answers for a value below both."""
    above_both: int = 0
    otherwise: int = 0
    """The table that answers where both cover the value, or it lies between them."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        stage = self.stage
        self.check_range("a number of tables", len(self.tables), 1, len(stage.entries))
        for name in ("below_both", "above_both", "otherwise"):
            self.check_range(name, getattr(self, name), 0, len(self.tables) - 1)
        for at, table in enumerate(self.tables):
            count = len(table.entries)
            self.check(count == stage.entries[at], f"needs {stage.entries[at]} entries, not {count}")
            for entry in (min(table.entries), max(table.entries)):
                self.check_width("entries", entry, stage.operand_bits)
            self.check_width("a start", table.start, 32)
            self.check_width("an end", table.end or 0, 33)
            longest = min(stage.max_shift, _LONGEST_INDEX_SHIFT)
            self.check_range("an index shift", table.index_shift, -longest, longest)
            for slope in (table.below, table.above):
                self.check_width("a slope's scale", slope.scale, stage.operand_bits)
                self.check_range("a slope's shift", slope.shift, -stage.max_shift, stage.max_shift)
            if table.first_exponent is not None:
                self.check(any(stage.logarithmic[at : at + 1]), f"cannot index table {at} by the exponent")
                self.check_range("a first exponent", table.first_exponent, -count, 31)
        return super().infer(inputs)

    def exact(self, values: np.ndarray, *operand: np.ndarray) -> np.ndarray:
        found = [table.look_up(values, self.stage) for table in self.tables]
        if len(found) == 1:
            return found[0].values
        first, second = found
        covers = [~(each.below | each.above) for each in found]
        chosen = np.select(
            [covers[0] != covers[1], first.below & second.below, first.above & second.above],
            [covers[1], self.below_both, self.above_both],
            self.otherwise,
        )
        return np.where(chosen, second.values, first.values)
