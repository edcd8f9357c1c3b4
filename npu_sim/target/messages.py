"""Turns pydantic's validation errors into messages that name the field, the rule and the value."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from npu_sim.errors import TargetError
from npu_sim.target.schema import Target

DIRECTIVES = ("weights_in", "arena_in", "vela.config")
"""The loader acts on these, and the target keeps only the result."""
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_MOST_SHOWN = 12
_NAMED_TABLES = ("engine", "memory", "storage")
_ANY_NAME = "NAME"


def refusal(place: str, faults: Sequence[str]) -> TargetError:
    """One fault to a line, each with its place, as a compiler lists them."""
    lines = [f"{place}: {fault}" for fault in faults[:_MOST_SHOWN]]
    if len(faults) > _MOST_SHOWN:
        lines.append(f"{place}: and {len(faults) - _MOST_SHOWN} more")
    return TargetError("\n".join(lines))


def describe(error: ValidationError, fields: Mapping[str, Any]) -> list[str]:
    """The faults of `fields`, which are the tables that failed to validate."""
    # A misspelt field also leaves the right one missing; the misspelling is the cause.
    faults = sorted(error.errors(), key=lambda fault: fault["type"] not in _UNKNOWN)
    return list(dict.fromkeys(line for fault in faults for line in _message(fault, fields).splitlines()))


def suggestion(wrong: str, names: Iterable[str]) -> str:
    """The end of a sentence about an unknown name."""
    nearest = difflib.get_close_matches(wrong, list(names), n=1, cutoff=0.5)
    return f"; did you mean '{nearest[0]}'?" if nearest else "."


def field_names() -> list[str]:
    """Every dotted name that a target file may hold, tables included. NAME is any engine's or memory's."""
    schema = Target.model_json_schema()
    names = dict.fromkeys(["extends", *DIRECTIVES, *_names_in(schema, schema["$defs"], "", ())])
    return [name for name in names if "datapath.engines" not in name]


def _names_in(
    field: dict[str, Any], definitions: dict[str, Any], prefix: str, outer: tuple[str, ...]
) -> Iterator[str]:
    """The names below one field. `outer` holds the enclosing definitions, since one may refer to itself."""
    if (reference := field.get("$ref")) and reference not in outer:
        inner = definitions[reference.rpartition("/")[2]]
        yield from _names_in(inner, definitions, prefix, (*outer, reference))
    for name, inner in field.get("properties", {}).items():
        yield prefix + name
        yield from _names_in(inner, definitions, f"{prefix}{name}.", outer)
    if isinstance(named := field.get("additionalProperties"), dict):
        yield from _names_in(named, definitions, f"{prefix}{_ANY_NAME}.", outer)
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in field.get(key, ())]
    for choice in filter(None, (*choices, field.get("items"))):
        yield from _names_in(choice, definitions, prefix, outer)


def _known_names(fields: Mapping[str, Any]) -> list[str]:
    """`field_names`, with those of this target's engines and memories in place of NAME."""
    names = []
    for name in field_names():
        tables = fields.get(name.partition(".")[0]) if _ANY_NAME in name else None
        names += [name.replace(_ANY_NAME, each) for each in tables] if isinstance(tables, dict) else [name]
    return names


def _misspelt_table(fault: Any, fields: Mapping[str, Any]) -> str:
    """A misspelt engine or memory reads as a new one that lacks its fields, so suggest the nearest."""
    match fault["loc"]:
        case (str(table), str(name), _) if table in _NAMED_TABLES and fault["input"]:
            others = [other for other in fields[table] if other != name]
            for nearest in difflib.get_close_matches(name, others, n=1, cutoff=0.7):
                return f"; did you mean '{table}.{nearest}.{next(iter(fault['input']))}'?"
    return ""


def _message(fault: Any, fields: Mapping[str, Any]) -> str:
    # Pydantic puts the members of a union, such as literal['all'], into the location too.
    name = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
    value = fault["input"]
    if fault["type"] in _UNKNOWN:
        while isinstance(value, dict) and value:
            key, value = next(iter(value.items()))
            name += f".{key}"
        known = _known_names(fields)
        misplaced = [field for field in known if field.endswith(f".{name}")]
        return f"there is no field '{name}'{suggestion(name, misplaced or known)}"
    if fault["type"] == "missing":
        return f"{name} is missing{_misspelt_table(fault, fields)}"
    rule = fault["msg"].removeprefix("Value error, ")
    rule = rule[0].lower() + rule[1:]
    if not name:
        return rule
    if rule.startswith("datapath."):
        return name + rule.removeprefix("datapath")
    return f"{name}: {rule}" if isinstance(value, dict) else f"{name} is {value!r}: {rule}"
