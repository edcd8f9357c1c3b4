"""Says which measurements validate a result's timing, and detects timing fields changed since then."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from npu_sim.target.host import Kernels
from npu_sim.target.measured import Validation
from npu_sim.target.schema import Target

HOST_PREFIX = "host "
"""Sets a kernel of the host apart from the NPU's work of the same name."""
_MOST_WITHOUT_ERRORS, _MOST_UNMEASURED = 0.1, 0.5
"""The shares of a latency beyond which a range would say more than is known."""


def fingerprint(target: Target) -> str:
    """A checksum of the fields that decide a program's cycles, and then the driver's overhead."""
    # These change what fits, a value, or how long a cycle lasts, but not how many cycles a program takes.
    # The NPU's clock does change that once a memory has a clock of its own.
    untimed: dict[str, Any] = {
        "npu": set() if any(each.clock_mhz for each in target.memories.values()) else {"clock_mhz"},
        "engine": {name: {"datapath"} for name in target.engine},
        "memory": {name: {"size_bytes", "name", "volatile", "overflow"} for name in target.memories},
    }
    fields = target.model_dump_json(include=set(untimed), exclude=untimed, exclude_defaults=True)
    return f"{zlib.crc32(fields.encode()):08x}:{target.host.driver_overhead_us:g}"


def host_fingerprint(kernels: Kernels) -> str:
    """A checksum of a kernel library's rates."""
    return f"{zlib.crc32(kernels.model_dump_json(exclude={'validation'}).encode()):08x}"


def latency_range(
    target: Target, compiler: str, npu_ms: float, host_ms: float, unmeasured_share: float = 0
) -> tuple[float, float] | None:
    """The latencies that the extremes of the measured errors would give, for the NPU and the host apart.

    `npu_ms` includes the driver. There is no range if measurements cover too little of the latency.
    """
    parts = ((npu_ms, _of_npu(target, compiler)), (host_ms, _of_host(target)))
    unknown = sum(time for time, known in parts if not known)
    if unknown >= _MOST_WITHOUT_ERRORS * (npu_ms + host_ms) or unmeasured_share > _MOST_UNMEASURED:
        return None
    low, high = (sum(time * known.factors[end] for time, known in parts if known) for end in (0, 1))
    return low + unknown, high + unknown


def describe_validation(
    target: Target,
    compiler: str | None = None,
    host_share: float = 0,
    unmeasured_shares: Mapping[str, float] | None = None,
) -> str:
    """The sentence that says how far one result is validated.

    The target's validation covers programs of its own compiler, and the NPU's time alone; the host's kernels
    have their own. `host_share` is the part of the latency that the host's layers take, and
    `unmeasured_shares` that of each engine, kind of work or kernel that no measurement covers.
    """
    if _is_what_if(target, compiler):
        return "not validated: this is a what-if plan by npu-sim's own compiler; a board runs Vela's program"
    host, gaps = _of_host(target), defaultdict[str, float](float)
    for name, share in (unmeasured_shares or {}).items():
        gaps[_place_of(name, target)] += share
    if compiler == "cpu" or host_share == 1:
        if not host:
            return "not validated: every layer runs on the host, whose times are rough"
        clauses = [_describe(host)]
    else:
        clauses = [_describe_target(target)]
        if host and host_share:
            clauses.append(f"the host's {_percent(host_share)} of the latency is {_describe(host)}")
        else:
            gaps.pop(_place_of(HOST_PREFIX, target), None)
            gaps["on the host"] = host_share
    listed = [f"the {_percent(share)} of the latency {where}" for where, share in gaps.items() if share]
    if listed and not clauses[-1].startswith(("not validated against", "not validated:")):
        clauses.append(f"not validated for {', or '.join(listed)}")
    return "; ".join(clauses)


def _percent(share: float) -> str:
    return f"{max(share, 0.01):.0%}"


def _place_of(name: str, target: Target) -> str:
    if name.startswith(HOST_PREFIX):
        return "in host kernels whose rates are assumed"
    return f"on engine {name}" if name in target.engines else f"in {name} layers"


def _is_what_if(target: Target, compiler: str | None) -> bool:
    return compiler == "npu-sim" and bool(target.npu.configuration)


def _of_npu(target: Target, compiler: str) -> Validation | None:
    known = target.validation
    holds = known and known.covers(fingerprint(target)) and not _is_what_if(target, compiler)
    return known if holds else None


def _of_host(target: Target) -> Validation | None:
    kernels = target.host.kernels
    known = kernels.validation if kernels else None
    return known if kernels and known and known.fingerprint == host_fingerprint(kernels) else None


def _describe_target(target: Target) -> str:
    known = target.validation
    if known is None:
        return "not validated against measurements"
    if not known.covers(fingerprint(target)):
        return f"not validated: timing fields were changed after the comparison with {known.against}"
    return _describe(known)


def _describe(known: Validation) -> str:
    counts = {"network": known.networks, "layer": known.layers}
    measured = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    errors = f"median error {known.median_error_percent:g}%, worst {known.worst_error_percent:g}%"
    if known.stand_in:
        return f"not validated on this hardware, but compared with {known.against} on {measured}: {errors}"
    if not known.held_out:
        return f"calibrated against {known.against} on {measured}, not validated on others: {errors}"
    return f"validated against {known.against} on {measured}, each left out of the fit: {errors}"
