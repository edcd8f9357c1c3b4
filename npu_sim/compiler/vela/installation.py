"""Chooses which Vela compiles: the one installed with npu-sim, or that of the user's SDK."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from npu_sim.errors import UnavailableError

_IN_ENVIRONMENT = ("bin/vela", "Scripts/vela.exe", "vela", "vela.exe")
_VERSION = re.compile(r"^\d+\.\d+\.\d+\S*$", re.MULTILINE)
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class VelaInstallation:
    command: tuple[str, ...]
    version: str
    stamp: str = ""
    """The path and date of a user's program, since a vendor's fork keeps Arm's version number."""

    @property
    def python(self) -> str | None:
        """The interpreter that has this Vela, if that is known."""
        return self.command[0] if len(self.command) > 1 else None


VelaLike = VelaInstallation | str | os.PathLike[str]

_CHOSEN: ContextVar[VelaInstallation | None] = ContextVar("vela", default=None)


@contextmanager
def using_vela(vela: VelaLike | None) -> Iterator[None]:
    """Compile with this Vela inside the block: its program, its environment's folder, or that one's Python.

    None changes nothing.
    """
    if vela is not None and not isinstance(vela, VelaInstallation):
        vela = _installation_at(os.fspath(vela))
    token = _CHOSEN.set(vela or _CHOSEN.get())
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def chosen_vela() -> VelaInstallation | None:
    """The user's Vela, inside `using_vela`."""
    return _CHOSEN.get()


def current_vela() -> VelaInstallation:
    return chosen_vela() or _bundled()


def vela_version() -> str:
    return current_vela().version


@cache
def _bundled() -> VelaInstallation:
    try:
        version = importlib.metadata.version("ethos-u-vela")
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError("Vela is not installed; run: pip install ethos-u-vela") from None
    return VelaInstallation((sys.executable, "-m", "ethosu.vela"), version)


def _installation_at(given: str) -> VelaInstallation:
    places = [Path(given, name) for name in _IN_ENVIRONMENT] if Path(given).is_dir() else [given]
    if not (found := next(filter(None, map(shutil.which, places)), None)):
        raise UnavailableError(
            f"there is no Vela at '{given}'; give the vela program, or the folder of its virtual environment"
        )
    # Links are not followed, because an environment's Python is a link to one that lacks its packages.
    program = Path(found).absolute()
    is_python = program.name.lower().startswith("python")
    command = (str(program), "-m", "ethosu.vela") if is_python else (str(program),)
    return VelaInstallation(command, _version_of(command), f"{program} {program.stat().st_mtime_ns}")


def _version_of(command: tuple[str, ...]) -> str:
    try:
        done = subprocess.run(
            [*command, "--version"],
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise UnavailableError(f"cannot run Vela with {command[0]}: {cause}") from cause
    if done.returncode or not (version := _VERSION.search(done.stdout)):
        lines = done.stderr.strip().splitlines()[-1:] or done.stdout.strip().splitlines()[:1] or ["nothing"]
        raise UnavailableError(
            f"{command[0]} is not a working Vela: asked for its version, it says {lines[0]}"
        )
    return version[0]
