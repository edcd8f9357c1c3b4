"""Finds a target's file, applies `extends` and overrides, and checks the result."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from npu_sim import files, limits
from npu_sim.errors import TargetError
from npu_sim.target import placement, vela
from npu_sim.target.applicability import require_effect, require_effect_in_full
from npu_sim.target.energy import COEFFICIENT_TABLES
from npu_sim.target.host import FORMULA_FIELDS
from npu_sim.target.messages import DIRECTIVES, describe, refusal, suggestion
from npu_sim.target.schema import Target

Fields = dict[str, Any]

_PACKAGED = Path(__file__).parent / "builtin"
BUILTIN_FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "targets"
LIBRARY_FOLDER = BUILTIN_FOLDER / "hosts"

_TEXTS = ("name", "description")
_VELA_CHOICES = ("vela.system_config", "vela.memory_mode")
_CHOICES = (*DIRECTIVES, *_VELA_CHOICES)
# Memory sizes follow JEDEC and the data sheets, in which KB and KiB both mean 1,024 bytes.
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?)\s*(?:([kmg])(?:i?b)?|b)", re.IGNORECASE)


def builtin_names() -> list[str]:
    """The family files, which only serve to be extended, lie in a subfolder and are not listed."""
    return sorted((path.stem for path in BUILTIN_FOLDER.glob("*.toml")), key=files.natural_order)


def load_target(
    name_or_path: str | os.PathLike[str] | Target, overrides: Mapping[str, Any] | None = None
) -> Target:
    """A built-in target, a TOML file or a loaded target, with the dotted fields in `overrides` replaced.

    An override may be text, as typed on a command line: `"4"`, `"true"`, `"64KiB"`, `"none"`.
    """
    if isinstance(name_or_path, Target):
        place, fields = f"target {name_or_path.name}", name_or_path.model_dump(mode="json")
    elif isinstance(name_or_path, str | os.PathLike):
        place, fields = f"target {name_or_path}", _read(locate(name_or_path), ())
    else:
        raise TargetError(f"a target is a name, a path or a Target, not {name_or_path!r}")
    changes = list(dotted(overrides or {}))
    choices = {key: value for key, value in changes if key in _CHOICES}
    # The other changes apply to the memories as they are placed, and so come after the choices.
    for key, value in changes:
        if key.partition(".")[0] == "storage":
            fields = _merged(fields, _nested(key, _typed(key, value)))
    before = fields = _with_choices(fields, choices, Path(), place)
    for key, value in changes:
        if key not in choices and key.partition(".")[0] != "storage":
            fields = _merged(fields, _nested(key, _typed(key, value)))
    require_effect(fields, before, place)
    with _reported(place, fields):
        return Target.model_validate(fields)


@contextmanager
def _reported(place: str, fields: Fields) -> Iterator[None]:
    try:
        yield
    except ValidationError as cause:
        raise refusal(place, describe(cause, fields)) from None
    except TargetError as cause:
        raise TargetError(f"{place}: {cause}") from None


def _with_choices(
    fields: Fields, choices: Fields, folder: Path, place: str, is_builtin: bool = False
) -> Fields:
    """Take up Vela's settings from a file in `folder`, and move the weights and the arena.

    A built-in file states its own memories, so nothing is concluded from its settings.
    """
    for key, value in choices.items():
        if not isinstance(value, str | os.PathLike | None) or value == "":
            raise TargetError(f"{place}: {key} must be a name, not {value!r}")
    choices = {key: os.fspath(value) for key, value in choices.items() if value is not None}
    if not choices:
        return fields
    weights, arena, path = map(choices.get, DIRECTIVES)
    named = {key.partition(".")[2]: choices[key] for key in _VELA_CHOICES if key in choices}
    with _reported(place, fields):
        target = before = Target.model_validate(fields)
        if (path or named) and not target.npu.configuration:
            raise TargetError("Vela's settings apply only to an Ethos-U")
        if path:
            ini = vela.read_ini(Path(path), folder)
            for kind in (vela.SYSTEM, vela.MODE):
                names = vela.names_in(ini, kind)
                if len(names) > 1 and kind.lower() not in named:
                    option = kind.lower().replace("_", "-")
                    raise TargetError(f"{path} needs --{option} to choose among {', '.join(names)}")
                named.setdefault(kind.lower(), names[0] if names else None)
            named["ini"] = ini
        if named:
            target = Target.model_validate(_merged(fields, {"vela": named}))
        if named and not is_builtin:
            # Arm's stock targets stand for no chip, so the settings are all that is known of the user's.
            if target.name == target.npu.configuration:
                target = placement.on_system(target)
            weights = weights or placement.weights_by_mode(target, before.vela)
        if weights or arena:
            target = placement.placed(target, weights, arena)
            target = target if named else placement.with_mode_for(target, before)
        external = target.memory.external
        if arena and external and external.writable and target.vela.memory_of("arena") == "Sram":
            raise TargetError(f"the mode {target.vela.memory_mode} keeps the arena in SRAM, not in {arena}")
    return target.model_dump(mode="json")


def _take_choices(own: Fields) -> Fields:
    """Removes them from a file's own fields. Names beside a saved `vela.ini` are plain fields."""
    table = own.get("vela")
    choices = {key: own.pop(key) for key in DIRECTIVES if key in own}
    if isinstance(table, dict) and "ini" not in table:
        keys = ("config", "system_config", "memory_mode")
        choices |= {f"vela.{key}": table.pop(key) for key in keys if key in table}
    return choices


def _counted_as_in(own: Fields, inherited: Fields) -> Fields:
    """A file's rates count the NPU's cycles unless it names a clock, whatever a built-in memory counts."""
    memories = dict(inherited["memory"]) if "memory" in inherited else {}
    for name, table in own["memory"].items() if isinstance(own.get("memory"), dict) else ():
        has_rates = isinstance(table, dict) and table.keys() & placement.CLOCKED and "clock_mhz" not in table
        if has_rates and (memories.get(name) or {}).get("clock_mhz"):
            memories[name] = placement.on_npu_clock(memories[name], inherited["npu"]["clock_mhz"])
    return inherited | {"memory": memories} if memories else inherited


def locate(name_or_path: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """The file of a built-in target, or else a path from `folder`."""
    name = os.fspath(name_or_path)
    if name in builtin_names():
        return BUILTIN_FOLDER / f"{name}.toml"
    if name.endswith(".toml") or os.path.isfile(folder / name):  # noqa: PTH113 (it never raises)
        return folder / name
    raise TargetError(
        f"there is no target named '{name}'{suggestion(name, builtin_names())} "
        f"Give a TOML file or one of: {', '.join(builtin_names())}"
    )


def _read(path: Path, extending: tuple[Path, ...]) -> Fields:
    try:
        own = tomllib.loads(files.read_text(path, TargetError))
    except (ValueError, RecursionError) as cause:
        raise TargetError(f"{path} is not valid TOML: {cause}") from None
    if path.resolve() in extending or len(extending) > limits.NESTING_DEPTH:
        raise TargetError(f"{path} extends itself, or lies too deep in a chain of `extends`")
    own.setdefault("name", path.stem)
    parent, choices = own.pop("extends", None), _take_choices(own)
    if parent is None:
        fields = _merged({}, own)
        if not _is_builtin(path):
            builtins = (_read(locate(name), ()) for name in builtin_names())
            require_effect_in_full(fields, builtins, f"target {path}")
        return _with_overhead_recorded(_with_choices(fields, choices, path.parent, f"target {path}"), own)
    if not isinstance(parent, str):
        raise TargetError(f"{path}: extends must be a target's name or a path, not {parent!r}")
    parent_path = locate(parent, path.parent)
    inherited = _read(parent_path, (*extending, path.resolve()))
    for table in COEFFICIENT_TABLES:
        if own.get(table) == "inherit":
            if not inherited.get(table):
                raise TargetError(f'{path}: {table} is "inherit", but {parent} has no [{table}] table')
            del own[table]
        elif table not in own and _is_builtin(parent_path):
            # A built-in target's process says nothing of another chip, so a file must ask for its figures.
            inherited.pop(table, None)
    if "storage" in own:
        inherited = _merged(inherited, {"storage": own.pop("storage")})
    inherited = _with_choices(inherited, choices, path.parent, f"target {path}", _is_builtin(path))
    if _is_builtin(parent_path):
        inherited = _counted_as_in(own, inherited)
    fields = _merged(inherited, own)
    require_effect(fields, inherited, f"target {path}")
    return _with_overhead_recorded(fields, own)


def _is_builtin(path: Path) -> bool:
    return path.resolve().is_relative_to(BUILTIN_FOLDER.resolve())


def _with_overhead_recorded(fields: Fields, own: Fields) -> Fields:
    """Append the file's driver overhead to a fingerprint that is a bare checksum, as `fingerprint` does.

    The `[validation]` table holds only for that overhead, so a later change to it must show.
    """
    match own.get("validation"), fields.get("host"):
        case {"fingerprint": str(checksum)}, dict(host) if ":" not in checksum:
            with suppress(TypeError, ValueError, OverflowError):  # The schema reports a bad overhead.
                overhead = float(host.get("driver_overhead_us", 0))
                return _merged(fields, {"validation": {"fingerprint": f"{checksum}:{overhead:g}"}})
    return fields


def _merged(base: Fields, changes: Fields) -> Fields:
    """TOML has no null, so "none" removes an inherited field."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and (entries := _named_entries(base.get(key))):
            # A list of named tables, such as a datapath's stages, is changed by name and keeps its order.
            changed = _merged(entries, value).items()
            merged[key] = [_with_name(name, entry) for name, entry in changed if entry is not None]
        elif isinstance(value, list | tuple):
            merged[key] = [_merged({}, each) if isinstance(each, dict) else each for each in value]
        elif isinstance(value, dict):
            merge = _merged_host if key == "host" else _merged
            merged[key] = merge(base[key] if isinstance(base.get(key), dict) else {}, value)
        elif key.endswith("_bytes") and isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
            merged[key] = float(size[1]) * _UNITS[(size[2] or "").lower()]
        else:
            merged[key] = None if isinstance(value, str) and value == "none" and key not in _TEXTS else value
    return merged


def _merged_host(base: Fields, changes: Fields) -> Fields:
    """`kernels` may name a library. A field of the one formula selects that, in place of an inherited one."""
    kernels = changes.get("kernels")
    if isinstance(kernels, str) and kernels != "none":
        kernels = {"extends": kernels}
    if isinstance(kernels, dict) and "extends" in kernels:
        return _merged({**base, "kernels": None}, {**changes, "kernels": _with_library(kernels)})
    if kernels is None and changes.keys() & FORMULA_FIELDS:
        base = {**base, "kernels": None}
    return _merged(base, changes)


def _with_library(kernels: Fields) -> Fields:
    """The rates of the built-in library that `kernels` extends, with its own over them."""
    own = dict(kernels)
    if (name := own.pop("extends", None)) is None:
        return own
    libraries = {path.stem: path for path in sorted(LIBRARY_FOLDER.glob("*.toml"))}
    if str(name) not in libraries:
        raise TargetError(f"host.kernels: there is no library named '{name}', only {', '.join(libraries)}")
    return _merged(_with_library(tomllib.loads(files.read_text(libraries[name], TargetError))), own)


def _named_entries(value: Any) -> Fields:
    is_named = isinstance(value, list) and all(
        isinstance(each, dict) and isinstance(each.get("name"), str) for each in value
    )
    return {each["name"]: each for each in value} if is_named else {}


def _with_name(name: str, entry: Any) -> Any:
    return {"name": name, **entry} if isinstance(entry, dict) else entry


def dotted(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested tables, with its dotted name."""
    if not isinstance(overrides, Mapping):
        raise TargetError(f"overrides must map dotted field names to values, not {overrides!r}")
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".strip(), value


def _nested(key: str, value: Any) -> Fields:
    for part in reversed(key.split(".", limits.NESTING_DEPTH)):
        value = {part: value}
    return value


def _typed(key: str, value: Any) -> Any:
    if not isinstance(value, str) or key in (*_TEXTS, "vela.ini"):
        return value
    try:
        return tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return value.strip()
