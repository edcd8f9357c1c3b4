"""The Emulator: compiles a model for a target, runs the program bit-exactly and estimates its cycles."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files, limits
from npu_sim.compiler import toolchain
from npu_sim.compiler.compilation import Compilation, compiled_for
from npu_sim.compiler.toolchain import compiler_for as compiler_for
from npu_sim.compiler.vela.installation import VelaLike, chosen_vela, using_vela
from npu_sim.errors import DoesNotFitError, InputError, MiscompilationWarning, UnpredictableError
from npu_sim.ethosu.lifting.leftovers import MachineLeftovers
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Graph, Hazard, ops
from npu_sim.ir.context import host_datapath
from npu_sim.ir.ops.interpreter import require_runnable, run_graph
from npu_sim.machine.executor import Machine, Observer
from npu_sim.machine.program import HostCall, Program
from npu_sim.machine.states import MachineStates
from npu_sim.machine.target_audit import audit_on_target
from npu_sim.machine.timing.estimate import Estimate
from npu_sim.model import Model, warn_of
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

if TYPE_CHECKING:
    from npu_sim.ethosu.departures.departure import Departure
    from npu_sim.ethosu.lifting.graph import LiftedGraph
    from npu_sim.formats.program.reader import ProgramFile
    from npu_sim.kernels.batch.runner import BatchRunner

    ProgramLike = ProgramFile | str | os.PathLike[str]

TargetLike = Target | str | os.PathLike[str]

AMPLE_SRAM = 1 << 32
_LEAST_SRAM_ON_CURVE = 4096
_CURVE_POINTS = 8


def default_target(model: Model) -> str | Target:
    """The NPU that a compiled model was made for; otherwise `reference`.

    An ExecuTorch program says what lies in SRAM, and so that its board has at least that much. If the
    built-in target has less, it gets the next power of two of MiB, and its name says so.
    """
    name = next(iter(compiled_for(model.graph)), None)
    if name is None or model.format != "executorch":
        return name or "reference"
    target = load_target(name)
    needed = Compilation(model.graph, target).program(AMPLE_SRAM).sram_bytes
    if needed <= target.memory.sram.size_bytes:
        return name
    mebibytes = 1 << (math.ceil(needed / (1 << 20)) - 1).bit_length()
    return load_target(target, {"name": f"{name}-{mebibytes}MiB", "memory.sram.size_bytes": mebibytes << 20})


def open_program(program: "ProgramLike") -> "ProgramFile":
    from npu_sim.formats.program.reader import ProgramFile, read_program

    return program if isinstance(program, ProgramFile) else read_program(Path(program))


class Emulator:
    """Compiles `model` for `target`. May raise DoesNotFitError.

    `compiler` is "vela", "npu-sim" or "cpu". By default it is the target's own: Vela for an Ethos-U.
    `vela` is the path of another Vela than the one installed with npu-sim.
    `program` is a file such as `save_program` writes. It takes the compiler's place, and brings a target.
    """

    @limits.within_memory("compile the model")
    def __init__(
        self,
        model: Model,
        target: TargetLike | None = None,
        compiler: str | None = None,
        threads: int = 1,
        *,
        vela: VelaLike | None = None,
        program: "ProgramLike | None" = None,
    ) -> None:
        if threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}")
        self.model, self.threads = model, threads
        self.program_file = open_program(program) if program else None
        if self.program_file:
            target = target or self.program_file.target
        self.target = target if isinstance(target, Target) else load_target(target or default_target(model))
        with using_vela(vela):
            self._build = (
                toolchain.build_from(self.program_file, model, self.target, compiler)
                if self.program_file
                else toolchain.build(model, self.target, compiler)
            )
            self.vela = chosen_vela()
            """The user's Vela, which also makes the programs for other sizes of SRAM."""
        self.compiler, self.vela_version = self._build.compiler, self._build.vela_version
        self.graph: Graph = self._build.graph
        """What runs: the model's own graph, its mapping onto the target's stages, or Vela's rewriting."""
        self.program: Program = self._build.program
        self.hazards: list[Hazard] = []
        """The overflows and broken rules of the last run. Each also gave a `HazardWarning`."""
        self.departures: list[Departure] = []
        """After the first run, the first layer that Vela miscompiled. It also gave a warning."""
        self._needs_source_check = bool(program) or (
            self.compiler == "vela" and not toolchain.is_compiled(model)
        )

    def save_program(self, path: str | os.PathLike[str]) -> None:
        """Write the program as JSON."""
        from npu_sim.formats.program.writer import program_json

        files.reserve_outputs([path], self.model.sources)
        text = program_json(self.program, self.target, self.model.name, self.compiler, self.vela_version)
        files.write_file(Path(path), text)

    @limits.within_memory("run the model")
    def run(
        self, inputs: Mapping[str, ArrayLike], *, observer: Observer | None = None
    ) -> dict[str, np.ndarray]:
        """Execute the program tile by tile through the emulated memories. `observer` sees each operation."""
        require_runnable(self.graph)
        context = Context(self.target.datapath)
        sample = bind_inputs(self.graph, inputs)
        with self._reporting_miscompilation(sample):
            outputs = self.machine.run(sample, context, observer)
        self.hold_against_source(sample, outputs)
        self.hazards = context.hazards
        warn_of(self.hazards)
        return self.model.named_outputs(outputs)

    @limits.within_memory("run the batch")
    def run_batch(self, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """The same bits as `run` for each position on one more leading axis; with state, in order."""
        require_runnable(self.graph)
        if not self.graph.inputs:
            raise InputError("a model without inputs has no batch; use run")
        batches, context = bind_inputs(self.graph, inputs, batched=True), Context(self._batch_datapath)
        first = [batch[0] for batch in batches if len(batch)]
        with self._reporting_miscompilation(first):
            state = {name: value for each in self._states for name, value in each.read().items()}
            outputs = (
                None
                if self.program_file
                else self._lifted.run_on(self._batch_runner, batches, context, state)
            )
            if outputs is None or self._host_would_differ(context):
                context = Context(self.target.datapath)
                outputs = self._run_in_order(batches, context)
            else:
                for each in self._states:
                    each.write(state)
        if first:
            self.hold_against_source(first, [output[0] for output in outputs])
        self.hazards = context.hazards
        warn_of(self.hazards)
        return self.model.named_outputs(outputs)

    def hold_against_source(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray] | None) -> None:
        """Compare the first result of a program from Vela or from a file with the source graph's.

        Later calls do nothing. `outputs` is None if the program stopped without a result.
        """
        if not self._needs_source_check:
            return
        from npu_sim.ethosu.departures.locator import first_miscompiled

        self._needs_source_check = False
        if self.program_file:
            self._hold_file_against_source(self.program_file, inputs, outputs)
        elif departure := first_miscompiled(self.graph, self.model.graph, inputs, outputs):
            self.departures = [departure]
            message = f"Vela {self.vela_version} miscompiled {self.model.name}: {departure}"
            warnings.warn(message, MiscompilationWarning, stacklevel=4)

    def reset(self) -> None:
        """Put the model's state back to what it was before the first run."""
        if self.graph.states and not self.graph.cannot_run:
            self.machine.reset()

    @limits.within_memory("estimate the model")
    def estimate(self, loop_count: int | None = None) -> Estimate:
        """`loop_count` is the trip count of each loop that depends on data."""
        return self._build.estimate(loop_count)

    def estimate_with_sram(self, size_bytes: int, loop_count: int | None = None) -> Estimate:
        """The estimate if the target had this much SRAM. Raises DoesNotFitError if that is too little."""
        if size_bytes == self.target.memory.sram.size_bytes:
            return self.estimate(loop_count)
        with using_vela(self.vela):
            return toolchain.with_sram(self._build, self.model, size_bytes).estimate(loop_count)

    def sram_curve(self, sizes: Iterable[int] | None = None, loop_count: int | None = None) -> list[Estimate]:
        """Latency against SRAM: the estimate for each size that fits and is faster than the one before.

        By default the sizes run from the least that fits, or 4 KiB, up to where more buys nothing.
        """
        curve: list[Estimate] = []
        for size in self._curve_sizes() if sizes is None else sorted(sizes):
            with contextlib.suppress(DoesNotFitError):
                estimate = self.estimate_with_sram(size, loop_count)
                if not curve or estimate.npu_cycles < curve[-1].npu_cycles:
                    curve.append(estimate)
        return curve

    @contextlib.contextmanager
    def _reporting_miscompilation(self, sample: Sequence[np.ndarray]) -> Iterator[None]:
        """A miscompiled program can break a rule that the model keeps, as by dividing by a quantised 0."""
        try:
            yield
        except UnpredictableError as stop:
            self.hold_against_source(sample, None)
            if self.departures:
                raise UnpredictableError(f"{stop}. Vela miscompiled {self.departures[0]}") from None
            raise

    def _hold_file_against_source(
        self, given: "ProgramFile", inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray] | None
    ) -> None:
        from npu_sim.compiler.given_program import warn_of_wrong_outputs

        if outputs is None:
            return
        context = Context(self.target.datapath)
        if self.compiler == "npu-sim":
            wanted = run_graph(self.graph, inputs, context)
        else:
            own = Emulator(self.model, self.target, self.compiler, vela=self.vela)
            wanted = own.machine.run(inputs, context)
            own.hold_against_source(inputs, wanted)
            self.departures = own.departures
        if self.compiler != "npu-sim" or not self._host_would_differ(context):
            warn_of_wrong_outputs(given, self.graph, outputs, wanted)

    def _curve_sizes(self) -> list[int]:
        most = max(self.estimate_with_sram(AMPLE_SRAM).sram_bytes, 1)
        try:
            least = self.estimate_with_sram(1).sram_bytes
        except DoesNotFitError as refusal:
            least = refusal.needed_bytes
        sizes = np.geomspace(min(max(least, _LEAST_SRAM_ON_CURVE), most), most, _CURVE_POINTS)
        return sorted(set(np.rint(sizes).astype(int).tolist()))

    def _run_in_order(self, batches: list[np.ndarray], context: Context) -> list[np.ndarray]:
        outputs = [np.empty((len(batches[0]), *each.shape), each.dtype) for each in self.model.outputs]
        for position, sample in enumerate(zip(*batches, strict=True)):
            for output, value in zip(outputs, self.machine.run(sample, context), strict=True):
                output[position] = value
        return outputs

    def _host_would_differ(self, context: Context) -> bool:
        """The fast path gives every layer the NPU's datapath, which those on the host do not have."""
        narrowed_sums = {name: getattr(context.datapath, name) for name in ("accumulator_bits", "overflow")}
        alters_values = context.datapath != dataclasses.replace(
            host_datapath(context.datapath), **narrowed_sums
        )
        if not (alters_values or any(hazard.unpredictable for hazard in context.hazards)):
            return False
        return any(isinstance(command, HostCall) for command in self.program.all_commands())

    @cached_property
    def machine(self) -> Machine:
        if self.program_file:
            from npu_sim.compiler.given_program import GuardedMachine

            return GuardedMachine(self.program)
        if self.compiler == "npu-sim":
            audit_on_target(self.program, self.target)
        return Machine(self.program)

    @cached_property
    def _states(self) -> list[MachineStates | MachineLeftovers]:
        """What a batch on the kernels takes from the machine's memories, and puts back."""
        if self.program_file:
            return []
        leftovers = self._lifted.leftovers
        declared = [MachineStates(self.machine, self.graph)] if self.graph.states else []
        return [*declared, *([MachineLeftovers(self.machine, leftovers)] if leftovers else [])]

    @cached_property
    def _batch_datapath(self) -> Datapath:
        """A stage's operator carries its own arithmetic, so a fully mapped graph needs only the host's."""
        datapath = self.target.datapath
        is_mapped = datapath.has_stages and all(
            node.host_reason or node.bodies or isinstance(node.operator, ops.Staged | ops.Movement)
            for node in self.graph.all_nodes()
        )
        return host_datapath(datapath) if is_mapped else datapath

    @cached_property
    def _lifted(self) -> "LiftedGraph":
        from npu_sim.ethosu.lifting.graph import lift

        return lift(self.graph, self._batch_datapath)

    @cached_property
    def _batch_runner(self) -> "BatchRunner":
        from npu_sim.kernels.batch.runner import BatchRunner

        return BatchRunner(self._lifted.graph, self._batch_datapath, self.threads)
