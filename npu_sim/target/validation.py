"""Says which measurements validate a result's timing, and detects timing fields changed since then."""

import zlib
from collections.abc import Mapping
from typing import Any

from npu_sim.target.host import Kernels
from npu_sim.target.schema import Target


def fingerprint(target: Target) -> str:
    """A checksum of the fields that decide a program's cycles, and then the driver's overhead."""
    # These change what fits, a value, or how long a cycle lasts, but not how many cycles a program takes.
    # The NPU's clock does change that once a memory has a clock of its own.
    untimed: dict[str, Any] = {
        "npu": set() if any(each.clock_mhz for each in target.memories.values()) else {"clock_mhz"},
        "engine": {name: {"datapath"} for name in target.engine},
        "memory": {name: {"size_bytes"} for name in target.memories},
    }
    fields = target.model_dump_json(include=set(untimed), exclude=untimed, exclude_defaults=True)
    return f"{zlib.crc32(fields.encode()):08x}:{target.host.driver_overhead_us:g}"


def host_fingerprint(kernels: Kernels) -> str:
    """A checksum of a kernel library's rates."""
    return f"{zlib.crc32(kernels.model_dump_json(exclude={'validation'}).encode()):08x}"


def describe_validation(
    target: Target,
    compiler: str | None = None,
    host_share: float = 0,
    unmeasured_shares: Mapping[str, float] | None = None,
) -> str:
    """The sentence that says how far one result is validated.

    Validation covers programs of the target's own compiler, and the NPU's time alone. `host_share` is the
    part of the latency that the host's layers take, and `unmeasured_shares` that of each engine or kind of
    work in `validation.unmeasured`.
    """
    if compiler == "npu-sim" and target.npu.configuration:
        return "not validated: this is a what-if plan by npu-sim's own compiler; a board runs Vela's program"
    if compiler == "cpu" or host_share == 1:
        return "not validated: every layer runs on the host, whose times are rough"
    sentence = _describe_target(target)
    shares = {
        f"on engine {name}" if name in target.engines else f"in {name} layers": share
        for name, share in (unmeasured_shares or {}).items()
    } | {"on the host": host_share}
    gaps = [f"the {max(share, 0.01):.0%} of the latency {where}" for where, share in shares.items() if share]
    if gaps and not sentence.startswith("not validated"):
        return f"{sentence}; not validated for {', or '.join(gaps)}"
    return sentence


def _describe_target(target: Target) -> str:
    known = target.validation
    if known is None:
        return "not validated against measurements"
    if known.fingerprint != fingerprint(target):
        return f"not validated: timing fields were changed after the comparison with {known.against}"
    counts = {"network": known.networks, "layer": known.layers}
    measured = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    errors = f"median error {known.median_error_percent:g}%, worst {known.worst_error_percent:g}%"
    if not known.held_out:
        return f"calibrated against {known.against} on {measured}, not validated on others: {errors}"
    return f"validated against {known.against} on {measured}, each left out of the fit: {errors}"
