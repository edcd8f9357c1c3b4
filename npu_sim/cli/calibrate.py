from pathlib import Path
from typing import Annotated

import typer

from npu_sim.cli.options import (
    AsJson,
    ModelOptions,
    TargetChanges,
    TargetName,
    TargetOptions,
    VelaPath,
    grouped,
)
from npu_sim.cli.output import print_json, show
from npu_sim.files import reserve_outputs


@grouped
def calibrate(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="MEASUREMENTS...",
            help="CSV files with the columns model, and npu_cycles, latency_ms or energy_uj; or the --json "
            "output of board check or board import.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The target file to write.")],
    changes: TargetChanges,
    target: TargetName = None,
    vela: VelaPath = None,
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--fit", metavar="KEY", help="Fit this field. Default: the fewest that explain the figures."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a target's memory and overhead constants, and its energy coefficients, to your measurements."""
    from npu_sim.explore.fitting.calibrate import calibrate as fit
    from npu_sim.explore.fitting.measurements import read_measurements
    from npu_sim.report import calibration as report

    reserve_outputs([output])
    measurements = [measurement for path in files for measurement in read_measurements(path)]
    base = TargetOptions(target, changes.settings).open(ModelOptions().open(Path(str(measurements[0].model))))
    calibration = fit(measurements, base, fields or ())
    calibration.save(output)
    if as_json:
        print_json(calibration.to_dict() | {"output": str(output)})
    else:
        show(*report.describe(calibration), f"Wrote {output}")
