"""How much of the accumulator or of fp16's range each layer needs, and what a narrower datapath costs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, computed_field

from npu_sim.check.bounds import Bounds, sum_bounds, worst_range
from npu_sim.check.computation import Computation
from npu_sim.check.meter import Meter, MeterReading
from npu_sim.check.results import inline
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.difference import Difference, top_class
from npu_sim.formats.datasets import Dataset, Progress, Sample, dataset_for
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Layer
from npu_sim.ir.ops.interpreter import require_runnable, run_graph
from npu_sim.machine.executor import Executed, Machine
from npu_sim.machine.program import Compute, HostCall
from npu_sim.model import Model
from npu_sim.serialization import Serializable

FORMAT_VERSION = 1
DEFAULT_SAMPLES = 10
FP16_LIMIT = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class LayerHeadroom(Serializable):
    layer: Layer
    used_bits: int | None
    """For the widest sum of these samples, in the model's own arithmetic. None without integer sums."""
    worst_case_bits: int | None
    """For any input of the layer's type. None without integer sums, or without a rule for them."""
    lowest: int
    highest: int
    overflows: int
    """This and the following counts are on the target's datapath."""
    saturated_low: int
    saturated_high: int
    narrowed: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def saturated(self) -> int:
        return self.saturated_low + self.saturated_high

    _serializer = inline("layer")


@dataclass(frozen=True)
class Fp16Headroom(Serializable):
    """Every value that a layer rounds to fp16, its inner ones included, on the NPU or the host."""

    layer: Layer
    values: int
    peak: float
    """The largest finite magnitude before rounding."""
    overflows: int
    underflows: int
    """Values other than zero that were rounded to zero."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def range_used(self) -> float:
        """The peak as a share of 65,504."""
        return self.peak / FP16_LIMIT

    _serializer = inline("layer")


@dataclass
class OutputCost(Serializable):
    """An output on the target's datapath, against the model's own arithmetic."""

    name: str
    difference: Difference = field(default_factory=Difference)
    rankings: Annotated[int, Field(exclude=True)] = 0
    agreeing_rankings: Annotated[int, Field(exclude=True)] = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1_agreement(self) -> float:
        return self.agreeing_rankings / self.rankings if self.rankings else 1.0

    def add(self, narrow: np.ndarray, exact: np.ndarray, zero_point: int) -> None:
        self.difference.add(narrow, exact, zero_point)
        if exact.size > 1:
            agree = top_class(narrow) == top_class(exact)
            self.rankings += agree.size
            self.agreeing_rankings += int(agree.sum())

    _serializer = inline("difference")


@dataclass(frozen=True)
class Headroom(Serializable):
    version: int = field(default=FORMAT_VERSION, init=False)
    model: str
    target: str
    compiler: str
    vela_version: str | None
    datapath: Datapath
    samples: int
    layers: list[LayerHeadroom]
    outputs: list[OutputCost]
    host_layers: list[Layer]
    """These run on the CPU, which the datapath does not touch."""
    failures: list[str]
    """For each sample that has no result on the target's datapath, the rule that it broke there."""
    fp16_layers: list[Fp16Headroom] = field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def used_bits(self) -> int | None:
        return max((row.used_bits for row in self.layers if row.used_bits), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worst_case_bits(self) -> int | None:
        """None if it is unknown for any layer that has sums."""
        widths = [row.worst_case_bits for row in self.layers if row.used_bits]
        return None if None in widths else max(filter(None, widths), default=None)


def measure_headroom(
    model: Model,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    target: TargetLike | None = None,
    compiler: str | None = None,
    progress: Progress | None = None,
) -> Headroom:
    """Run `inputs`, or `samples` seeded ones, in the model's own arithmetic and on the target's datapath."""
    dataset = dataset_for(model.graph, inputs, samples, seed)
    emulator = Emulator(model, target, compiler)
    require_runnable(emulator.graph)
    datapath, worst = emulator.target.datapath, _WorstCases()
    # A program in a target's stages carries their arithmetic, and has no other to be metered in.
    exact = _MeteredRuns(emulator, datapath if datapath.has_stages else Datapath())
    narrow = exact if datapath.has_stages or datapath == Datapath() else _MeteredRuns(emulator, datapath)
    state: dict[str, np.ndarray] = {}
    costs = [OutputCost(output.name) for output in model.outputs]
    failures = []
    for sample in dataset:
        wanted = metered = exact.run(sample, worst)
        emulator.hold_against_source(bind_inputs(emulator.graph, sample), wanted)
        if datapath.has_stages:
            wanted = run_graph(model.graph, bind_inputs(model.graph, sample), Context(), state)
        try:
            found = metered if narrow is exact else narrow.run(sample)
        except UnpredictableError as error:  # A wrapped sum can become a divisor or an index.
            failures.append(str(error))
        else:
            for cost, output, ours, own in zip(costs, model.outputs, found, wanted, strict=True):
                cost.add(ours, own, output.zero_point or 0)
        if progress:
            progress(1)
    rows = [
        _row(layer, own, narrow.readings[layer], worst.bits.get(layer))
        for layer, own in exact.readings.items()
        if own.sums or own.narrowed
    ]
    calls = [each for each in emulator.program.all_commands() if isinstance(each, HostCall)]
    on_host = list(dict.fromkeys(call.layer for call in calls))
    subject = model.name, emulator.target.name, emulator.compiler, emulator.vela_version
    halves = [Fp16Headroom(layer, **vars(reading)) for layer, reading in narrow.meter.fp16.items()]
    return Headroom(*subject, datapath, len(dataset), rows, costs, on_host, failures, halves)


def _row(layer: Layer, own: MeterReading, found: MeterReading, worst: int | None) -> LayerHeadroom:
    counts = (found.overflows, found.saturated_low, found.saturated_high, found.narrowed)
    return LayerHeadroom(layer, own.bits or None, worst, own.lowest, own.highest, *counts)


class _WorstCases:
    """Finds the accumulator width that any input could need in each layer, visiting each command once."""

    def __init__(self) -> None:
        self.bits: dict[Layer, int | None] = {}
        self._seen: set[Compute] = set()
        self._partial_bounds: Bounds | None = None

    def add(self, executed: Executed, has_sums: bool) -> None:
        command = executed.command
        if command in self._seen or not (has_sums or command.keeps):
            return
        self._seen.add(command)
        computation = Computation.of_executed(executed)
        self._partial_bounds = sum_bounds(computation, self._partial_bounds)
        if not command.keeps:
            sums, known = worst_range(computation, self._partial_bounds), self.bits.get(command.layer, 1)
            self.bits[command.layer] = max(known, bits_needed(*sums)) if sums and known else None


class _MeteredRuns:
    """A reading belongs to its operation's layer, even if the file makes the rescale a layer too."""

    def __init__(self, emulator: Emulator, datapath: Datapath) -> None:
        self._graph, self._machine, self.meter = emulator.graph, Machine(emulator.program), Meter(datapath)
        self.readings: dict[Layer, MeterReading] = defaultdict(MeterReading)

    def run(self, sample: Sample, worst: _WorstCases | None = None) -> list[np.ndarray]:
        def observe(executed: Executed) -> None:
            reading = self.meter.take()
            self.readings[executed.command.layer] += reading
            if worst:
                worst.add(executed, has_sums=bool(reading.sums))

        self.meter.take()  # Discard the counts of an operation that failed in the previous run.
        return self._machine.run(bind_inputs(self._graph, sample), self.meter, observe)
