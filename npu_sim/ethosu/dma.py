"""DMA transfers: runs of bytes, in up to two more dimensions, whose rows an index list may choose."""

from npu_sim import limits
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.registers import Registers
from npu_sim.ethosu.stream import Stream
from npu_sim.ir import DType, Layer, Shape, require
from npu_sim.machine.memory import View, dense_strides
from npu_sim.machine.program import Dma, IndexedDma

_SIDES = ("SRC", "DST")


def decode_dma(registers: Registers, layer: Layer) -> Dma:
    modes = [registers[f"DMA0_{side}_REGION"].get("stride_mode", "D1") for side in _SIDES]
    outer = [registers.value(f"DMA0_SIZE{level}") for level in range(int(max(modes)[1]) - 1)]
    shape = (*reversed(outer), registers.value("DMA0_LEN"))
    limits.check_shape("the DMA", shape)
    gathers, scatters = (registers[f"DMA0_{side}_REGION"].get("idx_mode") == "ENABLED" for side in _SIDES)
    if gathers or scatters:
        require(gathers != scatters, "its source and its destination cannot both be indexed")
        return _indexed(registers, layer, (1, 1, *shape)[-3:], scatters)
    return Dma(layer, *(_view(registers, side, shape) for side in _SIDES))


def indexed_dmas(stream: Stream) -> dict[int, str]:
    """The offset of each DMA that is a "GATHER" or a "SCATTER", and which it is."""
    found: dict[int, str] = {}
    indexed: dict[str, bool] = {}
    for offset, _, _, opcode, fields in stream.instructions:
        if "idx_mode" in fields:
            indexed["GATHER" if "SRC" in opcode.name else "SCATTER"] = fields["idx_mode"] == "ENABLED"
        elif opcode.name == "NPU_OP_DMA_START" and any(indexed.values()):
            found[offset] = "GATHER" if indexed.get("GATHER") else "SCATTER"
    return found


def _indexed(registers: Registers, layer: Layer, shape: Shape, scatters: bool) -> IndexedDma:
    """An int32 index replaces the row number on one side. Vela reads int64 indices by skipping every
    other word: each index is then a plane of one row, and all planes of the table coincide.
    """
    planes, rows, length = shape
    plain_side, table_side = _SIDES if scatters else reversed(_SIDES)
    table_planes = planes if registers.stride(f"DMA0_{table_side}_STRIDE1") else 1
    table = _view(registers, table_side, (table_planes, registers.value("DMA0_IDX_MAX") + 1, length))
    plain = _view(registers, plain_side, shape)
    word = DType.INT32.itemsize
    strides = (word * rows + registers.stride("DMA0_IDX_SKIP1"), word)
    indices = View(registers.region("DMA0_IDX"), registers.value("DMA0_IDX"), shape[:2], DType.INT32, strides)
    source, destination = (plain, table) if scatters else (table, plain)
    return IndexedDma(layer, source, destination, registers.inside(indices, "DMA0_IDX"), scatters)


def _view(registers: Registers, side: str, shape: Shape) -> View:
    name = f"DMA0_{side}"
    levels = range(len(shape) - 2, -1, -1)
    strides = dense_strides(shape, 1)[:-1]
    if registers.configuration.family is Family.U85:
        strides = tuple(registers.stride(f"{name}_STRIDE{level}") for level in levels)
    elif registers[f"{name}_REGION"]["stride_mode"] != "D1":
        skips = (registers.stride(f"DMA0_SKIP{level}") for level in levels)
        strides = tuple(dense + skip for dense, skip in zip(strides, skips, strict=True))
    view = View(registers.region(name), registers.value(name), shape, DType.UINT8, (*strides, 1))
    return registers.inside(view, name)
