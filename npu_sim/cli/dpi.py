from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim.cli.options import AsJson, Settings, parse_pairs
from npu_sim.cli.output import print_json, show


def dpi(
    target: Annotated[str, typer.Option("--target", metavar="NAME|FILE")] = "reference",
    settings: Settings = None,
    output_dir: Annotated[Path, typer.Option("--output-dir", metavar="DIR")] = Path("dpi"),
    as_json: AsJson = False,
) -> None:
    """Write the target's datapath as C, with a DPI-C package for SystemVerilog."""
    written = npu_sim.write_dpi(npu_sim.load_target(target, parse_pairs("--set", settings)), output_dir)
    if as_json:
        print_json({"version": 1, "files": list(map(str, written))})
    else:
        show(*(f"Wrote {path}" for path in written))
