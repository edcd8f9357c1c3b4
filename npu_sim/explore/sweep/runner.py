"""Runs a sweep, and resumes one that was interrupted."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError, OutputError
from npu_sim.explore.sweep.accuracy import AccuracyData
from npu_sim.explore.sweep.journal import Journal
from npu_sim.explore.sweep.judging import judged, provisioned, scored
from npu_sim.explore.sweep.points import Batch, ModelSource, batches_of
from npu_sim.explore.sweep.results import Budgets, Design, SweepResult, SweepRow
from npu_sim.explore.sweep.search import search_designs
from npu_sim.explore.sweep.space import DesignSpace
from npu_sim.explore.sweep.workers import RESUMES, locally, on_cluster
from npu_sim.model import PathLike
from npu_sim.target.loader import load_target


def run_sweep(
    models: Sequence[PathLike],
    targets: Sequence[TargetLike] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    linked: Sequence[Sequence[str]] = (),
    max_latency_ms: float | None = None,
    max_energy_uj: float | None = None,
    max_area_mm2: float | None = None,
    max_accuracy_loss: float | None = None,
    inputs: Sequence[PathLike] = (),
    labels: Sequence[PathLike] = (),
    quantize_input: bool = False,
    search: int | None = None,
    seed: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
    arithmetic: str | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    compiler: str | None = None,
    loop_count: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int], object] | None = None,
    save: Callable[[SweepResult], object] | None = None,
) -> SweepResult:
    """Score designs on all the models. A design is a target with one combination of the values in `grid`.

    The fields of each list in `linked` take their values in step. With a budget, the result's `best` is
    the cheapest design that meets it on every model. `search` estimates at most that many designs, which
    Optuna chooses from `seed`.

    Accuracy is measured if a datapath is swept or `inputs` are given; `inputs` and `labels` hold a file for
    each model, or one for all. The best design then loses none, unless `max_accuracy_loss` allows it.

    Without `targets`, a compiled model is estimated on the NPU that it was made for, and any other on
    `reference`. `save` is called with the result while the finished points are still on disk.

    It uses `workers` local processes, by default one a core, or the Dask cluster at `scheduler`, whose
    workers must see the files at the same paths. The same call resumes a sweep that was interrupted.
    """
    if any(
        not given or isinstance(given, str) for given in ([models] if targets is None else [models, targets])
    ):
        raise InputError("a sweep needs a list of at least one model, and a list of at least one target")
    if search is not None and search < 1:
        raise InputError(f"a search needs at least one design to try, not {search}")
    budgets = Budgets(max_latency_ms, max_energy_uj, max_area_mm2, max_accuracy_loss)
    data: Sequence[AccuracyData | None] = [None] * len(models)
    sweeps_datapath = any("datapath" in name.split(".") for name in grid or ())
    if sweeps_datapath or inputs or labels or max_accuracy_loss is not None:
        data = _accuracy_data(len(models), inputs, labels, quantize_input)
        if budgets.limits:
            budgets = replace(budgets, accuracy_loss=max_accuracy_loss or 0.0)
    pairs = dict.fromkeys((os.fspath(model), each) for model, each in zip(models, data, strict=True))
    sources = [ModelSource.of(model, shapes or {}, arithmetic, fixed, each) for model, each in pairs]
    defaults = {} if targets else {source: load_target(source.default_target) for source in sources}
    bases = list(dict.fromkeys(map(load_target, targets or defaults.values())))
    space = DesignSpace(bases, grid or {}, linked)
    _require_coefficients(space, budgets)
    count = min(search or space.size, space.size)
    what = "the number of points in the sweep" + ("" if search else " (--search tries fewer)")
    limits.check_limit(what, len(sources) * count, limits.SWEEP_POINTS)

    def batches(numbers: Iterable[int]) -> list[Batch]:
        every = batches_of(sources, space, list(numbers), compiler, loop_count)
        return [batch for batch in every if targets or batch.target == defaults[batch.source]]

    journal = Journal([sources, bases, space.grid, space.dimensions, compiler, loop_count, search, seed])
    rows: dict[int, dict[ModelSource, SweepRow]] = {}
    designs: dict[int, Design] = {}

    def record(batch: Batch, finished: list[SweepRow]) -> None:
        for row in finished:
            rows.setdefault(row.design, {})[batch.source] = row
        if progress:
            progress(len(finished))

    def estimate(numbers: Sequence[int]) -> list[Design]:
        waiting = []
        for batch in batches(numbers):
            if kept := journal.rows_of(batch):
                record(batch, kept)
            else:
                waiting.append(batch)
        with closing(on_cluster(waiting, scheduler) if scheduler else locally(waiting, workers)) as results:
            for batch, finished in results:
                journal.keep(batch, finished)
                record(batch, finished)
        for number in numbers:
            own = [rows[number][source] for source in sources if source in rows[number]]
            designs[number] = scored(provisioned(space, number), own, [s.label for s in sources], budgets)
        return [designs[number] for number in numbers]

    if count < space.size:
        search_designs(space, budgets, count, seed, estimate)
    else:
        estimate(range(count))
    order = sorted(designs)
    table = [rows[number][source] for source in sources for number in order if source in rows[number]]
    result = judged(space, [designs[number] for number in order], table, budgets)
    if data[0]:
        result = replace(result, notes=(data[0].description, *result.notes))
    if save:
        try:
            save(result)
        except OutputError as cause:
            raise OutputError(f"{cause}. {RESUMES}") from cause
    journal.discard()
    return result


def _accuracy_data(
    models: int, inputs: Sequence[PathLike], labels: Sequence[PathLike], quantize: bool
) -> list[AccuracyData]:
    if labels and not inputs:
        raise InputError("--labels needs --input: accuracy on seeded random samples would mean nothing")

    def for_each_model(option: str, paths: Sequence[PathLike]) -> list[str | None]:
        if isinstance(paths, str | os.PathLike) or len(paths) not in (0, 1, models):
            raise InputError(f"{option} needs a list of one file for all the models, or of one for each")
        found: list[str | None] = [str(Path(path).absolute()) for path in paths] or [None]
        return found * (models // len(found))

    pairs = zip(for_each_model("--input", inputs), for_each_model("--labels", labels), strict=True)
    return [AccuracyData(samples, classes, quantize) for samples, classes in pairs]


def _require_coefficients(space: DesignSpace, budgets: Budgets) -> None:
    """Refuse a budget that no design could be held to, before any time is spent."""
    for table, limit in (("energy", budgets.energy_uj), ("area", budgets.area_mm2)):
        is_swept = any(name.split(".")[0] == table for name in space.grid)
        if limit is not None and not is_swept and not any(getattr(each, table) for each in space.targets):
            names = ", ".join(target.name for target in space.targets)
            raise InputError(f"a budget for {table} needs an [{table}] table, and there is none in {names}")
