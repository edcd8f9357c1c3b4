"""Turns pydantic's validation errors into messages that name the field, the rule and the value."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError

from npu_sim.target.schema import Target

_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_MOST_SHOWN = 5


def describe(error: ValidationError) -> str:
    # A misspelt field also leaves the right one missing; the misspelling is the cause.
    faults = sorted(error.errors(), key=lambda fault: fault["type"] not in _UNKNOWN)
    return "; ".join(_message(fault) for fault in faults[:_MOST_SHOWN])


def suggestion(wrong: str, names: Iterable[str]) -> str:
    """The end of a sentence about an unknown name."""
    nearest = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0.5)
    return f"; did you mean '{nearest[0]}'?" if nearest else "."


def field_names() -> list[str]:
    """Every dotted name that a target file may hold, tables included."""
    schema = Target.model_json_schema()
    return ["extends", *_names_in(schema, schema["$defs"], "")]


def _names_in(table: dict[str, Any], definitions: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, field in table.get("properties", {}).items():
        yield prefix + name
        for choice in field.get("anyOf", field.get("allOf", [field])):
            if "$ref" in choice:
                inner = definitions[choice["$ref"].rpartition("/")[2]]
                yield from _names_in(inner, definitions, f"{prefix}{name}.")


def _message(fault: Any) -> str:
    # Pydantic puts the members of a union, such as literal['all'], into the location too.
    name = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
    value = fault["input"]
    if fault["type"] in _UNKNOWN:
        while isinstance(value, dict) and value:
            key, value = next(iter(value.items()))
            name += f".{key}"
        known = field_names()
        misplaced = [field for field in known if field.endswith(f".{name}")]
        return f"there is no field '{name}'{suggestion(name, misplaced or known)}"
    if fault["type"] == "missing":
        return f"{name} is missing"
    rule = fault["msg"].removeprefix("Value error, ")
    rule = rule[0].lower() + rule[1:]
    if not name:
        return rule
    return f"{name}: {rule}" if isinstance(value, dict) else f"{name} is {value!r}: {rule}"
