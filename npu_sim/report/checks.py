"""A comparison with an oracle, in words and on the terminal."""

from collections.abc import Hashable, Mapping, Sequence

from rich.console import RenderableType

from npu_sim.check.results import CheckResult, LayerCheck, TensorCheck
from npu_sim.fixedpoint.difference import Difference
from npu_sim.report import differences, mismatch
from npu_sim.report.folding import Stretch, folded, stretches
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, format_sqnr


def verdict(result: CheckResult) -> str:
    oracle = f"{result.oracle.name} ({result.oracle.version})"
    inner, samples = counted(len(result.layers), "layer result"), counted(result.samples, "sample")
    return differences.verdict(result, oracle, f"the outputs and {inner} on {samples}", result.is_exact)


def findings(result: CheckResult) -> list[str]:
    """Where the difference starts and why, and what it does to the outputs."""
    lines, first = [], result.first_difference
    wrong = result.first_miscompiled
    if wrong:
        lines.append(f"First wrong layer: Vela miscompiled {wrong.layer}: {wrong.extent}.")
        lines.append(f"  Cause: {wrong.explanation}.")
    if first and first.departure:
        if first.departure != wrong:
            lines.append(f"First difference: {first.layer}: {first.departure.extent}.")
            lines.append(f"  Cause: {first.departure.explanation}.")
        lines += _place(first.own, "the source gives", "the stream")
    elif first:
        lines += [f"First difference: {first.layer}: {_extent(first, first.own)}.", *_place(first.own)]
        if first.rule:
            lines.append(f"  Our rule, from the arithmetic {result.arithmetic}: {first.rule}.")
        lines += [*_causes(first), *_later_errors(result, first)]
    lines += mismatch.findings(result.diagnosis, "tensor")
    for output in result.outputs:
        agreement = f"; top-1 agreement {output.top1_agreement:.1%}" if output.rankings else ""
        lines.append(f"Output '{output.tensor}': {_extent(output, output.total)}{agreement}.")
        lines += [] if first else _place(output.total)
    said = {str(each) for each in (wrong, first and first.departure) if each}
    return lines + [note for note in result.notes if note not in said]


def settings(result: CheckResult) -> str:
    given = ", ".join(f"{name}={value}" for name, value in result.oracle.settings.items())
    oracle = f"{result.oracle.name} {result.oracle.version} ({given})"
    compiler = f"Vela {result.vela_version or ''}".strip() if result.compiler == "vela" else result.compiler
    return f"Oracle: {oracle}. Target: {result.target}. Compiler: {compiler}."


def sections(result: CheckResult) -> differences.Sections:
    rows, notes = folded(result.layers, _row, _likeness, block_cells)
    figures = ("Differ", "Largest", "SQNR", "Own: differ", "Own: largest")
    headers = ("#", "Tensor", "Kind", *figures, "Explained by")
    tables: list[RenderableType] = [table(headers, rows, ("Tensor", "Kind", "Explained by"))] if rows else []
    tables += notes
    tables += [accuracy_table(result.accuracy)] if result.accuracy else []
    return differences.Sections(tables, [settings(result), *findings(result)], verdict(result))


def layer_stretches(result: CheckResult) -> list[Stretch[LayerCheck]]:
    return stretches(result.layers, _likeness)


def block_cells(rows: Sequence[LayerCheck]) -> tuple[str, ...]:
    """The differing values of a folded block in all, its largest error and its worst SQNR."""
    totals = [row.total for row in rows]
    return (
        f"{sum(each.differing for each in totals):,}",
        f"{max(each.largest_error for each in totals):.4g}",
        format_sqnr(min(each.sqnr_db for each in totals)),
        *_figures(Difference())[:2],
    )


def _likeness(row: LayerCheck) -> Hashable:
    """A row in which an error starts is like no other, so it is never folded."""
    return row.layer and row.layer.kind, row.total.elements, row.tensor if row.own.differing else None


def _row(row: LayerCheck) -> tuple[object, ...]:
    index, kind = (row.layer.index, row.layer.kind) if row.layer else ("", "")
    return index, short_name(row.tensor), kind, *_figures(row.total), *_figures(row.own)[:2], row.explained_by


def accuracy_table(accuracy: Mapping[str, float]) -> RenderableType:
    rows = [
        ("the target" if name == "model" else f"{name}, on a CPU", f"{share:.2%}")
        for name, share in accuracy.items()
    ]
    return table(("Computed by", "Top-1 accuracy"), rows, ("Computed by",))


def _causes(row: LayerCheck) -> list[str]:
    if row.stage_losses:
        return [f"  {name}: {loss}." for name, loss in row.stage_losses.items()]
    best = max(row.explanations, key=lambda each: each.explains_all, default=None)
    if best is None:
        return ["  " + differences.explained_by([], "the oracle's values here")]
    names = ", ".join(each.name for each in row.explanations)
    lines = [f"  The oracle's rule, as in {names}: {best.rule}."]
    if best.explains_all:
        lines.append(f"  With {best.option}, every layer matches on the samples examined.")
    return lines


def _later_errors(result: CheckResult, first: LayerCheck) -> list[str]:
    integers = (row for row in result.layers if not row.dtype.is_float)
    later = [row for row in integers if row.own.differing and row is not first and not row.departure]
    if not later:
        return []
    unexplained = ", ".join(str(row.layer.index) for row in later if row.layer and not row.explained_by)
    rest = f"no known rule explains layers {unexplained}" if unexplained else "a known rule explains each"
    lines = [f"Error also arises in {counted(len(later), 'later layer')}; {rest}."]
    worst = max(later, key=lambda row: row.own.differing / row.own.elements)
    if worst.stage_losses:
        lines += [
            f"The largest share differs in {worst.layer}: {_extent(worst, worst.own)}.",
            *_causes(worst),
        ]
    return lines


def _extent(row: TensorCheck, difference: Difference) -> str:
    if not difference.differing:
        return f"all {difference.elements:,} elements are equal"
    size = f"{difference.largest_error:.3g} ({row.allowed_error:.3g} passes)"
    largest = size if row.dtype.is_float else f"{difference.largest_error:,} LSB"
    return f"{difference.differing:,} of {difference.elements:,} elements differ, by up to {largest}"


def _place(difference: Difference, theirs: str = "theirs is", ours: str = "ours is") -> list[str]:
    if (at := difference.first) is None:
        return []
    where = f"in sample {at.sample} at coordinate {list(at.coordinate)}"
    where += f" (address +{at.byte_offset:#x} in the tensor)"
    return [f"  The first is {where}: {theirs} {at.theirs}, {ours} {at.ours}."]


def _figures(difference: Difference) -> tuple[str, str, str]:
    return f"{difference.differing:,}", f"{difference.largest_error:.4g}", format_sqnr(difference.sqnr_db)
