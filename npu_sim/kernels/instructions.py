"""The instructions of the chain kernel, which takes a block of int32 values through many operators.

Each starts with its `Operation`, and native code reads it as a row of int64. A register holds one block.
"""

from enum import IntEnum
from typing import Any, NamedTuple

BLOCK = 512
"""The values in a register. The registers and scalars of a chain stay in the first-level cache."""
Address = Any
"""A constant array, a `ScratchBuffer` or a `Slot`. Native code sees its address."""


class Operation(IntEnum):
    LOAD = 0
    STORE = 1
    SCALE = 2
    SCALE_CHANNELS = 3
    ADD = 4
    """The sum wraps, or gives up if `parameter` is -1. So does the difference."""
    SUBTRACT = 5
    MULTIPLY = 6
    MULTIPLY_ROUNDING = 7
    """The product, shifted right by `parameter`. It gives up unless that fits int32."""
    MAXIMUM = 8
    MINIMUM = 9
    AND = 10
    OR = 11
    XOR = 12
    EQUAL = 13
    GREATER = 14
    GREATER_EQUAL = 15
    SELECT = 16
    COUNT_LEADING_ZEROS = 17
    SHIFT_LEFT = 18
    """Each shift gives up unless its count is below `parameter`."""
    SHIFT_RIGHT = 19
    SHIFT_RIGHT_UNSIGNED = 20
    SHIFT_RIGHT_ROUNDING = 21
    WRAP = 22
    """((first + second) & parameter) - second"""
    INTERPOLATE = 23
    """`parameter` is a table of int16 pairs: an entry, and the step to the next."""
    SCALE_ALIKE = 24
    """A `Scale` whose addend does not depend on the sign."""
    SCALE_NARROW = 25
    """The same, where the product and the addend fit int32 together."""
    FLOAT_ADD = 26
    """These take the bits of float32. They give up at a NaN, or an infinity from finite operands."""
    FLOAT_SUBTRACT = 27
    FLOAT_MULTIPLY = 28
    FLOAT_DIVIDE = 29
    FLOAT_MAXIMUM = 30
    """This and the minimum also give up between 0 and -0, where NumPy's choice depends on the processor."""
    FLOAT_MINIMUM = 31
    FROM_HALF = 32
    TO_HALF = 33


class Load(NamedTuple):
    """Reads runs of equal length, each from its own offset, which is how an operand is broadcast."""

    operation: int
    output: Address
    source: Address
    itemsize: int
    bias: int
    run_length: int
    repeats: int
    """1 if a run is one value over and over."""
    offsets: Address
    """int32, in bytes."""
    run_count: int
    sample_stride: int


class Store(NamedTuple):
    operation: int
    first: Address
    destination: Address
    itemsize: int
    bias: int


class Combine(NamedTuple):
    operation: int
    output: Address
    first: Address
    second: Address
    third: Address
    parameter: Address


class Scale(NamedTuple):
    """clip((first * multiplier + addend) >> shift, low, high) + zero_point, after the input's is taken off.

    It gives up at an input outside [lowest, highest], within which the result fits int32.
    """

    operation: int
    output: Address
    first: Address
    input_zero_point: int
    multiplier: int
    shift: int
    addend: int
    negative_addend: int
    lowest: int
    highest: int
    low: int
    high: int
    zero_point: int


class ScaleChannels(NamedTuple):
    """The same in int64, with a row of `factors` for each field of `IntegerScale`.

    A row holds one period and one block more.
    """

    operation: int
    output: Address
    first: Address
    is_wide: int
    """1 if `first` is a whole buffer of int64, and no register."""
    input_zero_point: int
    factors: Address
    period: int
    low: int
    high: int
    zero_point: int


Instruction = Load | Store | Combine | Scale | ScaleChannels
