"""Compiles with Arm's Vela, in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_sim.errors import UnavailableError, UnsupportedError
from npu_sim.extras import missing_extra

_MESSAGE_LINES = 6


@dataclass(frozen=True)
class VelaResult:
    path: Path
    """The compiled model."""
    log: str


def run_vela(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    arguments: Sequence[str] = (),
    *,
    python: str | os.PathLike[str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
) -> VelaResult:
    """`python` is the interpreter whose Vela is used. Paths among the arguments are relative to `cwd`."""
    if python is None and importlib.util.find_spec("ethosu") is None:
        raise missing_extra("Vela", "vela")
    source, folder = Path(model).absolute(), Path(output_dir).absolute()
    compiled = folder / f"{source.stem}_vela.tflite"
    command = [python or sys.executable, "-m", "ethosu.vela", source, "--output-dir", folder, *arguments]
    try:
        compiled.unlink(missing_ok=True)
        done = subprocess.run(
            command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as cause:
        raise UnavailableError(f"cannot run Vela with {command[0]}: {cause.strerror}") from cause
    if done.returncode or not compiled.exists():
        said = "\n".join(done.stdout.strip().splitlines()[-_MESSAGE_LINES:])
        raise UnsupportedError(
            f"Vela could not compile {source.name} (exit status {done.returncode}):\n{said}"
        )
    return VelaResult(compiled, done.stdout)
