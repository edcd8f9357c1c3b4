"""Writes a target as a TOML file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomlkit

from npu_sim import files
from npu_sim.target.loader import builtin_names, dotted, load_target
from npu_sim.target.schema import Target


def save_target(target: Target, path: Path, base: str = "", fitted: Collection[str] = ()) -> None:
    """If `base` names a built-in target, the file extends it. Otherwise it holds every field."""
    fields, inherited = target.model_dump(mode="json", exclude={"name", "version"}), {}
    document: dict[str, Any] = {"version": target.version}
    if base in builtin_names():
        inherited = dict(dotted(load_target(base).model_dump(mode="json")))
        document["extends"] = base
    for name, value in dotted(fields):
        if name in fitted or name not in inherited or value != inherited[name]:
            *tables, key = name.split(".")
            table = document
            for each in tables:
                table = table.setdefault(each, {})
            table[key] = _item(value).comment("fitted") if name in fitted else _item(value)
    files.write_file(path, tomlkit.dumps(document))


def setting_lines(target: Target) -> list[str]:
    """Every field under its dotted name, as `--set` and a target file take it."""
    return [f"{name} = {_item(value).as_string()}" for name, value in dotted(target.model_dump(mode="json"))]


def _item(value: Any) -> tomlkit.items.Item:
    """TOML has no null, so the loader reads "none" as one."""
    return tomlkit.item("none" if value is None else value)
