"""The NPU's registers while a stream is decoded, and the memory that they point to."""

import math
from collections.abc import Mapping
from typing import Any

from npu_sim import limits
from npu_sim.ethosu.configuration import Configuration
from npu_sim.ethosu.isa import OPCODES, signed
from npu_sim.ethosu.stream import Fields, Instruction, fields_of
from npu_sim.ir import DType, RuleError, Shape, require
from npu_sim.machine.memory import BRICK_CHANNELS, Memory, Region, View, Wrap

_PREFIX = "NPU_SET_"
_TYPES = {
    ("SIGNED", "B8"): DType.INT8,
    ("UNSIGNED", "B8"): DType.UINT8,
    ("SIGNED", "B16"): DType.INT16,
    ("UNSIGNED", "B16"): DType.UINT16,
    ("SIGNED", "B32"): DType.INT32,
    ("SIGNED", "B64"): DType.INT64,
}


class Registers:
    """Registers are named without NPU_SET_. Each keeps its value until it is set again."""

    def __init__(self, configuration: Configuration, regions: Mapping[int, Region]) -> None:
        self.configuration = configuration
        self.internal = Region("table RAM", Memory.TABLE, configuration.internal_bytes)
        self.buffers: dict[tuple[str, int], Region] = {}
        self._regions = regions
        self._set_at: dict[str, int] = {}
        self._fields = {
            opcode.name.removeprefix(_PREFIX): fields_of(opcode, 0)
            for opcode in OPCODES[configuration.family].values()
            if opcode.name.startswith(_PREFIX)
        }

    def take(self, instruction: Instruction) -> bool:
        """Apply the instruction if it sets a register, and return whether it did."""
        name = instruction.opcode.name.removeprefix(_PREFIX)
        if name in self._fields:
            self._fields[name], self._set_at[name] = instruction.fields, instruction.offset
        return name in self._fields

    def __getitem__(self, name: str) -> Fields:
        return self._fields[name]

    def value(self, name: str) -> Any:
        """A register that has one field."""
        (value,) = self._fields[name].values()
        return value

    def count(self, name: str) -> int:
        """The value of a minus-one (_M1) register, with the one added back."""
        return self.value(f"{name}_M1") + 1

    def stride(self, name: str) -> int:
        return signed(self.value(name), 32)

    def element(self, name: str, dtype: DType) -> int:
        """A 16-bit register that holds a value of `dtype`."""
        return self.value(name) if dtype.is_unsigned else signed(self.value(name), 16)

    def dtype(self, name: str) -> DType:
        """The element type of IFM, IFM2 or OFM."""
        precision = self[f"{name}_PRECISION"]
        key = precision["activation_type"], precision["activation_precision"]
        if key not in _TYPES:
            raise RuleError(f"{name} cannot be {key[0].lower()} with {key[1][1:]} bits")
        return _TYPES[key]

    def zero_point(self, name: str) -> int:
        return self.element(f"{name}_ZERO_POINT", self.dtype(name))

    def region(self, name: str) -> Region:
        fields = self[f"{name}_REGION"]
        if fields.get("region_mode") == "INTERNAL":
            return self.internal
        number = fields["region"]
        require(number in self._regions, f"{name} is in region {number}, which this operator does not have")
        return self._regions[number]

    def byte_range(self, name: str, stream: int = 0) -> View:
        """The WEIGHT or SCALE bytes of a core or decoder."""
        own = f"{name}{stream or ''}"
        length = self.value(f"{own}_LENGTH")
        base = self.value(f"{own}_BASE") if length else 0
        return self.inside(View.of_bytes(self.region(name), base, length), f"{own}_BASE")

    def feature_map(self, name: str, extents: Shape) -> View:
        """IFM, IFM2 or OFM as [1, height, width, channels]."""
        shape, dtype, precision = (1, *extents), self.dtype(name), self[f"{name}_PRECISION"]
        limits.check_shape(name, shape)
        if precision.get("activation_storage") == "CHAINED":
            # The real buffer passes a block at a time. Ours holds all blocks, which gives the same values.
            return self.buffer(f"chaining buffer {self.value(f'{name}_REGION')}", shape, dtype)
        bricks = precision["activation_format"] == "NHCWB16"
        column = BRICK_CHANNELS * dtype.itemsize if bricks else self.stride(f"{name}_STRIDE_X")
        strides = (0, self.stride(f"{name}_STRIDE_Y"), column, dtype.itemsize)
        tiles = self._tiles(name, shape, precision.get("activation_storage") == "TILE3X1")
        brick_stride = self.stride(f"{name}_STRIDE_C") if bricks else None
        wraps = tiles if len(tiles) > 1 else ()
        view = View(self.region(name), tiles[0].base, shape, dtype, strides, brick_stride, wraps)
        return self.inside(view, *(f"{name}_BASE{tile}" for tile in range(4 if wraps else 1)))

    def buffer(self, name: str, shape: Shape, dtype: DType) -> View:
        """An array inside the NPU that has no address."""
        limits.check_shape(name, shape)
        size = math.prod(shape) * dtype.itemsize
        region = self.buffers.setdefault((name, size), Region(name, Memory.TABLE, size))
        return View.dense(region, 0, shape, dtype)

    def inside(self, view: View, *bases: str) -> View:
        """The view, once it is known to lie within its region. `bases` are the registers that point to it."""
        for piece in view.pieces:
            low, high = piece.bounds(view.dtype.itemsize)
            if low < 0 or high > view.region.size:
                setters = " or ".join(map(self._origin, bases))
                raise RuleError(
                    f"it addresses bytes {low:#x} to {high:#x}, outside {view.region.name}, which has "
                    f"{view.region.size:#x}; the address is from {setters}"
                )
        return view

    def _origin(self, name: str) -> str:
        offset = self._set_at.get(name)
        return (
            f"{name}, which was never set" if offset is None else f"{_PREFIX}{name} at offset {offset:#08x}"
        )

    def _tiles(self, name: str, shape: Shape, stacked: bool) -> tuple[Wrap, ...]:
        _, height, width, depth = shape
        left, right = (min(self.count(f"{name}_HEIGHT{side}"), height) for side in (0, 1))
        split = min(self.count(f"{name}_WIDTH0"), width)
        if stacked:
            third = min(left + right, height)
            boxes = [(0, left, 0, width), (left, third, 0, width), (third, height, 0, width)]
        else:
            boxes = [(0, left, 0, split), (0, right, split, width)]
            boxes += [(left, height, 0, split), (right, height, split, width)]
        return tuple(
            Wrap((0, top, first, 0), (1, bottom - top, end - first, depth), self.value(f"{name}_BASE{tile}"))
            for tile, (top, bottom, first, end) in enumerate(boxes)
            if top < bottom and first < end
        )
