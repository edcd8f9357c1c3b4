"""How much of the accumulator each layer needs, and what a narrower datapath costs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu_sim.check.bounds import Bounds, sum_bounds, worst_range
from npu_sim.check.computation import Computation
from npu_sim.check.meter import Meter, Reading
from npu_sim.check.statistics import Difference, top_class
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import UnpredictableError
from npu_sim.fixedpoint.accumulator import bits_needed
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import Dataset, Progress, Sample, dataset_for
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Layer
from npu_sim.ir.ops.interpreter import require_runnable
from npu_sim.machine.executor import Executed, Machine
from npu_sim.machine.program import Compute, HostCall
from npu_sim.model import Model

FORMAT_VERSION = 1
DEFAULT_SAMPLES = 10


@dataclass(frozen=True)
class LayerHeadroom:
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

    @property
    def saturated(self) -> int:
        return self.saturated_low + self.saturated_high

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "layer"}
        return vars(self.layer) | figures | {"saturated": self.saturated}


@dataclass
class OutputCost:
    """An output on the target's datapath, against the model's own arithmetic."""

    name: str
    difference: Difference = field(default_factory=Difference)
    rankings: int = 0
    agreeing_rankings: int = 0

    @property
    def top1_agreement(self) -> float:
        return self.agreeing_rankings / self.rankings if self.rankings else 1.0

    def add(self, narrow: np.ndarray, exact: np.ndarray, zero_point: int) -> None:
        self.difference.add(narrow, exact, zero_point)
        if exact.size > 1:
            agree = top_class(narrow) == top_class(exact)
            self.rankings += agree.size
            self.agreeing_rankings += int(agree.sum())

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **self.difference.to_dict(), "top1_agreement": self.top1_agreement}


@dataclass(frozen=True)
class Headroom:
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

    @property
    def used_bits(self) -> int | None:
        return max((row.used_bits for row in self.layers if row.used_bits), default=None)

    @property
    def worst_case_bits(self) -> int | None:
        """None if it is unknown for any layer that has sums."""
        widths = [row.worst_case_bits for row in self.layers if row.used_bits]
        return None if None in widths else max(filter(None, widths), default=None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "model": self.model,
            "target": self.target,
            "compiler": self.compiler,
            "vela_version": self.vela_version,
            "datapath": vars(self.datapath),
            "samples": self.samples,
            "used_bits": self.used_bits,
            "worst_case_bits": self.worst_case_bits,
            "layers": [row.to_dict() for row in self.layers],
            "outputs": [row.to_dict() for row in self.outputs],
            "host_layers": [vars(layer) for layer in self.host_layers],
            "failures": self.failures,
        }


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
    exact = _MeteredRuns(emulator, Datapath())
    narrow = exact if datapath == Datapath() else _MeteredRuns(emulator, datapath)
    costs = [OutputCost(output.name) for output in model.outputs]
    failures = []
    for sample in dataset:
        wanted = exact.run(sample, worst)
        emulator.hold_against_source(bind_inputs(emulator.graph, sample), wanted)
        try:
            found = wanted if narrow is exact else narrow.run(sample)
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
    return Headroom(*subject, datapath, len(dataset), rows, costs, on_host, failures)


def _row(layer: Layer, own: Reading, found: Reading, worst: int | None) -> LayerHeadroom:
    counts = (found.overflows, found.saturated_low, found.saturated_high, found.narrowed)
    return LayerHeadroom(layer, own.bits or None, worst, own.lowest, own.highest, *counts)


class _WorstCases:
    def __init__(self) -> None:
        self.bits: dict[Layer, int | None] = {}
        self._seen: set[Compute] = set()
        self._kept: Bounds | None = None

    def add(self, executed: Executed, has_sums: bool) -> None:
        command = executed.command
        if command in self._seen or not (has_sums or command.keeps):
            return
        self._seen.add(command)
        computation = Computation.of_executed(executed)
        self._kept = sum_bounds(computation, self._kept)
        if not command.keeps:
            span, known = worst_range(computation, self._kept), self.bits.get(command.layer, 1)
            self.bits[command.layer] = max(known, bits_needed(*span)) if span and known else None


class _MeteredRuns:
    """A reading belongs to its operation's layer, even if the file makes the rescale a layer too."""

    def __init__(self, emulator: Emulator, datapath: Datapath) -> None:
        self._graph, self._machine, self._meter = emulator.graph, Machine(emulator.program), Meter(datapath)
        self.readings: dict[Layer, Reading] = defaultdict(Reading)

    def run(self, sample: Sample, worst: _WorstCases | None = None) -> list[np.ndarray]:
        def observe(executed: Executed) -> None:
            reading = self._meter.take()
            self.readings[executed.command.layer] += reading
            if worst:
                worst.add(executed, has_sums=bool(reading.sums))

        self._meter.take()  # What an operation that failed has left.
        return self._machine.run(bind_inputs(self._graph, sample), self._meter, observe)
