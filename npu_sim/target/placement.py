"""Puts the weights and the arena into the memories that a user names, or that Vela's settings imply.

An NPU works on `memory.sram` and `memory.external`, and a chip's other memories wait in `[storage]`. Placing
exchanges these tables, so that nothing after the loader needs to know of the choice.
"""

import functools
import math
from typing import Any

from npu_sim.errors import TargetError
from npu_sim.target.memory import MemorySpec, Storage
from npu_sim.target.schema import Target
from npu_sim.target.vela import Vela

Fields = dict[str, Any]

_DURATIONS = ("rate_window_cycles", "read_latency_cycles", "write_latency_cycles")
CLOCKED = ("bytes_per_cycle", *_DURATIONS)
"""The fields of a memory that count cycles of its own clock."""
_SAME_RATE, _SAME_LATENCY = 0.15, 0.5
"""Arm's settings differ from the systems that Arm's FVPs simulate by up to these shares."""


def placed(target: Target, weights_in: str | None = None, arena_in: str | None = None) -> Target:
    """The target with its weights and its arena in these memories. One that is not named stays if it can."""
    sram, external = target.memory.sram, target.memory.external
    own, outer = sram.name or "sram", external.label if external else None
    pool = {name: each.model_dump() for name, each in target.storage.items()}
    pool[own] = sram.model_dump(include=set(MemorySpec.model_fields)) | {"volatile": True}
    if external and outer:
        pool[outer] = external.model_dump(include=set(Storage.model_fields))
        pool[outer]["volatile"] |= external.writable
    aliases = {"external": outer} if outer else {}
    weights, arena = (
        name and _known(target, option, aliases.get(str(name).lower(), name), list(pool))
        for option, name in (("weights", weights_in), ("arena", arena_in))
    )
    # A U55 cannot write through its second port, so its arena takes the place of the SRAM on the first.
    has_cache = not str(target.npu.configuration).startswith("ethos-u55")
    weights = weights or outer or own
    arena = arena or (outer if external and external.writable and weights == outer else own)
    assert arena
    if not pool[arena].get("volatile"):
        choices = ", ".join(name for name, table in pool.items() if table.get("volatile"))
        raise TargetError(f"the arena needs RAM, which {arena} is not. It can be in: {choices}")
    is_cached = has_cache and arena != own
    if is_cached and weights != arena:
        raise TargetError(f"with the arena in {arena}, the weights must be there too, not in {weights}")
    first = own if is_cached else arena
    inner = sram.model_dump() | pool.pop(first)
    del inner["volatile"]
    memory: Fields = {**target.memory.model_dump(), "sram": inner, "external": None}
    if first != own:
        inner["name"] = first
    if weights != first:
        overflow = external.overflow if external and not weights_in else None
        memory["external"] = pool.pop(weights) | {
            "writable": is_cached,
            "direct_access": external.direct_access if external else bool(target.npu.configuration),
            "overflow": overflow if overflow in pool else None,
        }
        if external and weights == outer and is_cached == external.writable:
            memory["external"]["volatile"] = external.volatile
        else:
            memory["external"]["name"] = weights
    return _changed(target, memory=memory, storage=pool)


def _known(target: Target, what: str, name: Any, names: list[str]) -> str:
    for known in names:
        if known.lower() == str(name).lower():
            return known
    raise TargetError(f"{target.name} has no memory '{name}' for the {what}, only {', '.join(sorted(names))}")


def _changed(target: Target, **tables: Any) -> Target:
    fields = target.model_dump(mode="json") | tables
    if fields["energy"] and not fields["memory"]["external"]:
        fields["energy"]["memory"].pop("external", None)
    return Target.model_validate(fields)


def holding(target: Target, external_bytes: int) -> Target:
    """The target itself, or the one with the weights in their `overflow` memory if they need it."""
    external = target.memory.external
    if external and external.overflow and external_bytes > external.size_bytes:
        return _overflowed(target, external.overflow)
    return target


_overflowed = functools.lru_cache(64)(placed)


def with_mode_for(target: Target, before: Target) -> Target:
    """Drop Vela's memory mode, and so derive it anew, if it was meant for the memories `before`."""
    external, old = target.memory.external, before.memory.external
    stays = external and old and (external.label, external.writable) == (old.label, old.writable)
    if stays or (not external and target.vela.memory_of("const") == "Sram"):
        return target
    return target.model_copy(update={"vela": target.vela.model_copy(update={"memory_mode": None})})


def weights_by_mode(target: Target, before: Vela) -> str | None:
    """Where the weights move for Vela's memory mode. None if they stay.

    A chip whose own mode is Sram_Only may link its weights into an on-chip flash, and then they stay there.
    """
    wanted, external = target.vela.memory_of("const"), target.memory.external
    if wanted == "Sram":
        return None if before.memory_of("const") == "Sram" else target.memory.sram.name or "sram"
    return next(iter(target.storage), None) if wanted and not external else None


def on_system(target: Target) -> Target:
    """One of Arm's stock NPUs with the clock and the memories of Vela's system, where these are others."""
    system, memory = target.vela.system, target.memory.model_dump()
    is_u55 = str(target.npu.configuration).startswith("ethos-u55")
    for table in ("sram", "external"):
        ports = [system.get(port, "Sram").lower() for port in ("axi0_port", "axi1_port")]
        kind = "sram" if table == "sram" else next((each for each in ports if each != "sram"), None)
        if not (ours := memory[table]) or f"{kind}_clock_scale" not in system:
            continue
        width = (8 if is_u55 else 16) * max(int(system.get(f"{kind}_ports_used", 1)), 1)
        rate = width * float(system[f"{kind}_clock_scale"])
        latency = float(system.get(f"{kind}_read_latency", ours["read_latency_cycles"]))
        if table == "external" and kind != "dram":
            ours["writable"] = False
        is_as_fast = math.isclose(rate, ours["bytes_per_cycle"], rel_tol=_SAME_RATE)
        if is_as_fast and math.isclose(latency, ours["read_latency_cycles"], rel_tol=_SAME_LATENCY):
            continue
        ours |= {"bytes_per_cycle": rate, "rate_window_cycles": 0, "open_share": 1}
        for side in ("read", "write"):
            ours[f"{side}_latency_cycles"] = int(system.get(f"{kind}_{side}_latency", 0))
    clock_mhz = float(system.get("core_clock", target.npu.clock_mhz * 1e6)) / 1e6
    npu, host = (
        each.model_dump(mode="json") | {"clock_mhz": clock_mhz} for each in (target.npu, target.host)
    )
    return _changed(target, memory=memory, npu=npu, host=host)


def on_npu_clock(table: Fields, npu_mhz: float) -> Fields:
    """A memory's table with the same speed, counted in the NPU's cycles."""
    period = npu_mhz / table["clock_mhz"]
    durations = {name: table[name] * period for name in _DURATIONS if name in table}
    return table | durations | {"bytes_per_cycle": table["bytes_per_cycle"] / period, "clock_mhz": None}
