"""The kinds of value that a target's fields take, and the base class of its tables."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


# The upper limits keep every product of these finite and exact.
NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(ge=1, le=1 << 24), NUMBER]
Size = Annotated[int, Field(ge=1, le=1 << 40), NUMBER]
Rate = Annotated[float, Field(ge=0.001, le=1_000_000), NUMBER]
Duration = Annotated[float, Field(ge=0, le=1_000_000_000), NUMBER]
Box = tuple[Count, Count, Count]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
