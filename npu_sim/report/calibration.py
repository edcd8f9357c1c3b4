"""A fitted target on the terminal: its constants, and the error before and after the fit."""

from rich.console import RenderableType

from npu_sim.explore.fitting.calibrate import TargetFit
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import program_of

_LARGEST_GOOD_ERROR_PERCENT = 10


def describe(fit: TargetFit) -> list[RenderableType]:
    rows = [
        (
            short_name(each.model),
            program_of(each.compiler, fit.vela_version),
            each.figure,
            f"{each.measured:,.9g}",
            "" if each.before is None else f"{each.before / each.measured - 1:+.1%}",
            f"{each.error_percent:+.1f}%",
        )
        for each in fit.comparisons
    ]
    lines = [
        f"{name} = {value:g}" + (f" (was {fit.before[name]:g})" if name in fit.before else "")
        for name, value in fit.constants.items()
    ]
    if not lines:
        lines.append(f"No constant of {fit.base.name} was changed: none explains the figures much better.")
    if any(abs(each.error_percent) > _LARGEST_GOOD_ERROR_PERCENT for each in fit.comparisons):
        lines.append("Large errors remain. Check the target's MACs and clock, and that these programs ran.")
    headers = ("Model", "Program", "Figure", "Measured", "Error before", "Error after")
    return [table(headers, rows, ("Model", "Program", "Figure")), "", *lines]
