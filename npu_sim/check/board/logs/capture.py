"""What a log holds, whichever firmware printed it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from npu_sim import files
from npu_sim.check.board.readings import BoardReading, Tensors

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\0")


class Damage(Exception):
    """Part of what the board printed for a run is missing from the log."""


@dataclass
class Run:
    """One inference whose tensors were printed."""

    line: int
    inputs: Tensors | None = None
    outputs: list[BoardReading] = field(default_factory=list)
    damage: str | None = None
    doubt: str | None = None
    """Why outputs that differ could be the capture's fault."""


@dataclass
class Capture:
    runs: list[Run] = field(default_factory=list)
    counters: list[dict[str, float]] = field(default_factory=list)
    """Each measurement, for one inference."""
    cycles_counter: str = ""
    """The counter that the estimate's `npu_cycles` stands for."""
    latency_ms: float | None = None
    default_inputs: list[Tensors] = field(default_factory=list)
    """What the firmware may have run on if it printed no input, the likeliest first."""
    may_be_channels_first: bool = False
    details: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_lines(path: Path) -> list[str]:
    """Without colour codes. The last is empty if the file ends in a newline. A UART's noise is no error."""
    text = files.read_bytes(path).decode("utf-8-sig", errors="replace")
    return re.split(r"\r*\n|\r", _TERMINAL_CODES.sub("", text))
