"""How far a target's timing is known to be right."""

import zlib
from typing import Any

from npu_sim.target.schema import Target

# These change what fits, or how long a cycle lasts, but not how many cycles a program takes.
_NOT_TIMING: dict[str, Any] = {
    "npu": {"clock_mhz": True},
    "memory": {name: {"size_bytes"} for name in ("sram", "external")},
}


def fingerprint(target: Target) -> str:
    """A checksum of the fields that decide a program's cycles."""
    fields = target.model_dump_json(include={"npu", "memory"}, exclude=_NOT_TIMING, exclude_defaults=True)
    return f"{zlib.crc32(fields.encode()):08x}"


def describe_validation(target: Target, compiler: str | None = None, host_share: float = 0) -> str:
    known = target.validation
    if known is None:
        return "not validated against measurements"
    if known.fingerprint != fingerprint(target):
        return f"not validated: timing fields were changed after the comparison with {known.against}"
    networks = f"{known.networks} network{'s' * (known.networks > 1)}"
    errors = f"median error {known.median_error_percent:g}%, worst {known.worst_error_percent:g}%"
    if not known.held_out:
        return f"calibrated against {known.against} on {networks}, not validated on others: {errors}"
    sentence = f"validated against {known.against} on {networks}, each left out of the fit: {errors}"
    if known.own_compiler_error_percent is None:
        return f"{sentence} on Vela's programs"
    own = f"median {known.own_compiler_error_percent:g}% with npu-sim's own compiler"
    return f"{sentence} on Vela's programs; {own}"
