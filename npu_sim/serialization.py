"""Turns result dataclasses into the dictionaries that their JSON holds."""

from functools import cache
from typing import Any


class Serializable:
    """A dataclass whose JSON holds its fields and its pydantic `computed_field` properties."""

    def to_dict(self) -> dict[str, Any]:
        kind: type = type(self)
        return _adapter(kind).dump_python(self, mode="json", by_alias=True)


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
