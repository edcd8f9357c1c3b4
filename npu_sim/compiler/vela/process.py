"""Runs Vela in a process of its own, since its core is native code that can abort.

The types that hold what Vela makes (a file, its content, or the graph read from that) are here too.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from npu_sim import files
from npu_sim.compiler.vela import probe
from npu_sim.compiler.vela.cache import Entry, cached
from npu_sim.compiler.vela.installation import current_vela, vela_version
from npu_sim.compiler.vela.settings import SETTINGS_FILE, VelaSettings
from npu_sim.errors import ModelError, ProgramError, TargetError, UnavailableError, UnsupportedError
from npu_sim.formats.detect import read_graph
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph, Layer

_COMPILED, _DEBUG_DATABASE = "model_vela.tflite", "model_debug.xml"
_MESSAGE_LINES = 6
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE)
_OUT_OF_RESOURCES = re.compile(
    r"MemoryError|bad_alloc|OSError|ImportError|ModuleNotFoundError|KeyboardInterrupt"
)


class VelaRefusalError(UnsupportedError):
    """Vela cannot compile this file with these settings, and never will."""


@dataclass(frozen=True)
class VelaResult:
    path: Path
    """The compiled model."""
    log: str


@dataclass(frozen=True)
class VelaOutput:
    content: bytes
    """The compiled TFLite file."""
    debug_database: str
    log: str
    settings: VelaSettings
    """What it was compiled with, every option that decides the program included."""

    def read_graph(self) -> Graph:
        with tempfile.TemporaryDirectory() as folder:
            files.write_file(path := Path(folder, _COMPILED), self.content)
            try:
                return read_graph(path, LoadOptions())
            except (ModelError, ProgramError) as cause:
                raise VelaRefusalError(
                    f"the file that Vela {vela_version()} wrote is unusable: {cause}"
                ) from None


@dataclass(frozen=True)
class VelaGraph:
    """The graph that Vela compiled from a model, with its reason for each CPU fallback."""

    graph: Graph
    """Segments and host nodes, with the model's own inputs, outputs and layers."""
    host_reasons: Mapping[Layer, str]
    notes: tuple[str, ...] = ()
    output: VelaOutput | None = None
    """The file to flash. None if Vela was given the model in parts."""

    def host_reason(self, layer: Layer) -> str:
        return self.host_reasons.get(layer, "Vela leaves it to the CPU")


def run_vela(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    arguments: Sequence[str] = (),
    *,
    python: str | os.PathLike[str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
) -> VelaResult:
    """`python` is the interpreter whose Vela is used. Paths among the arguments are relative to `cwd`."""
    source, folder = Path(model).absolute(), Path(output_dir).absolute()
    compiled = folder / f"{source.stem}_vela.tflite"
    compiled.unlink(missing_ok=True)
    command = (python, "-m", "ethosu.vela") if python else current_vela().command
    done = _run([*command, source, "--output-dir", folder, *arguments], cwd)
    if done.returncode or not compiled.exists():
        raise VelaRefusalError(f"Vela could not compile {source.name}: {_complaint(done)}")
    return VelaResult(compiled, done.stdout)


def compile_file(
    content: bytes, suffix: str, settings: VelaSettings, extra: Sequence[str] = ()
) -> VelaOutput:
    """What Vela makes of a TFLite or TOSA file. Its output is cached, and so is a refusal."""
    arguments = [*settings.arguments, *extra, "--enable-debug-db", "--output-dir=."]

    def compile_afresh() -> Entry:
        with _workspace(settings) as folder:
            files.write_file(folder / f"model{suffix}", content)
            done = _run([*current_vela().command, f"model{suffix}", *arguments], folder)
            if done.returncode or not (folder / _COMPILED).exists():
                return {"refusal": _complaint(done).encode()}
            made = {name: files.read_bytes(folder / name) for name in (_COMPILED, _DEBUG_DATABASE)}
            return made | {"log": done.stdout.encode()}

    entry = cached([*_key(settings, arguments), content], compile_afresh)
    if b"ConfigOptionError" in entry.get("refusal", b""):
        # This says nothing about the model, so no layer may fall back to the CPU for it.
        raise TargetError(f"Vela refuses the target's settings: {entry['refusal'].decode()}")
    if "refusal" in entry:
        raise VelaRefusalError(entry["refusal"].decode())
    database, log = entry[_DEBUG_DATABASE].decode(), entry["log"].decode()
    return VelaOutput(
        entry[_COMPILED], database, log, settings._replace(arguments=(*settings.arguments, *extra))
    )


def accepts(tosa_files: Sequence[bytes], settings: VelaSettings) -> list[bool]:
    """Whether Vela compiles each file. One process tries them all, and is started again if it crashes."""
    arguments, python = [*settings.arguments, "--output-dir=."], current_vela().python
    if python is None:
        return [_compiles(content, settings) for content in tosa_files]

    def probe_afresh() -> Entry:
        with _workspace(settings) as folder:
            marks = {f"{number}.tosa": folder / f"{number}.verdict" for number in range(len(tosa_files))}
            for name, content in zip(marks, tosa_files, strict=True):
                files.write_file(folder / name, content)
            # A copy is run, so that the modules beside the script cannot shadow any that Vela imports.
            probe_script = shutil.copy(probe.__file__, folder)
            while untried := [name for name, mark in marks.items() if not mark.exists()]:
                done = _run([python, probe_script], folder, json.dumps([untried, arguments]))
                if not marks[untried[0]].exists():
                    raise UnavailableError(f"cannot run Vela: {_complaint(done)}")
            return {"verdicts": bytes(mark.read_text() == probe.ACCEPTED for mark in marks.values())}

    return list(map(bool, cached([*_key(settings, arguments), *tosa_files], probe_afresh)["verdicts"]))


def _compiles(tosa_file: bytes, settings: VelaSettings) -> bool:
    try:
        compile_file(tosa_file, ".tosa", settings)
    except VelaRefusalError:
        return False
    return True


def _key(settings: VelaSettings, arguments: Sequence[str]) -> list[bytes]:
    return [text.encode() for text in (vela_version() + current_vela().stamp, settings.ini, *arguments)]


@contextmanager
def _workspace(settings: VelaSettings) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        files.write_file(Path(folder, SETTINGS_FILE), settings.ini)
        yield Path(folder)


def _run(
    command: Sequence[str | os.PathLike[str]], cwd: str | os.PathLike[str] | None, given: str = ""
) -> subprocess.CompletedProcess[str]:
    """Raises UnavailableError if Vela stopped for a reason that says nothing about the model."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            input=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as cause:
        raise UnavailableError(f"cannot run Vela with {command[0]}: {cause.strerror}") from cause
    was_killed = done.returncode < 0 and -done.returncode not in _CRASHES
    if was_killed or (done.returncode and _OUT_OF_RESOURCES.search(done.stdout)):
        raise UnavailableError(f"cannot run Vela: {_complaint(done)}")
    return done


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """The end of Vela's output, as an error message. Of a traceback or usage, only the last line is kept."""
    if done.returncode < 0:
        return f"it was ended by {signal.Signals(-done.returncode).name}"
    lines = done.stdout.strip().splitlines()
    is_usage = any(line.startswith("usage: ") for line in lines)
    kept = 1 if is_usage or "Traceback (most recent call last):" in lines else _MESSAGE_LINES
    return "\n".join(lines[-kept:]).removeprefix("RuntimeError: ")
