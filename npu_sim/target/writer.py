"""Writes a target as a TOML file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from npu_sim import files
from npu_sim.target.loader import builtin_names, dotted, load_target
from npu_sim.target.schema import Target


def save_target(target: Target, path: Path, base: str = "", fitted: Collection[str] = ()) -> None:
    """If `base` names a built-in target, the file extends it. Otherwise it holds every field."""
    fields, inherited = target.model_dump(mode="json", exclude={"name", "version"}), {}
    lines = [f"version = {target.version}"]
    if base in builtin_names():
        inherited = load_target(base).model_dump(mode="json")
        lines.append(f"extends = {_literal(base)}")
    files.write_file(path, "\n".join([*lines, *table_lines("", fields, inherited, fitted)]) + "\n")


def setting_lines(target: Target) -> list[str]:
    """Every field under its dotted name, as `--set` and a target file take it."""
    return [f"{name} = {_literal(value)}" for name, value in dotted(target.model_dump(mode="json"))]


def table_lines(
    name: str, fields: dict[str, Any], inherited: dict[str, Any], fitted: Collection[str] = ()
) -> Iterator[str]:
    """The fields that are fitted or differ from those inherited, then the tables within."""
    prefix = f"{name}." if name else ""
    own = [
        f"{key} = {_literal(value)}{'  # fitted' * (prefix + key in fitted)}"
        for key, value in fields.items()
        if not isinstance(value, dict)
        and (key not in inherited or value != inherited[key] or prefix + key in fitted)
    ]
    if own and name:
        yield from ("", f"[{name}]")
    yield from own
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from table_lines(prefix + key, value, inherited.get(key) or {}, fitted)


def _literal(value: Any) -> str:
    """JSON's numbers, strings and arrays are TOML's too, but for one control character."""
    return json.dumps("none" if value is None else value, ensure_ascii=False).replace("\x7f", "\\u007f")
