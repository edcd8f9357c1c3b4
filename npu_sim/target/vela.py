"""A target's `[vela]` table: a vendor's or an SDK's own settings for Vela, and reading them from a file."""

import codecs
import configparser
import importlib.util
import io
import math
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from npu_sim import files
from npu_sim.errors import TargetError
from npu_sim.target.fields import Section, Size

SYSTEM, MODE = "System_Config", "Memory_Mode"
_CHOICES = {
    **dict.fromkeys(("axi0_port", "axi1_port"), ("Sram", "Dram", "OnChipFlash", "OffChipFlash")),
    **dict.fromkeys(("const_mem_area", "arena_mem_area", "cache_mem_area"), ("Axi0", "Axi1")),
}
_WHOLE = ("_size", "_length", "_latency", "_used", "_reads", "_writes")


class Vela(Section):
    ini: str | None = None
    """The text of Vela's .ini file. Left out, one is derived from the target's memories."""
    system_config: str | None = None
    memory_mode: str | None = None
    """Left out, it follows from where the target keeps the weights and the arena."""
    optimise: Literal["Performance", "Size"] | None = None
    arena_cache_bytes: Size | None = None

    @property
    def system(self) -> dict[str, str]:
        """The chosen system's settings, inherited ones included, with keys in lower case."""
        return _flattened(self.ini, SYSTEM, self.system_config) if self.ini else {}

    @property
    def mode(self) -> dict[str, str]:
        return _flattened(self.ini, MODE, self.memory_mode) if self.ini and self.memory_mode else {}

    def memory_of(self, area: str) -> str | None:
        """Vela's name for the memory in which the chosen mode keeps "const", "arena" or "cache"."""
        port = self.mode.get(f"{area}_mem_area", "Axi0").lower()
        return self.system.get(f"{port}_port", "Sram") if self.memory_mode else None

    @model_validator(mode="after")
    def _names_sound_sections(self) -> Self:
        if not self.ini and (self.system_config or self.memory_mode):
            raise ValueError("a system or a memory mode needs its file: give --vela-config, or vela.config")
        for key, value in (*self.system.items(), *self.mode.items()):
            _require_sound(key, value)
        if self.memory_mode:
            weights, arena, cache = (self.memory_of(area) for area in ("const", "arena", "cache"))
            if cache != "Sram" or arena not in ("Sram", "Dram") or (weights == "Sram" and arena != "Sram"):
                raise ValueError(
                    f"on {self.system_config}, the mode {self.memory_mode} puts the weights in {weights}, "
                    f"the arena in {arena} and the cache in {cache}, which Vela refuses"
                )
        return self


def read_ini(path: Path, folder: Path = Path()) -> str:
    """The file's settings in the plain form that Vela reads, however an editor saved them.

    As for Vela itself, `Arm/vela.ini` is the file that comes with it, unless one of that name is at hand.
    """
    found = folder / path
    if not os.path.exists(found) and path.parts[:1] == ("Arm",):  # noqa: PTH110 (it never raises)
        package = importlib.util.find_spec("ethosu")
        for root in (package and package.submodule_search_locations) or ():
            found = Path(root, "config_files", path)
    content = files.read_bytes(found, TargetError)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Settings are ASCII, so bytes of an unknown code page can only be in comments.
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    try:
        parser = _parsed(text, str(found))
    except ValueError as cause:
        raise TargetError(str(cause)) from None
    plain = io.StringIO()
    parser.write(plain, space_around_delimiters=False)
    if not names_in(plain.getvalue(), SYSTEM):
        raise TargetError(f"{found} has no [{SYSTEM}.NAME] section, so it is not a file of Vela's settings")
    return plain.getvalue()


def names_in(ini: str, kind: str) -> list[str]:
    """The names of a file's systems, or of its memory modes."""
    sections = _parsed(ini).sections()
    return [name.removeprefix(f"{kind}.") for name in sections if name.startswith(f"{kind}.")]


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        """Vela's native core tells upper from lower case."""
        return optionstr


def _parsed(text: str, source: str = "vela.ini") -> configparser.ConfigParser:
    parser = _Parser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        # Text that was pasted from a page is often indented, which would read as one long value.
        parser.read_file((line.strip() for line in text.splitlines()), source)
    except configparser.Error as cause:
        raise ValueError(f"{source} is not a valid .ini file: {' '.join(str(cause).split())[:200]}") from None
    return parser


def _flattened(ini: str, kind: str, name: str | None) -> dict[str, str]:
    parser, names = _parsed(ini), names_in(ini, kind)
    if name not in names:
        field = kind.lower()
        wrong = f"there is no {kind} named '{name}'" if name else f"the file has several of {kind}"
        raise ValueError(
            f"{wrong}. Give --{field.replace('_', '-')}, or vela.{field}, as one of: {', '.join(names)}"
            if names
            else f"the file has no [{kind}.NAME] section"
        )
    chain, settings = [f"{kind}.{name}"], dict[str, str]()
    while True:
        settings = {key.lower(): value for key, value in parser[chain[-1]].items()} | settings
        if (parent := settings.pop("inherit", None)) is None:
            return settings
        if parent in chain or not parser.has_section(parent):
            raise ValueError(f"[{chain[-1]}] inherits from '{parent}', which is missing or leads back to it")
        chain.append(parent)


def _require_sound(key: str, value: str) -> None:
    if key in _CHOICES:
        if value not in _CHOICES[key]:
            raise ValueError(f"{key} is '{value}', not one of {', '.join(_CHOICES[key])}")
    elif key.endswith(_WHOLE):
        if not (value.isascii() and value.isdigit()):
            raise ValueError(f"{key} is '{value}', not a whole number")
    elif key.endswith(("core_clock", "_clock_scale")):
        try:
            is_sound = 0 < float(value) < math.inf
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(f"{key} is '{value}', not a positive number")
