"""The table of a format's lowerings, and the one error that lists every layer which cannot be lowered."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Flag, auto
from typing import Any, Generic, NoReturn, TypeVar

from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.ir import RuleError

_Kind = TypeVar("_Kind")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Choice = TypeVar("_Choice")


class Trait(Flag):
    """What a reader must know about an operator before it calls the lowering."""

    NONE = 0
    ELEMENTWISE = auto()
    """A chain of such operators on one quantised tensor can become a lookup table."""
    ORDER_PRESERVING = auto()
    """Quantising the data before the operator gives the same integers as quantising its result."""
    KEEPS_TYPES = auto()
    """The operands must not be promoted to a common type."""
    IN_FP32 = auto()
    """The lowering has several steps, so fp16 operands are widened and only its result is rounded."""


class Registry(dict[_Kind, Callable[..., _Result]], Generic[_Kind, _Result]):
    """Maps each kind of operator to its lowering. Each front end chooses the arguments that it passes."""

    def __init__(self, handled_by_reader: Collection[_Kind] = ()) -> None:
        self._handled_by_reader = handled_by_reader
        self._traits: dict[_Kind, Trait] = {}

    def register(self, *kinds: _Kind, traits: Trait = Trait.NONE) -> Callable[[_Function], _Function]:
        def add(lowering: _Function) -> _Function:
            self.update(dict.fromkeys(kinds, lowering))
            self._traits.update(dict.fromkeys(kinds, traits))
            return lowering

        return add

    def supported(self) -> set[_Kind]:
        """Every kind that has a lowering, and those, such as control flow, that the reader handles itself."""
        return {*self, *self._handled_by_reader}

    def supports(self, kind: _Kind) -> bool:
        return kind in self or kind in self._handled_by_reader

    def require_supported(self, kind: _Kind) -> None:
        if not self.supports(kind):
            refuse("this operator is not supported")

    def has_trait(self, kind: _Kind, trait: Trait) -> bool:
        return trait in self._traits.get(kind, Trait.NONE)


def import_lowerings(package: str) -> None:
    """Import every module of a package, so that their decorators fill its format's registry."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


class Refusal(UnsupportedError):
    """A legal use of an operator that cannot be lowered. `Refusals.collecting` adds the layer."""


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


def choice(options: Mapping[Any, _Choice], value: object, role: str) -> _Choice:
    if value not in options:
        refuse(f"{role} must be one of {', '.join(map(str, options))}, not {value!r}")
    return options[value]


class Refusals:
    """Collects a model's refusals, so that the user learns of all of them at once."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}

    def add(self, line: str) -> None:
        self._lines[line] = None

    @contextmanager
    def collecting(self, place: object) -> Iterator[None]:
        """Note a refusal and carry on. Any other failure becomes an error that names `place`."""
        try:
            yield
        except Refusal as refusal:
            self.add(f"{place}: {refusal}")
        except RuleError as broken:
            raise ModelError(f"{place}: {broken}") from None
        # A lowering relies on the types and counts that the format prescribes. A damaged file breaks them.
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as cause:
            raise ModelError(f"{place}: its inputs or attributes are malformed ({cause!r})") from cause

    def raise_if_any(self, heading: str) -> None:
        if self._lines:
            raise UnsupportedError("\n  ".join([f"{heading}:", *self._lines]))
