"""The Vela driver: passes a model as TFLite or as TOSA, and places the result in the target's memories."""

import dataclasses
from pathlib import Path

from npu_sim.compiler.vela.process import VelaGraph
from npu_sim.compiler.vela.settings import settings_for
from npu_sim.ethosu.segment import with_segments
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.tflite.container import ModelFile, parse
from npu_sim.ir import Graph
from npu_sim.machine.memory import Memory
from npu_sim.model import Model
from npu_sim.target.schema import Target


def is_given_whole(model: Model) -> bool:
    """A TFLite file goes to Vela as it is. Any other model is partitioned, and goes as TOSA 1.0."""
    return model.format == "tflite" and model.path is not None


def is_velas_file(model: Model) -> bool:
    """Other tools write a memory plan too, so this checks for Vela's name in the file's description."""
    if model.format != "tflite":
        return model.format == "vela"
    return model.path is not None and _file_at(model.path).description.startswith("Vela")


def version_of(compiled: Model) -> str | None:
    """The version of the Vela that made a compiled file. Only Vela's Python core records it."""
    if compiled.path is None or compiled.format != "tflite":
        return None
    return _file_at(compiled.path).metadata.get("vela_version", b"").decode(errors="replace") or None


def _file_at(path: Path) -> ModelFile:
    return parse(read_model_bytes(path), str(path))


def compile_with_vela(model: Model, target: Target) -> VelaGraph:
    settings = settings_for(target)
    if model.path and is_given_whole(model):
        from npu_sim.compiler.vela.tflite_route import compile_tflite

        made = compile_tflite(model, model.path, settings)
    else:
        from npu_sim.compiler.vela.tosa_route import compile_in_parts

        made = compile_in_parts(model.graph, settings, model.format == "tosa" and bool(model.path))
    return dataclasses.replace(made, graph=placed_for(made.graph, target))


def placed_for(graph: Graph, target: Target) -> Graph:
    """A compiled model in the target's memories. Its file says where the arena is, if the target allows."""
    external = target.memory.external
    constants = None if external else Memory.SRAM
    arena = None if external and external.writable else Memory.SRAM
    return with_segments(graph, lambda segment: segment.placed(constants=constants, arena=arena))
