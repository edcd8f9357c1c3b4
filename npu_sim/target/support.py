"""A target's `[support]` table: what its NPU can run. Anything else goes to the host CPU."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt

from npu_sim.ir import ops

TypeName = Literal[
    "bool", "int4", "int8", "uint8", "int16", "uint16", "int32", "int48", "int64", "fp16", "fp32"
]


def _known_operators(names: tuple[str, ...] | str) -> tuple[str, ...] | str:
    known = {getattr(getattr(ops, class_name), "name", None) for class_name in ops.__all__}
    if unknown := [name for name in names if names != "all" and name not in known]:
        raise ValueError(f"there is no operator named {', '.join(unknown)}")
    return names


OperatorNames = Annotated[tuple[str, ...] | Literal["all"], AfterValidator(_known_operators)]


class Support(BaseModel):
    """A limit that is left out does not apply."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    types: tuple[TypeName, ...]
    """The element types that the NPU reads and writes in memory."""
    operators: OperatorNames = "all"
    """By their TOSA names."""
    variable_weights: bool = True
    """Whether a convolution's weights and bias may be computed at run time."""
    max_stride: PositiveInt | None = None
    max_kernel_height: PositiveInt | None = None
    """Of a convolution, after dilation."""
    max_kernel_elements: PositiveInt | None = None
    max_extent: PositiveInt | None = None
    """The largest height, width or depth of a convolution's or a pool's tensors."""
    bias_bits: int = Field(default=48, ge=32, le=48, multiple_of=8)
    """The width of the bias in a scale record."""
    compressed_weights: bool = False
    table_ram_bytes: int = Field(default=2048, ge=1026)
    kept_sums: int = Field(default=0, ge=0)
    """How many partial sums the accumulators can keep from one operation to the next."""
