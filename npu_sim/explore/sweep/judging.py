"""Scores each design on all the models, and finds the front and the cheapest design within the budgets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npu_sim.errors import TargetError
from npu_sim.explore.sweep.results import Budgets, Design, Metric, Miss, SweepResult, SweepRow
from npu_sim.explore.sweep.space import DesignSpace
from npu_sim.machine.energy.area import area_mm2
from npu_sim.target.loader import load_target

_PRICES: tuple[Metric, ...] = ("area_mm2", "macs_per_cycle", "memory_bytes")


def provisioned(space: DesignSpace, number: int) -> Design:
    """A design with the figures that need no estimate."""
    base, settings = space.design(number)
    design = Design(number, base.name, settings, base)
    try:
        target = load_target(base, settings)
    except TargetError as error:
        return replace(design, reason=str(error))
    return replace(
        design,
        area_mm2=area_mm2(target),
        macs_per_cycle=target.macs_per_cycle,
        memory_bytes=sum(memory.size_bytes for memory in target.memory.on_chip.values()),
    )


def scored(design: Design, rows: Sequence[SweepRow], models: Sequence[str], budgets: Budgets) -> Design:
    """`design` with the worst figures of its `rows`, or with the reason why it has none."""
    if design.reason:
        return design
    if blocked := [row for row in rows if row.status != "ok" or row.is_unbounded]:
        return replace(design, reason=f"{Path(blocked[0].model).name}: {blocked[0].reason}")
    if absent := [model for model in models if all(row.model != model for row in rows)]:
        return replace(design, reason=f"{Path(absent[0]).name} has another default target; give --target")

    def worst(name: str, pick: Any = max) -> float | None:
        values = [getattr(row, name) for row in rows]
        return None if None in values else pick(values)

    design = replace(
        design,
        latency_ms=worst("latency_ms"),
        energy_uj=worst("energy_uj"),
        energy_is_partial=any(row.energy_is_partial for row in rows),
        accuracy=worst("accuracy", min),
        accuracy_loss=worst("accuracy_loss"),
    )
    over = [(figure, limit) for figure, limit in budgets.limits.items() if at_most(design, figure) > limit]
    return replace(design, misses=tuple(_miss(design, rows, figure, limit) for figure, limit in over))


def _miss(design: Design, rows: Sequence[SweepRow], figure: Metric, limit: float) -> Miss:
    value = getattr(design, figure)
    if figure == "energy_uj" and design.energy_is_partial and (value or 0) <= limit:
        row = next(row for row in rows if row.energy_is_partial)
        return Miss(figure, limit, row.energy_uj or 0, row.model)
    if figure == "area_mm2" or value is None:
        return Miss(figure, limit, value)
    row = max(rows, key=lambda row: getattr(row, figure))
    causes = {"latency_ms": row.bound, "energy_uj": next(iter(row.energy_causes or ()), "")}
    return Miss(figure, limit, value, row.model, causes.get(figure, ""))


def at_most(design: Design, figure: Metric) -> float:
    """An upper bound, so that a figure which is not known in full meets no budget and beats no other."""
    value = getattr(design, figure)
    return math.inf if value is None or (figure == "energy_uj" and design.energy_is_partial) else value


def excess(design: Design) -> float:
    """The largest share by which a budget is exceeded. A loss of accuracy is a share already."""
    shares = [0.0]
    for miss in design.misses:
        if miss.value is None or miss.value <= miss.limit:
            shares.append(math.inf)
        else:
            shares.append((miss.value - miss.limit) / (1 if miss.figure == "accuracy_loss" else miss.limit))
    return max(shares)


def distance_from_budgets(design: Design) -> tuple[float, ...]:
    """A design that is too slow is nearer than one that gives wrong answers."""
    return any(miss.figure == "accuracy_loss" for miss in design.misses), excess(design), len(design.misses)


def axes_of(designs: Sequence[Design], budgets: Budgets) -> tuple[Metric, ...]:
    """Energy and area are axes if they have a budget, or if every contender has coefficients for them."""

    def has(design: Design, figure: Metric) -> bool:
        return getattr(design, figure) is not None or (figure == "energy_uj" and design.energy_is_partial)

    contenders = [design for design in designs if all(has(design, figure) for figure in budgets.limits)]

    def is_known(figure: Metric) -> bool:
        has_coefficients = all(has(design, figure) for design in contenders)
        is_bounded = any(at_most(design, figure) < math.inf for design in contenders)
        return figure in budgets.limits or (has_coefficients and is_bounded)

    axes: list[Metric] = ["latency_ms"]
    axes += ["energy_uj"] if is_known("energy_uj") else []
    axes += _PRICES[:1] if is_known("area_mm2") else _PRICES[1:]
    axes += ["accuracy_loss"] if is_known("accuracy_loss") else []
    return tuple(axes)


def price(design: Design, axes: Sequence[Metric]) -> tuple[float, ...]:
    """The area; without one, the MACs and then the memory."""
    return tuple(at_most(design, figure) for figure in _PRICES if figure in axes)


def judged(space: DesignSpace, designs: list[Design], rows: list[SweepRow], budgets: Budgets) -> SweepResult:
    rows_of = defaultdict(list)
    for row in rows:
        rows_of[row.design].append(row)
    candidates = [design for design in designs if not design.reason]
    axes = axes_of(candidates, budgets)
    others: list[Metric] = [figure for figure in ("accuracy_loss", "energy_uj") if figure in axes]

    def cheapness(design: Design) -> tuple[float, ...]:
        """Every axis comes before the tie-breaks, so a design sorts before all those that it dominates."""
        own = rows_of[design.number]
        return (
            *price(design, axes),
            *(at_most(design, figure) for figure in others),
            design.latency_ms or 0,
            sum(row.energy_uj or 0 for row in own),
            sum(row.latency_ms or 0 for row in own),
        )

    front: dict[int, list[float]] = {}
    for design in sorted(candidates, key=cheapness):
        costs = [at_most(design, figure) for figure in axes]
        if not any(all(a <= b for a, b in zip(kept, costs, strict=True)) for kept in front.values()):
            front[design.number] = costs
    designs = [replace(design, pareto=design.number in front) for design in designs]
    best = nearest = None
    if budgets.limits:
        ranked = sorted((design for design in designs if design.pareto), key=cheapness)
        best = next((design for design in ranked if design.meets_budgets), None)
        if best is None:
            nearest = (
                min(ranked, key=distance_from_budgets) if ranked else _closest_to_running(designs, rows_of)
            )
    notes = [*dict.fromkeys(f"Energy: {row.energy_note}." for row in rows if row.energy_note)]
    if best and (free := _free_fields(space, best, axes)):
        notes.append(f"The cost takes no account of {', '.join(free)}.")
    return SweepResult(
        list(space.grid),
        [replace(row, pareto=row.design in front) for row in rows],
        designs=designs,
        grid_size=space.size,
        axes=axes,
        budgets=budgets,
        best=best,
        nearest=nearest,
        notes=tuple(notes),
    )


def _closest_to_running(designs: Sequence[Design], rows_of: dict[int, list[SweepRow]]) -> Design | None:
    """The design on which the fewest models fail or do not fit, and of those the one with most memory."""

    def failures(design: Design) -> tuple[int, int]:
        return sum(row.status != "ok" for row in rows_of[design.number]), -(design.memory_bytes or 0)

    return min(designs, key=failures, default=None)


def _free_fields(space: DesignSpace, design: Design, axes: Sequence[Metric]) -> list[str]:
    """The swept fields that leave this design's price as it is, such as the DRAM's bandwidth."""
    position = space.position_of(design.number)
    free: list[str] = []
    for at, names in enumerate(space.dimensions, 1):
        steps = {0, space.shape[at] - 1} - {position[at]}
        ends = [provisioned(space, space.number_at((*position[:at], i, *position[at + 1 :]))) for i in steps]
        if {price(end, axes) for end in ends if not end.reason} == {price(design, axes)}:
            free += names
    return free
