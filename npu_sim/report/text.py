"""Figures, users' names and compilers' names as text."""

import math

KIB = 1024


def printable(text: str, lines: bool = False) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    kept = "\n" if lines else ""
    return "".join(c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    if count < KIB:
        return f"{count:.0f} B"
    return f"{count / KIB:.1f} KiB" if count < KIB**2 else f"{count / KIB**2:.2f} MiB"


def format_ms(milliseconds: float) -> str:
    return f"{milliseconds:,.3f} ms" if milliseconds >= 0.01 or not milliseconds else f"{milliseconds:.2g} ms"


def format_uj(microjoules: float) -> str:
    return f"{_significant(microjoules)} uJ"


def format_mm2(area: float) -> str:
    return f"{_significant(area)} mm2"


def _significant(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


def format_sqnr(decibels: float) -> str:
    return "exact" if decibels == math.inf else f"{decibels:.1f} dB"


def program_of(compiler: str | None, vela_version: str | None) -> str:
    """Name the program that a result is about."""
    if compiler == "vela":
        return f"Vela {vela_version}'s program" if vela_version else "Vela's program"
    return "every layer on the host" if compiler == "cpu" else "npu-sim's own plan"


def memory_name(memory: str) -> str:
    return {"sram": "SRAM", "external": "external memory"}.get(memory, memory)
