"""Reads a Core ML model: finds its program, picks a function, binds its shapes and lowers it."""

import dataclasses
import json
from pathlib import Path

from npu_sim import files
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.mil.program import MilProgram
from npu_sim.formats.mil.shapes import bind_shapes, open_signatures
from npu_sim.formats.mil.translation import translate
from npu_sim.formats.mil.weights import WeightStore
from npu_sim.formats.open_shapes import lowering_placeholders
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph
from npu_sim.ir.passes.simplify import simplify


def read(path: Path, options: LoadOptions) -> Graph:
    is_package = path.resolve().suffix.lower() == ".mlpackage"
    program, weights = _open_package(path) if is_package else _open_compiled(path)
    name = _function_name(program, options.function, path)
    function = program.functions[name]
    signatures = open_signatures(function, options.shapes)
    with lowering_placeholders(signatures):
        graph = translate(name, function.body, bind_shapes(function, options.shapes), weights, path.name)
    if weights.missing:
        graph.cannot_run = (
            f"{path.name} can be inspected and estimated, but not run: "
            f"its weight file {', '.join(map(str, weights.missing))} is missing"
        )
    return dataclasses.replace(simplify(graph), signatures=signatures)


def _open_package(bundle: Path) -> tuple[MilProgram, WeightStore]:
    from npu_sim.formats.mil.package import parse_model, root_model

    model = root_model(bundle)
    return parse_model(model), WeightStore(bundle, model.parent)


def _open_compiled(path: Path) -> tuple[MilProgram, WeightStore]:
    from npu_sim.formats.mil.text import parse_program

    source = path / "model.mil" if path.is_dir() else path
    if not source.is_file():
        stages = sorted(stage.relative_to(path).as_posix() for stage in path.glob("*/model.mil"))
        advice = f"it is a pipeline; load one of {', '.join(stages)}" if stages else "it is not an ML program"
        raise UnsupportedError(f"{path} has no model.mil: {advice}")
    folder = source.parent
    # The stages of a pipeline share the weights of the bundle around them.
    around = folder.resolve().parent
    is_stage = around.suffix == ".mlmodelc" != folder.resolve().suffix
    program = parse_program(source)
    if len(program.functions) > 1 and (folder / "metadata.json").is_file():
        program = dataclasses.replace(program, default_function=_stated_default(folder / "metadata.json"))
    return program, WeightStore(around if is_stage else folder, folder)


def _stated_default(metadata: Path) -> str:
    try:
        return str(json.loads(files.read_text(metadata, ModelError))[0].get("defaultFunctionName", "main"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
        raise ModelError(f"{metadata} is damaged ({cause!r})") from cause


def _function_name(program: MilProgram, wanted: str | None, path: Path) -> str:
    names = list(program.functions)
    if not names:
        raise ModelError(f"{path.name} has no function")
    if wanted is not None and wanted not in names:
        raise InputError(f"{path.name} has no function '{wanted}'; its functions are {names}")
    return wanted or (program.default_function if program.default_function in names else names[0])
