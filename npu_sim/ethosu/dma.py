"""DMA transfers: runs of bytes, in up to two more dimensions."""

from npu_sim import limits
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.registers import Registers
from npu_sim.ir import DType, Layer, Shape
from npu_sim.machine.memory import View, dense_strides
from npu_sim.machine.program import Dma

_SIDES = ("SRC", "DST")


def decode_dma(registers: Registers, layer: Layer) -> Dma:
    modes = [registers[f"DMA0_{side}_REGION"].get("stride_mode", "D1") for side in _SIDES]
    outer = [registers.value(f"DMA0_SIZE{level}") for level in range(int(max(modes)[1]) - 1)]
    shape = (*reversed(outer), registers.value("DMA0_LEN"))
    limits.check_shape("the DMA", shape)
    return Dma(layer, *(registers.inside(_view(registers, side, shape), f"DMA0_{side}") for side in _SIDES))


def is_indexed(registers: Registers) -> bool:
    return any(registers[f"DMA0_{side}_REGION"].get("idx_mode") == "ENABLED" for side in _SIDES)


def _view(registers: Registers, side: str, shape: Shape) -> View:
    name = f"DMA0_{side}"
    fields, levels = registers[f"{name}_REGION"], range(len(shape) - 2, -1, -1)
    strides = dense_strides(shape, 1)[:-1]
    if registers.configuration.family is Family.U85:
        strides = tuple(registers.stride(f"{name}_STRIDE{level}") for level in levels)
        if fields["idx_mode"] == "ENABLED" and strides:
            strides = (*strides[:-1], 0)  # Which rows are meant depends on the data.
    elif fields["stride_mode"] != "D1":
        skips = (registers.stride(f"DMA0_SKIP{level}") for level in levels)
        strides = tuple(dense + skip for dense, skip in zip(strides, skips, strict=True))
    return View(registers.region(name), registers.value(name), shape, DType.UINT8, (*strides, 1))
