"""Compiles with Arm's Vela, in a process of its own, and fits compiled models to a target."""

import csv
import dataclasses
import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_sim import files
from npu_sim.errors import TargetError, UnavailableError, UnsupportedError
from npu_sim.ethosu.configuration import CONFIGURATIONS, Family
from npu_sim.ethosu.interface import with_interface
from npu_sim.ethosu.segment import EthosUSegment, segments_of, with_segments
from npu_sim.extras import missing_extra
from npu_sim.formats.detect import read_graph
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph, Layer
from npu_sim.machine.memory import Memory
from npu_sim.model import Model
from npu_sim.target.schema import Store, Target

_MESSAGE_LINES = 6
_LARGEST_CACHE_BYTES = 1 << 30
_MOST_PENDING = 64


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


def compile_with_vela(model: Model, target: Target, arguments: Sequence[str] = ()) -> Graph:
    """What Vela makes of the model for this target, with the model's own interface and layers.

    A TFLite file is given to Vela as it is. Any other model, or another shape, goes as TOSA 1.0.
    """
    if segments_of(model.graph):
        return placed_for(model.graph, target)
    if target.npu.configuration not in CONFIGURATIONS:
        raise TargetError(f"Vela compiles only for Ethos-U targets, and {target.name} is not one")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, layers = _source_for_vela(model, folder)
        files.write_file(folder / "target.ini", vela_configuration(target))
        options = ["--accelerator-config", target.npu.configuration, "--enable-debug-db"]
        options += [
            "--config",
            f"{folder}/target.ini",
            "--system-config",
            _system_name(target),
            "--memory-mode",
            "Target",
        ]
        graph = read_graph(run_vela(source, folder, [*options, *arguments]).path, LoadOptions())
        streams = _source_keys(files.read_bytes(folder / f"{source.stem}_debug.xml").decode(errors="replace"))
    graph = _with_source_layers(graph, model.graph, streams, layers)
    return placed_for(with_interface(graph, model.graph), target)


def vela_configuration(target: Target) -> str:
    """The target's memories as a Vela .ini file, with one system and a memory mode named Target."""
    sram, external = target.memory.sram, target.memory.external
    family = CONFIGURATIONS[target.npu.configuration or ""].family
    # A U55 cannot write through its second port.
    dedicated = external is not None and external.writable and family is not Family.U55
    second = "Dram" if dedicated else "OffChipFlash"
    lines = [
        f"[System_Config.{_system_name(target)}]",
        f"core_clock={target.npu.clock_mhz * 1e6}",
        "axi0_port=Sram",
        f"axi1_port={second}",
        *_port_settings("Sram", sram, family, burst_bytes=64 if family is Family.U85 else 32),
        *_port_settings(second, external or sram, family, burst_bytes=128),
        "[Memory_Mode.Target]",
        f"const_mem_area={'Axi1' if external else 'Axi0'}",
        f"arena_mem_area={'Axi1' if dedicated else 'Axi0'}",
        "cache_mem_area=Axi0",
        f"arena_cache_size={min(sram.size_bytes, _LARGEST_CACHE_BYTES)}",
    ]
    return "\n".join(lines) + "\n"


def _system_name(target: Target) -> str:
    """Vela takes the ports to be 8 bytes wide only if this starts with Ethos_U55."""
    return f"Ethos_{CONFIGURATIONS[target.npu.configuration or ''].family.upper()}_Target"


def _port_settings(memory: str, store: Store, family: Family, burst_bytes: int) -> list[str]:
    """Vela states a bandwidth as a share of its ports' width. The bursts are those of Arm's own files."""
    port_bytes = 8 if family is Family.U55 else 16
    ports = math.ceil(store.bytes_per_cycle / port_bytes) if family is Family.U85 else 1
    settings = {
        "clock_scale": store.bytes_per_cycle / (ports * port_bytes),
        "burst_length": burst_bytes,
        "read_latency": round(store.read_latency_cycles),
        "write_latency": round(store.write_latency_cycles),
    }
    if family is Family.U85:
        pending = {"max_reads": store.pending_reads, "max_writes": store.pending_writes}
        settings |= {"ports_used": ports} | {
            key: max(most // ports, 1) if most else _MOST_PENDING for key, most in pending.items()
        }
    return [f"{memory}_{key}={value}" for key, value in settings.items()]


def _source_for_vela(model: Model, folder: Path) -> tuple[Path, dict[int, Layer]]:
    """The file to compile, and the model's layer for each operator in it."""
    if model.format == "tflite" and model.path and _is_as_in_file(model, model.path):
        return model.path, {layer.index: layer for layer in model.graph.layers}
    from npu_sim.formats.tosa.legalize import legalize
    from npu_sim.formats.tosa.writer import to_binary

    legal, holders = legalize(model.graph)
    (stem,) = files.file_stems([Path(model.name).stem]).values()
    files.write_file(path := folder / f"{stem}.tosa", to_binary(legal))
    producers = reversed(model.graph.producers().items())
    makers = {holders[tensor].name: node.layer for tensor, node in producers if tensor in holders}
    # What a layer was rewritten to comes just before the operator that gives its result.
    layers, layer = {}, None
    for node in reversed(read_graph(path, LoadOptions()).nodes):
        if layer := makers.get(node.output.name, layer):
            layers[node.layer.index] = layer
    return path, layers


def _is_as_in_file(model: Model, path: Path) -> bool:
    """Vela compiles a file's first subgraph, with the shapes that the file states."""
    from npu_sim.formats.tflite.container import parse
    from npu_sim.formats.tflite.reader import entry_point

    file = parse(files.read_bytes(path), str(path))
    main = entry_point(file, model.options.function)
    same_shapes = [tensor.shape for tensor in main.inputs] == [tensor.shape for tensor in model.inputs]
    return main is file.subgraphs[0] and same_shapes


def _source_keys(debug_database: str) -> list[dict[int, int]]:
    """For each command stream, the position in the source file of the operator behind each command."""
    found = re.findall(
        r'<table name="(source|optimised|queue)">\s*<!\[CDATA\[\s*(.*?)\]\]>', debug_database, re.S
    )
    tables = {name: list(csv.DictReader(text.splitlines())) for name, text in found}
    positions = {row["id"]: int(row["ext_key"]) for row in tables.get("source", [])}
    sources = {row["id"]: positions.get(row["source_id"], -1) for row in tables.get("optimised", [])}
    streams: dict[int, dict[int, int]] = {}
    for row in tables.get("queue", []):
        streams.setdefault(int(row["cmdstream_id"]), {})[int(row["offset"])] = sources.get(
            row["optimised_id"], -1
        )
    return [streams[number] for number in sorted(streams)]


def _with_source_layers(
    graph: Graph, source: Graph, streams: Sequence[Mapping[int, int]], layers: Mapping[int, Layer]
) -> Graph:
    remaining = iter(streams)

    def relabelled(segment: EthosUSegment) -> EthosUSegment:
        known = {offset: layers[key] for offset, key in next(remaining).items() if key in layers}
        return segment.of(dataclasses.replace(segment.compiled, layers=known))

    # Vela counts each subgraph's operators from 0, and does not say which subgraph it means.
    if (
        len(streams)
        == sum(isinstance(node.operator, EthosUSegment) for node in graph.nodes)
        == len(segments_of(graph))
    ):
        graph = with_segments(graph, relabelled)
    # What stays on the CPU keeps its name and kind, but not its position.
    originals = {(layer.name, layer.kind): layer for layer in source.layers}
    nodes = [
        dataclasses.replace(node, layer=originals.get((node.layer.name, node.layer.kind), node.layer))
        for node in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=nodes)
