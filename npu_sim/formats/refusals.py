"""How a lowering rule declines an operator, so that the reader can list every such layer at once."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from npu_sim.errors import UnsupportedError

_Choice = TypeVar("_Choice")


class Refusal(UnsupportedError):
    """A legal use of an operator that cannot be lowered. The reader adds the layer."""


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


def choice(options: Mapping[Any, _Choice], value: object, role: str) -> _Choice:
    if value not in options:
        refuse(f"{role} must be one of {', '.join(map(str, options))}, not {value!r}")
    return options[value]
