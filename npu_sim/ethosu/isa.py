"""The commands of each Ethos-U family, with their fields under the names that Arm's tools print.

A command's code is the low half of its first word. Its value is the high half (the parameter, bits
0 to 15), followed by the payload word (bits 16 to 47) if the code announces one.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from npu_sim.ethosu.configuration import Family
from npu_sim.ir import require

HAS_PAYLOAD = 0x4000


@dataclass(frozen=True)
class BitField:
    name: str
    low: int
    bits: int

    def read(self, value: int) -> int | str:
        return self._bits_of(value)

    def show(self, value: int) -> str:
        return str(self.read(value))

    def _bits_of(self, value: int) -> int:
        return (value >> self.low) & ((1 << self.bits) - 1)


@dataclass(frozen=True)
class Signed(BitField):
    def read(self, value: int) -> int:
        return signed(self._bits_of(value), self.bits)


@dataclass(frozen=True)
class Address(BitField):
    """The payload, with bits 32 to 39 from the parameter."""

    def read(self, value: int) -> int:
        return self._bits_of(value) | (value & 0xFF) << 32

    def show(self, value: int) -> str:
        return hex(self.read(value))


@dataclass(frozen=True)
class EnumField(BitField):
    kind: str
    choices: Mapping[int, str]

    def read(self, value: int) -> str:
        number = self._bits_of(value)
        require(number in self.choices, f"{self.name} has the reserved value {number}")
        return self.choices[number]

    def show(self, value: int) -> str:
        return f"{self.kind.upper()}_{self.read(value)}"


@dataclass(frozen=True, eq=False)
class CommandSpec:
    name: str
    fields: tuple[BitField, ...]


def signed(value: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def _choice(name: str, low: int, bits: int, names: str, kind: str = "", **numbered: int) -> EnumField:
    """`names` count from 0. `kind` is the name of the enumeration, if it is not the field's."""
    choices = dict(enumerate(names.split())) | {number: choice for choice, number in numbered.items()}
    return EnumField(name, low, bits, kind or name, choices)


def _op(name: str, *fields: BitField) -> CommandSpec:
    return CommandSpec(f"NPU_OP_{name}", fields)


def _set(name: str, *fields: BitField) -> CommandSpec:
    return CommandSpec(f"NPU_SET_{name}", fields)


def _number(name: str, field: str, bits: int = 16) -> CommandSpec:
    return _set(name, BitField(field, 0, bits))


def _addresses(first: int, *names: str) -> dict[int, CommandSpec]:
    return {first + step: _set(name, Address("addr", 16, 32)) for step, name in enumerate(names)}


def _byte_range(first: int, name: str, length_bits: int) -> dict[int, CommandSpec]:
    length = _set(f"{name}_LENGTH", BitField("length", 16, length_bits))
    return _addresses(first, f"{name}_BASE") | {first + 1: length}


def _feature_map(name: str, first: int, first_address: int) -> dict[int, CommandSpec]:
    addresses = ("BASE0", "BASE1", "BASE2", "BASE3", "STRIDE_X", "STRIDE_Y", "STRIDE_C")
    return {
        first + 0xA: _number(f"{name}_WIDTH0_M1", "width_m1"),
        first + 0xB: _number(f"{name}_HEIGHT0_M1", "height_m1"),
        first + 0xC: _number(f"{name}_HEIGHT1_M1", "height_m1"),
        first + 0xF: _number(f"{name}_REGION", "region", 3),
    } | _addresses(first_address, *(f"{name}_{register}" for register in addresses))


def _precision(size_bit: int) -> tuple[BitField, ...]:
    return (
        _choice("activation_type", 0, 1, "UNSIGNED SIGNED"),
        _choice("activation_precision", size_bit, 2, "B8 B16 B32 B64"),
        _choice("activation_format", 6, 2, "NHWC NHCWB16"),
    )


def _switch(name: str, bit: int) -> EnumField:
    return _choice(name, bit, 1, "DISABLE ENABLE", "broadcast_mode")


def _u85_scale(name: str, rounding: EnumField) -> CommandSpec:
    return _set(name, BitField("shift", 0, 6), BitField("dbl_rnd", 6, 5), rounding, BitField("scale", 16, 31))


_POOLS = "MAX AVERAGE REDUCE_SUM"
_ELEMENTWISE = "MUL ADD SUB MIN MAX LRELU ABS CLZ SHR SHL"
_SCALE_MODE = _choice("scale_mode", 8, 1, "PER_CHANNEL GLOBAL", "ofm_scale_mode")
_DMA_REGION = (BitField("region", 0, 3), _choice("region_mode", 8, 1, "EXTERNAL INTERNAL", "dma_region_mode"))
_DMA_STRIDES = _choice("stride_mode", 9, 2, "D1 D2 D3", "dma_stride_mode")

_SHARED = {
    0x000: _op("STOP", BitField("mask", 0, 16)),
    0x001: _op("IRQ", BitField("mask", 0, 16)),
    0x003: _op("DEPTHWISE"),
    0x010: _op("DMA_START"),
    0x013: _op("PMU_MASK", BitField("enable", 0, 1)),
    0x100: _number("IFM_PAD_TOP", "pad", 7),
    0x101: _number("IFM_PAD_LEFT", "pad", 7),
    0x102: _number("IFM_PAD_RIGHT", "pad", 8),
    0x103: _number("IFM_PAD_BOTTOM", "pad", 8),
    0x104: _number("IFM_DEPTH_M1", "depth_m1"),
    0x107: _set("IFM_UPSCALE", _choice("mode", 0, 2, "NONE NEAREST ZEROS", "ifm_upscale_mode")),
    0x109: _number("IFM_ZERO_POINT", "zero_point"),
    0x111: _number("OFM_WIDTH_M1", "width_m1"),
    0x112: _number("OFM_HEIGHT_M1", "height_m1"),
    0x113: _number("OFM_DEPTH_M1", "depth_m1"),
    0x118: _number("OFM_ZERO_POINT", "zero_point"),
    0x120: _number("KERNEL_WIDTH_M1", "width_m1"),
    0x121: _number("KERNEL_HEIGHT_M1", "height_m1"),
    0x122: _set(
        "KERNEL_STRIDE",
        BitField("stride_x_lsb", 0, 1),
        BitField("stride_y_lsb", 1, 1),
        _choice("weight_order", 2, 1, "DEPTH_FIRST PART_KERNEL_FIRST"),
        _choice("dilation_x", 3, 1, "NONE X2", "kernel_dilation"),
        _choice("dilation_y", 4, 1, "NONE X2", "kernel_dilation"),
        _choice("decomposition", 5, 1, "D8X8 D4X4", "kernel_decomposition"),
        BitField("stride_x_msb", 6, 1),
        BitField("stride_y_msb", 9, 1),
    ),
    0x126: _number("ACTIVATION_MIN", "clip_boundary"),
    0x127: _number("ACTIVATION_MAX", "clip_boundary"),
    0x128: _number("WEIGHT_REGION", "region", 3),
    0x129: _number("SCALE_REGION", "region", 3),
    0x132: _number("DMA0_SIZE0", "size"),
    0x133: _number("DMA0_SIZE1", "size"),
    0x189: _number("IFM2_ZERO_POINT", "zero_point"),
    **_feature_map("IFM", 0x100, 0x4000),
    **_feature_map("OFM", 0x110, 0x4010),
    **_feature_map("IFM2", 0x180, 0x4080),
    **_byte_range(0x4020, "WEIGHT", 32),
    **_byte_range(0x4022, "SCALE", 20),
    **_addresses(0x4030, "DMA0_SRC", "DMA0_DST", "DMA0_LEN"),
    **_byte_range(0x4090, "WEIGHT1", 32),
}

_U55_ROUNDING = _choice("round_mode", 14, 2, "DBL TRUNCATE NATURAL")
_U55 = _SHARED | {
    0x002: _op("CONV"),
    0x005: _op("POOL", _choice("pooling_mode", 0, 3, _POOLS)),
    0x006: _op("ELEMENTWISE", _choice("elementwise_mode", 0, 6, _ELEMENTWISE)),
    0x011: _op("DMA_WAIT", BitField("k", 0, 1)),
    0x012: _op("KERNEL_WAIT", BitField("n", 0, 2)),
    0x105: _set(
        "IFM_PRECISION",
        *_precision(2),
        _choice("scale_mode", 8, 2, "OPA_OPB_16 OPA_32 OPB_32", "ifm_scale_mode"),
        _U55_ROUNDING,
    ),
    0x10D: _number("IFM_IB_END", "ib_end", 6),
    0x114: _set("OFM_PRECISION", *_precision(1), _SCALE_MODE, _U55_ROUNDING),
    0x115: _number("OFM_BLK_WIDTH_M1", "width_m1", 6),
    0x116: _number("OFM_BLK_HEIGHT_M1", "height_m1", 5),
    0x117: _number("OFM_BLK_DEPTH_M1", "depth_m1", 7),
    0x123: _set("PARALLEL_MODE", _choice("parallel_mode", 0, 1, "SINGLE_CORE DUAL_CORE_DEPTH")),
    0x124: _set("ACC_FORMAT", _choice("acc_format", 0, 2, "I32 I40 F16")),
    0x125: _set(
        "ACTIVATION",
        EnumField(
            "activation_function", 0, 5, "activation_function",
            {0: "RELU", 3: "TANH", 4: "SIGMOID"} | {16 + slot: f"TABLE_{slot}" for slot in range(8)},
        ),
        _choice("activation_clip_range", 12, 3, "OFM_PRECISION", FORCE_UINT8=2, FORCE_INT8=3, FORCE_INT16=5),
    ),
    0x12D: _number("AB_START", "ab_start", 6),
    0x12F: _number("BLOCKDEP", "blockdep", 2),
    0x130: _set("DMA0_SRC_REGION", *_DMA_REGION, _DMA_STRIDES),
    0x131: _set("DMA0_DST_REGION", *_DMA_REGION, _DMA_STRIDES),
    0x180: _set(
        "IFM2_BROADCAST",
        _switch("broadcast_h", 0),
        _switch("broadcast_w", 1),
        _switch("broadcast_c", 2),
        _choice("operand_order", 6, 1, "ORDER_B ORDER_A", "ifm2_operand_order"),
        _switch("broadcast_constant", 7),
    ),
    0x181: _number("IFM2_SCALAR", "scalar"),
    0x185: _set("IFM2_PRECISION", *_precision(2)),
    0x18D: _number("IFM2_IB_START", "ib_start", 6),
    0x4024: _set("OFM_SCALE", BitField("shift", 0, 6), BitField("scale", 16, 32)),
    0x4025: _set("OPA_SCALE", BitField("shift", 0, 6), BitField("scale", 16, 32)),
    0x4026: _set("OPB_SCALE", BitField("scale", 16, 16)),
    **_addresses(0x4033, "DMA0_SKIP0", "DMA0_SKIP1"),
    **_byte_range(0x4092, "SCALE1", 20),
}  # fmt: skip

_STORAGE = _choice("activation_storage", 14, 2, "TILE2X2 TILE3X1 CHAINED NONE")
_BROADCAST = _choice("broadcast_mode", 0, 4, "NONE H W HW C CH CW CWH SCALAR")
_INDEXED = _choice("idx_mode", 11, 1, "DISABLED ENABLED", "dma_idx_mode")
_IFM_ROUNDING = _choice("round_mode", 13, 1, "DOUBLE_SYMMETRIC NATURAL", "round_mode_ifm")
_OFM_ROUNDINGS = "DOUBLE_SYMMETRIC NATURAL DOUBLE_ASYMMETRIC SYMMETRIC TRUNCATE_TO_ZERO TRUNCATE_TO_LOWER"
_RESIZE_STEP = (
    BitField("one_step_int", 0, 4),
    BitField("blk_step_int", 4, 11),
    BitField("one_step_mod", 16, 11),
    BitField("blk_step_mod", 32, 11),
)
_U85 = _SHARED | {
    0x002: _op("CONV", BitField("weights_ifm2", 0, 1)),
    0x005: _op("POOL", _choice("pooling_mode", 0, 3, f"{_POOLS} SUM NONE MIN ARGMAX_X ARGMAX_Y")),
    0x006: _op(
        "ELEMENTWISE",
        _choice(
            "elementwise_mode", 0, 6, f"{_ELEMENTWISE} LSR DIV",
            CMP_EQ=16, CMP_NE=17, CMP_GE=18, CMP_GT=19, AND=33, OR=34, XOR=35, NOT=36, AND_NOT=42,
        ),
    ),
    0x007: _op("RESIZE", _choice("resize_mode", 0, 2, "BILINEAR REPLICATE NEAREST")),
    0x011: _op("DMA_WAIT", BitField("k", 0, 2)),
    0x012: _op("KERNEL_WAIT", BitField("n", 0, 1)),
    0x105: _set("IFM_PRECISION", *_precision(2), _STORAGE),
    0x108: _set("IFM_BROADCAST", _BROADCAST),
    0x114: _set(
        "OFM_PRECISION",
        *_precision(1),
        _SCALE_MODE,
        _choice("activation_reverse", 9, 2, "NONE H W C"),
        _choice("activation_transpose", 11, 3, "HWC WHC HCW WCH", CHW=6, CWH=7),
        _STORAGE,
    ),
    0x115: _number("OFM_BLK_WIDTH_M1", "width_m1", 7),
    0x116: _number("OFM_BLK_HEIGHT_M1", "height_m1", 7),
    0x117: _number("OFM_BLK_DEPTH_M1", "depth_m1", 10),
    0x124: _set(
        "ACC_FORMAT",
        _choice("acc_format", 0, 2, "I32 I48"),
        _choice("acc_input", 4, 2, "RESET KEEP IFM2"),
        _choice("acc_output", 6, 1, "ENABLE DISABLE"),
        _choice("microblock", 8, 3, "U1X1 U1X2 U1X4 U2X2 U2X4 U4X4"),
    ),
    0x125: _set(
        "ACTIVATION",
        _choice(
            "activation_function", 0, 5, "LUT_NONE LUT_U8_U8",
            LUT_S8_S8=4, LUT_S8_S16=5, LUT_S8_S32=7, LUT_S16_S16=8, LUT_S16_S32=9,
            LUT_TANH=10, LUT_SIGMOID=11,
        ),
        BitField("table", 5, 3),
        _choice("activation_clip_range", 12, 1, "B16 NONE"),
    ),
    0x12A: _number("RESIZE_X_SCALE_N_M1", "resize_x_scale_n_m1", 11),
    0x12B: _number("RESIZE_Y_SCALE_N_M1", "resize_y_scale_n_m1", 11),
    0x12C: _set("RESIZE_X_OFFSET", Signed("resize_x_offset", 0, 12)),
    0x12D: _set("RESIZE_Y_OFFSET", Signed("resize_y_offset", 0, 12)),
    0x12E: _set(
        "WEIGHT_FORMAT",
        _choice("weight_format", 0, 1, "SWD FWD"),
        _choice("weight_sparsity", 4, 1, "NONE SPARSE_2_4"),
    ),
    0x12F: _number("BLOCKDEP", "blockdep", 3),
    0x130: _set("DMA0_SRC_REGION", *_DMA_REGION, _DMA_STRIDES, _INDEXED),
    0x131: _set("DMA0_DST_REGION", *_DMA_REGION, _INDEXED),
    0x134: _number("DMA0_IDX_REGION", "region", 3),
    0x180: _set("IFM2_BROADCAST", _BROADCAST),
    0x185: _set("IFM2_PRECISION", *_precision(2), _STORAGE),
    0x4024: _u85_scale("OFM_SCALE", _choice("round_mode", 13, 3, _OFM_ROUNDINGS, "round_mode_ofm")),
    0x4025: _u85_scale("IFM_SCALE", _IFM_ROUNDING),
    0x4026: _u85_scale("IFM2_SCALE", _IFM_ROUNDING),
    0x4027: _set("OP_SCALAR", Signed("scalar", 16, 32)),
    **_addresses(0x4033, "DMA0_SRC_STRIDE0", "DMA0_SRC_STRIDE1", "DMA0_DST_STRIDE0", "DMA0_DST_STRIDE1"),
    **_addresses(0x4037, "DMA0_IDX"),
    0x4038: _set("DMA0_IDX_MAX", BitField("idx_max", 16, 31)),
    **_addresses(0x4039, "DMA0_IDX_SKIP1"),
    **_byte_range(0x4092, "WEIGHT2", 32),
    **_byte_range(0x4094, "WEIGHT3", 32),
    0x4096: _set("RESIZE_X_STEP", *_RESIZE_STEP),
    0x4097: _set("RESIZE_Y_STEP", *_RESIZE_STEP),
    0x4100: _op("BRANCH", _choice("branch_cond", 0, 1, "ALWAYS RF_TRUE"), BitField("branch_target", 16, 32)),
}  # fmt: skip

OPCODES: dict[Family, dict[int, CommandSpec]] = {Family.U55: _U55, Family.U65: _U55, Family.U85: _U85}
