"""What a user can narrow about random layers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError

from npu_sim.errors import InputError
from npu_sim.vectors.random_layers.spec import Kind
from npu_sim.vectors.random_layers.values import Description

InputType = Literal["int8", "int16", "fp16", "fp32"]


def _split(value: Any) -> Any:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


_LISTED = BeforeValidator(_split)


class LayerConstraints(Description):
    """The target's own limits hold as well. What is left out is not narrowed."""

    kinds: Annotated[tuple[Kind, ...], _LISTED, Field(min_length=1)] | None = None
    types: Annotated[tuple[InputType, ...], _LISTED, Field(min_length=1)] | None = None
    """Of the input."""
    steps: Annotated[tuple[str, ...], _LISTED] | None = None
    """Among "clamp", "table" and the names of stages. What narrows a result for memory is always there."""
    max_batch: PositiveInt = 3
    max_size: PositiveInt = 40
    """The input's rows, and its columns."""
    max_channels: PositiveInt = 1024
    max_kernel: PositiveInt = 7
    max_stride: PositiveInt = 16
    max_dilation: PositiveInt = 4
    max_pad: NonNegativeInt = 8
    max_products: PositiveInt = 20_000
    """The output's values times the terms of each, which is about the time that a simulator takes."""
    max_tiles: PositiveInt = 12
    zero_points: bool = True


def constraints_from(given: LayerConstraints | Mapping[str, Any] | None) -> LayerConstraints:
    """A value may be text, as typed on a command line."""
    try:
        return LayerConstraints.model_validate(given or {})
    except ValidationError as cause:
        first = cause.errors()[0]
        name = first["loc"][0] if first["loc"] else "constraints"
        if first["type"] == "extra_forbidden":
            known = ", ".join(LayerConstraints.model_fields)
            raise InputError(f"there is no constraint '{name}', only: {known}") from None
        raise InputError(f"constraint '{name}' cannot be {first['input']!r}: {first['msg']}") from None
