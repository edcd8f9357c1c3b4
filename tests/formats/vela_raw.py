"""Vela's raw output for a model."""

import io
import subprocess
import sys
import zipfile

from tools.fuzz.damage import damaged


def compiled_raw(model, folder, *arguments):
    command = [sys.executable, "-m", "ethosu.vela", model, "--output-format", "raw", "--output-dir", folder]
    subprocess.run([*command, *arguments], check=True, capture_output=True)
    (path,) = folder.glob("*.npz")
    return path


def with_damaged_member(content, rng):
    """A sound archive in which one array, or only its values, is damaged."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            stored = old.read(name)
            start = rng.choice((0, stored.index(b"\n") + 1)) if name == chosen else len(stored)
            if tail := stored[start:]:
                stored = stored[:start] + damaged(tail, rng)[: len(tail)].ljust(len(tail), b"\0")
            new.writestr(name, stored)
    return packed.getvalue()
