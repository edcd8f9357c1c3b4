"""Caches for the inner loops of the planner and the timing model, where the standard ones cost too much."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_OBJECTS_KEPT = 16

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock, which Python 3.12 dropped too."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


class IdentityCache(Generic[_Key, _Value]):
    """Memoises a function of one immutable object that is slow to hash, such as a target."""

    def __init__(self, function: Callable[[_Key], _Value]) -> None:
        self._by_value = functools.lru_cache(_OBJECTS_KEPT)(function)
        self._known: dict[int, tuple[_Value, _Key]] = {}
        """Each entry keeps its object alive, so that no other can take its identity."""

    def __call__(self, key: _Key) -> _Value:
        if (entry := self._known.get(id(key))) is None:
            if len(self._known) >= _OBJECTS_KEPT:
                self._known.clear()
            entry = self._known[id(key)] = self._by_value(key), key
        return entry[0]

    def cache_clear(self) -> None:
        self._by_value.cache_clear()
        self._known.clear()
