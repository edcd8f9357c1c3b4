"""Compiles with Arm's Vela, in a process of its own, and fits compiled models to a target."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_sim import files
from npu_sim.compiler.vela_layers import source_for_vela, with_source_layers
from npu_sim.compiler.vela_options import options_for
from npu_sim.errors import TargetError, UnavailableError, UnsupportedError
from npu_sim.ethosu.configuration import CONFIGURATIONS
from npu_sim.ethosu.interface import with_interface
from npu_sim.ethosu.segment import with_segments
from npu_sim.extras import missing_extra
from npu_sim.formats.detect import read_graph
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.model import Model
from npu_sim.target.schema import Target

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


def placed_for(graph: Graph, target: Target) -> Graph:
    """A compiled model in the target's memories. Its file says where the arena is, if the target allows."""
    external = target.memory.external
    constants = None if external else Memory.SRAM
    arena = None if external and external.writable else Memory.SRAM
    return with_segments(graph, lambda segment: segment.placed(constants=constants, arena=arena))


def compile_with_vela(model: Model, target: Target) -> Graph:
    """What Vela makes of the model for this target, with the model's own interface and layers.

    A TFLite file is given to Vela as it is. Any other model, or another shape, goes as TOSA 1.0.
    """
    if target.npu.configuration not in CONFIGURATIONS:
        raise TargetError(f"Vela compiles only for Ethos-U targets, and {target.name} is not one")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, layers = source_for_vela(model, folder)
        options = [*options_for(target, folder), "--enable-debug-db"]
        graph = read_graph(run_vela(source, folder, options).path, LoadOptions())
        debug_database = files.read_bytes(folder / f"{source.stem}_debug.xml").decode(errors="replace")
    graph = with_source_layers(graph, model.graph, debug_database, layers)
    return placed_for(with_interface(graph, model.graph), target)
