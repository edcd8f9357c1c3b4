"""Writes a target as a TOML file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomlkit

from npu_sim import files
from npu_sim.target.energy import COEFFICIENT_TABLES
from npu_sim.target.loader import builtin_names, dotted, load_target
from npu_sim.target.schema import Target


def save_target(target: Target, path: Path, base: str = "", fitted: Collection[str] = ()) -> None:
    """If `base` names a built-in target, the file extends it. Otherwise it holds every field."""
    fields, inherited = _settings(target), {}
    del fields["name"], fields["version"]
    document: dict[str, Any] = {"version": target.version}
    if base in builtin_names():
        parent, document["extends"] = load_target(base), base
        # Energy and area are not inherited from a built-in target, so the file states them in full.
        inherited = _settings(parent.model_copy(update=dict.fromkeys(COEFFICIENT_TABLES)))
        fields |= {f"engine.{name}": None for name in parent.engine if name not in target.engine}
        fields |= {f"memory.{name}": None for name in parent.memories if name not in target.memories}
        fields |= {f"storage.{name}": None for name in parent.storage if name not in target.storage}
        # Without these, the loader would read the rates in the NPU's cycles, and the names as a new choice.
        for name, memory in target.memories.items():
            if memory.clock_mhz:
                inherited.pop(f"memory.{name}.clock_mhz", None)
        if target.vela != parent.vela:
            inherited.pop("vela.ini", None)
    for name, value in fields.items():
        if name in fitted or name not in inherited or value != inherited[name]:
            *tables, key = name.split(".")
            table = document
            for each in tables:
                table = table.setdefault(each, {})
            table[key] = _item(value).comment("fitted") if name in fitted else _item(value)
    files.write_file(path, tomlkit.dumps(document))


def setting_lines(target: Target) -> list[str]:
    """Every field under its dotted name, as `--set` and a target file take it."""
    return [f"{name} = {_item(value).as_string()}" for name, value in _settings(target).items()]


def _settings(target: Target) -> dict[str, Any]:
    """Every dotted field. The tables in a list, such as stages, leave out what has its default."""
    full, brief = (target.model_dump(mode="json", exclude_defaults=each) for each in (False, True))
    return dict(dotted(full)) | {name: value for name, value in dotted(brief) if isinstance(value, list)}


def _item(value: Any) -> tomlkit.items.Item:
    """TOML has no null, so the loader reads "none" as one."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _item(each) for key, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_item, value))
        return array.multiline(any(isinstance(each, dict) for each in value))
    return tomlkit.item("none" if value is None else value)
