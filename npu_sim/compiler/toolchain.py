"""Selects the compiler for a model and a target (Vela, ours or CPU only), and builds the Program with it."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npu_sim.compiler.codegen.host_program import left_by_compiler
from npu_sim.compiler.compilation import Compilation, compiled_for
from npu_sim.errors import DoesNotFitError, InputError, TargetError, UnsupportedError
from npu_sim.fixedpoint.tables import INT16_ENTRIES
from npu_sim.ir import Graph, Layer
from npu_sim.ir.ops.custom import custom_layers
from npu_sim.ir.passes.mapping.mapper import MappedGraph, map_to_stages
from npu_sim.machine.program import RUNTIME_REGION, Program
from npu_sim.machine.timing.estimate import Estimate, estimate_program
from npu_sim.model import Model
from npu_sim.target.applicability import unknown_to_vela, unread_by_vela
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

if TYPE_CHECKING:
    from npu_sim.compiler.vela.process import VelaOutput
    from npu_sim.formats.program.reader import ProgramFile

COMPILERS = ("vela", "npu-sim", "cpu")
_VELA_ARITHMETIC = "tflm"


@dataclass(frozen=True)
class ProgramBuild:
    """A Program for one target, with the compiler that made it."""

    target: Target
    compiler: str
    graph: Graph
    """What runs: the model's own graph, its mapping onto the target's stages, or Vela's rewriting of it."""
    compilation: Compilation | None
    """None for a program from a file, which is not planned again."""
    program: Program
    vela_version: str | None = None
    """None if Vela did not make the program, or if a compiled file does not say which Vela did."""
    notes: tuple[str, ...] = ()
    densified: tuple[Layer, ...] = ()
    """The depthwise layers that run as dense convolutions."""
    vela_output: "VelaOutput | None" = None
    """What Vela wrote, if we had it compile the whole model at once."""

    def estimate(self, loop_count: int | None = None) -> Estimate:
        estimate = estimate_program(
            self.program, self.target, self.compiler, self.vela_version, loop_count, self.densified
        )
        untimed = tuple(map(str, custom_layers(self.graph)))
        notes = [
            f"Not timed, as it is a custom operator: {layer}. The latency is a lower bound."
            for layer in untimed
        ]
        return dataclasses.replace(
            estimate,
            notes=(*notes, *self.notes, *estimate.notes),
            untimed_layers=untimed,
            latency_range_ms=None if untimed else estimate.latency_range_ms,
        )


def is_compiled(model: Model) -> bool:
    """Whether Vela wrote the model's file, even if it left every layer on the CPU."""
    if compiled_for(model.graph):
        return True
    from npu_sim.compiler.vela import driver as vela

    return any(tensor.plan for tensor in model.graph.inputs) and vela.is_velas_file(model)


def compiler_for(model: Model, target: Target, compiler: str | None = None) -> str:
    """The compiler that was asked for, or else the one that the target's hardware is deployed with."""
    if compiler is not None and compiler not in COMPILERS:
        raise InputError(f"the compiler must be one of {', '.join(COMPILERS)}, not '{compiler}'")
    if not compiled_for(model.graph):
        return str(compiler or target.compiler or ("vela" if target.npu.configuration else "npu-sim"))
    if compiler == "cpu":
        raise InputError(f"{model.name} is compiled for the NPU; give its source to time it on the CPU")
    return "vela"


def build(model: Model, target: Target, compiler: str | None = None) -> ProgramBuild:
    """Raises DoesNotFitError if the compiler's program needs more memory than the target has."""
    model.require_shapes()
    chosen, graph = compiler_for(model, target, compiler), model.graph
    if chosen == "npu-sim":
        mapped = map_to_stages(graph, target.datapath)
        built = _built(target, chosen, mapped.graph, Compilation(mapped.graph, target))
        return dataclasses.replace(built, notes=tuple(_lowering_notes(mapped)), densified=mapped.densified)
    _require_host_kernels(model, target)
    if chosen == "cpu":
        compilation = Compilation(graph, target, lambda layer: "the CPU was asked to run everything")
        return _built(target, chosen, graph, compilation)
    from npu_sim.compiler.vela import driver as vela

    _require_vela_arithmetic(model)
    if not is_compiled(model):
        return _build_with_vela(model, target)
    if unknown := unknown_to_vela(target):
        raise TargetError(
            f"target {target.name} has {', '.join(unknown)}, which the compiled program in {model.name} "
            "cannot use. Give its source, with --compiler npu-sim for a what-if plan."
        )
    graph = vela.placed_for(graph, target)
    return _built(target, chosen, graph, Compilation(graph, target, left_by_compiler), vela.version_of(model))


def build_from(given: "ProgramFile", model: Model, target: Target, compiler: str | None) -> ProgramBuild:
    """The model gives the names of the inputs and outputs, and the program all else."""
    from npu_sim.compiler.given_program import require_sound

    model.require_shapes()
    if compiler not in (None, given.compiler):
        raise InputError(
            f"{given.path} is a finished program, so there is nothing for '{compiler}' to compile"
        )
    mapped = map_to_stages(model.graph, target.datapath) if given.compiler == "npu-sim" else None
    graph, notes = mapped.graph if mapped else model.graph, (f"The program is that of {given.path.name}.",)
    require_sound(given, graph, target)
    built = ProgramBuild(target, given.compiler, graph, None, given.program, given.vela_version, notes)
    return dataclasses.replace(built, densified=mapped.densified if mapped else ())


def with_sram(known: ProgramBuild, model: Model, size_bytes: int) -> ProgramBuild:
    """The build for another size of SRAM. Vela plans afresh; our own compiler reuses its search."""
    target = load_target(known.target, {"memory.sram.size_bytes": size_bytes})
    if not known.compilation:
        if (needed := known.program.sram_bytes) > size_bytes:
            raise DoesNotFitError(f"the program takes {needed:,} bytes of SRAM, not {size_bytes:,}", needed)
        return dataclasses.replace(known, target=target)
    if known.compiler == "vela" and not is_compiled(model):
        return _build_with_vela(model, target)
    return dataclasses.replace(known, target=target, program=known.compilation.program(size_bytes))


def _built(
    target: Target, compiler: str, graph: Graph, compilation: Compilation, vela_version: str | None = None
) -> ProgramBuild:
    program = compilation.program(target.memory.sram.size_bytes)
    return ProgramBuild(target, compiler, graph, compilation, program, vela_version)


def _lowering_notes(mapped: MappedGraph) -> Iterator[str]:
    refused = sorted({node.layer.index for node in mapped.graph.all_nodes() if node.host_reason})
    for indices, what in (
        ([layer.index for layer in mapped.densified], "Depthwise layers that run as dense convolutions"),
        (refused, "Layers with work that the stages cannot do, and the host does"),
    ):
        if indices:
            layers = f"layer{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
            yield f"{what}, whose time is not validated: {layers}."


def _build_with_vela(model: Model, target: Target) -> ProgramBuild:
    from npu_sim.compiler.vela import driver as vela
    from npu_sim.compiler.vela import vela_version

    _require_vela_target(target)

    def planned_for(arena_bytes: int | None) -> ProgramBuild:
        """Without a size, Vela's settings are taken as they are."""
        limit = {"memory.sram.size_bytes": arena_bytes} if arena_bytes else {}
        if arena_bytes and has_own_limit:
            limit = {"vela.arena_cache_bytes": arena_bytes}
        made = vela.compile_with_vela(model, load_target(target, limit))
        compilation = Compilation(made.graph, target, made.host_reason)
        built = _built(target, "vela", made.graph, compilation, vela_version())
        notes = made.notes
        if arena_bytes and has_own_limit:
            notes += (
                "With the given settings, Vela's program does not fit. This is its program with "
                f"--arena-cache-size={arena_bytes}, which your build needs too.",
            )
        return dataclasses.replace(built, notes=notes, vela_output=made.output)

    size = target.memory.sram.size_bytes
    has_own_limit = bool(target.vela.memory_mode or target.vela.arena_cache_bytes)
    if has_own_limit:
        with suppress(DoesNotFitError):
            return planned_for(None)
    try:
        return planned_for(size)
    except DoesNotFitError as refusal:
        excess, runtime = refusal.needed_bytes - size, refusal.tensors.get(RUNTIME_REGION, 0)
        if excess <= 0 or (vela.is_given_whole(model) and excess > runtime):
            raise
        # Vela plans for the whole SRAM, unaware of the runtime's share and of tensors beside each part.
        with suppress(DoesNotFitError):
            return planned_for(max(size - max(excess, runtime), 1))
    return planned_for(1)


def _require_vela_target(target: Target) -> None:
    if not target.npu.configuration:
        raise TargetError(f"Vela compiles only for Ethos-U targets, and {target.name} is not one")
    unread = list(unread_by_vela(target, load_target(target.npu.configuration)))
    if target.datapath.table_entries != INT16_ENTRIES:
        unread.append("datapath.table_entries")
    if unread:
        raise TargetError(
            f"target {target.name} changes {', '.join(unread)}, which Vela's program cannot follow. For a "
            'what-if plan, add --compiler npu-sim, or compiler = "npu-sim" to the target\'s file.'
        )


def _require_host_kernels(model: Model, target: Target) -> None:
    """Beside an Ethos-U, the layers of a TFLite model that stay on the host run in the board's runtime."""
    if (
        model.path
        and model.format == "tflite"
        and target.npu.configuration
        and target.host.runtime == "tflite-micro"
    ):
        from npu_sim.formats.tflite.hybrid import hybrid_layers

        if layers := hybrid_layers(model.path):
            raise UnsupportedError(
                f"{target.name} cannot run {model.name}: {layers[0]} has float activations and integer "
                "weights (dynamic-range quantisation), which tflite-micro refuses. "
                "Quantise the activations too, or keep the weights in float."
            )


def _require_vela_arithmetic(model: Model) -> None:
    """Vela reads a TFLite file's scales itself. Other formats reach it as TOSA, which states the rounding."""
    if model.format == "tflite" and model.arithmetic not in (None, _VELA_ARITHMETIC):
        raise UnsupportedError(
            f"Vela's program rounds as tflite-micro does, and cannot follow the arithmetic "
            f"'{model.arithmetic}'. Leave it out, or add --compiler cpu or --compiler npu-sim."
        )
