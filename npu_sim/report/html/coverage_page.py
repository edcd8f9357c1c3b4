"""The page of functional coverage."""

from npu_sim.model import PathLike
from npu_sim.report import coverage as wording
from npu_sim.report.html.colours import BLUE, ORANGE
from npu_sim.report.html.page import figure, label, titled, write_page
from npu_sim.vectors.coverage.record import Coverage


def write_coverage_page(coverage: Coverage, path: PathLike, goal: float | None = None) -> None:
    groups = coverage.groups
    parts = {
        ("Hit", BLUE): [each.closed for each in groups.values()],
        ("Empty", ORANGE): [len(each.empty) for each in groups.values()],
        ("Unreachable", "#c5ccd4"): [len(each.bins) - each.reachable for each in groups.values()],
    }
    bar = {"type": "bar", "orientation": "h", "y": list(map(label, groups))}
    bars = [bar | {"name": name, "x": counts, "marker": {"color": c}} for (name, c), counts in parts.items()]
    height = 90 + 24 * len(groups)
    write_page(
        path,
        "coverage.html",
        title=f"Coverage of {coverage.target}",
        coverage=coverage,
        passed=coverage.percent >= (goal or 0),
        headline=wording.headline(coverage, goal),
        by_group=figure(bars, titled("Bins"), {"autorange": "reversed"}, barmode="stack", height=height),
        share=wording.share,
    )
