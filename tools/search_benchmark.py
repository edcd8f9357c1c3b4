"""How often a search of 100 designs finds the best one of a full sweep of 500, over three models.

The full sweep runs once, and its rows answer the searches. Exits 1 if a search misses, or if a front holds a
dominated design.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import npu_sim
from npu_sim.explore.sweep.judging import judged, provisioned, scored
from npu_sim.explore.sweep.results import Budgets, Design, SweepResult, SweepRow
from npu_sim.explore.sweep.search import search_designs
from npu_sim.explore.sweep.space import DesignSpace

MODELS = ("ds_cnn.tosa", "tiny_cnn_int8.tflite", "fully_connected.tosa")
GRID = {
    "npu.macs_per_cycle": [32, 64, 128, 256, 512],
    "npu.buffers.accumulator_bytes": [2048, 4096, 8192, 16384],
    "memory.sram.bytes_per_cycle": [4, 8, 16, 32, 64],
    "memory.sram.size_bytes": [8192, 12288, 16384, 24576, 32768],
}
ESTIMATES = 100
SHARES = (0.01, 0.03, 0.1, 0.3, 0.6)
"""Each gives a pair of budgets: the latency that this share of the designs meets, and likewise the energy."""


class Replay:
    """Judges designs from the full sweep's rows."""

    def __init__(self, rows: Sequence[SweepRow]) -> None:
        self.space = DesignSpace([npu_sim.load_target("reference")], GRID)
        self._models = list(dict.fromkeys(row.model for row in rows))
        self._rows = [[row for row in rows if row.design == n] for n in range(self.space.size)]
        self._hardware = [provisioned(self.space, n) for n in range(self.space.size)]

    def designs(self, numbers: Sequence[int], budgets: Budgets) -> list[Design]:
        return [scored(self._hardware[n], self._rows[n], self._models, budgets) for n in numbers]

    def result(self, numbers: Sequence[int], budgets: Budgets) -> SweepResult:
        rows = [row for n in numbers for row in self._rows[n]]
        return judged(self.space, self.designs(sorted(numbers), budgets), rows, budgets)

    def search(self, budgets: Budgets, seed: int) -> list[int]:
        """The designs that a search estimates, in order."""
        tried: list[int] = []

        def estimate(numbers: Sequence[int]) -> list[Design]:
            tried.extend(numbers)
            return self.designs(numbers, budgets)

        search_designs(self.space, budgets, ESTIMATES, seed, estimate)
        return tried


def full_rows(kept: Path) -> list[SweepRow]:
    if not kept.exists():
        folder = Path(__file__).parents[1] / "models"
        result = npu_sim.run_sweep([folder / name for name in MODELS], ["reference"], GRID)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result.to_dict()))
    return [SweepRow(**row) for row in json.loads(kept.read_text())["rows"]]


def dominated_on_front(result: SweepResult) -> int:
    """Counts a design that ties with another on the front, too."""
    costs = {d.number: [getattr(d, axis) for axis in result.axes] for d in result.designs if not d.reason}
    return sum(
        any(
            all(a <= b for a, b in zip(costs[other.number], costs[own.number], strict=True))
            and (other.pareto or costs[other.number] != costs[own.number])
            for other in result.designs
            if other.number in costs and other is not own
        )
        for own in result.front
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=Path, default=Path("build/full_sweep.json"), help="Reused if it exists."
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    replay = Replay(full_rows(options.rows))
    every = range(replay.space.size)
    designs = [design for design in replay.designs(every, Budgets()) if not design.reason]
    latencies, energies = (sorted(getattr(d, name) for d in designs) for name in ("latency_ms", "energy_uj"))
    faults = 0
    print("Budgets               Meet them  Cheaper  Found  Estimates until found: median, most  Dominated")
    for share in SHARES:
        at = int(share * len(designs))
        budgets = Budgets(latencies[at], energies[at])
        full = replay.result(every, budgets)
        best, dominated, needed = full.best or full.nearest, dominated_on_front(full), []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            tried = replay.search(budgets, seed)
            found = replay.result(tried, budgets)
            dominated += dominated_on_front(found)
            if (found.best or found.nearest).number == best.number:
                needed.append(tried.index(best.number) + 1)
        faults += dominated + options.seeds - len(needed)
        meeting = sum(design.meets_budgets for design in full.designs)
        cheaper = sum(design.area_mm2 < best.area_mm2 for design in designs)
        print(
            f"{budgets.latency_ms:.4f} ms {budgets.energy_uj:6.2f} uJ{meeting:12}{cheaper:9}"
            f"{len(needed):4}/{options.seeds:<2}{statistics.median(needed or [0]):31g}"
            f"{max(needed, default=0):6}{dominated:11}",
            flush=True,
        )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
