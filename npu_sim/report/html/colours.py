"""The colour of each cause, which is the same in every chart of every page."""

import colorsys
import zlib

from npu_sim.machine.timing.pipeline import Cause

BLUE, ORANGE, GREEN, RED, GREY = "#2a6fb0", "#e08a1e", "#2f9160", "#c2453d", "#6c7a89"

_OF_CAUSE: dict[str, str] = {
    Cause.MAC: ORANGE,
    Cause.WEIGHT_FEED: "#7d5bb5",
    Cause.SLICE_CHANGES: "#c75c9e",
    Cause.INPUT_BUFFER: "#8a9a2b",
    Cause.OUTPUT_STAGE: RED,
    Cause.SRAM: GREEN,
    Cause.EXTERNAL: BLUE,
    Cause.DMA: "#7fb8e6",
    Cause.CONTENTION: "#7a4a21",
    Cause.COMMANDS: "#c9c23a",
    Cause.FILL: "#9ed3a6",
    Cause.DRAIN: "#f0b3a8",
    "buffers": "#1f9aa8",
    "leakage": "#a89f91",
    "host": "#343d48",
    "driver": GREY,
    "later turns": "#c3cad3",
    "overlapped": "#c3cad3",
}


def cause_colour(cause: str) -> str:
    """A target's own memories and engines add causes, whose hue then follows from the name alone."""
    if cause in _OF_CAUSE:
        return _OF_CAUSE[cause]
    digest = zlib.crc32(cause.encode(errors="replace"))
    # The usual causes are muted and fill the reds and yellows, so these are vivid and avoid those hues.
    hue, lightness = (80 + digest % 240) / 360, (0.22, 0.45, 0.68)[digest // 240 % 3]
    return "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, 1)).hex()
