"""Checks that a target's engines and memories name one another, and that data can get to each of them."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import EngineKind
from npu_sim.target.engine import DEFAULT_DMA, MAIN_ENGINE
from npu_sim.target.memory import Role

if TYPE_CHECKING:
    from npu_sim.target.schema import Target

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# A Program and its reports already give these names a meaning.
_RESERVED = {"engine": (MAIN_ENGINE, "compute", "host"), "memory": ("table", "stream", "host")}


def faults_of(target: "Target") -> list[str]:
    """One sentence for each fault. Paths are followed only once every name on them is known."""
    faults = [*_bad_names(target), *_unknown_names(target)] or [*_bad_streams(target), *_dead_ends(target)]
    return [*faults, *_idle_arithmetic(target)]


def table_of(engine: str) -> str:
    return engine if engine == MAIN_ENGINE else f"engine.{engine}"


def _bad_names(target: "Target") -> Iterator[str]:
    for table, names in (("engine", target.engine), ("memory", target.memories)):
        for name in names:
            if not _NAME.fullmatch(name):
                yield f"{table} {name!r}: a name is a letter, followed by letters, digits, '_' and '-'"
            elif name in _RESERVED[table]:
                yield f"{table}.{name}: the names {', '.join(_RESERVED[table])} are reserved"
    if (engine := target.engine.get(DEFAULT_DMA)) and engine.kind is not EngineKind.DMA:
        yield f"engine.{DEFAULT_DMA}.kind is '{engine.kind}', but that name is reserved for a DMA engine"


def _unknown_names(target: "Target") -> Iterator[str]:
    engines, memories = target.engines, target.memories
    for name, engine in engines.items():
        for memory in engine.memories or ():
            if memory not in memories:
                yield f"{table_of(name)}.memories has '{memory}', and the memories are {', '.join(memories)}"
        if (sink := engine.streams_into) is not None and sink not in engines:
            yield f"{table_of(name)}.streams_into is '{sink}', and the engines are {', '.join(engines)}"


def _bad_streams(target: "Target") -> Iterator[str]:
    engines = target.engines
    for name, engine in engines.items():
        path = [name]
        while (sink := engines[path[-1]].streams_into) is not None and sink not in path:
            path.append(sink)
        if sink == name == min(path):
            yield f"{table_of(name)}.streams_into goes round in a circle: {' -> '.join([*path, name])}"
        if (sink := engine.streams_into) and engines[sink].kind in (EngineKind.MAC_ARRAY, EngineKind.DMA):
            yield (
                f"{table_of(name)}.streams_into is '{sink}', of the kind '{engines[sink].kind}'; "
                "only a vector, pooling or table engine takes a stream"
            )


def _dead_ends(target: "Target") -> Iterator[str]:
    engines, on_chip = target.engines, target.memory.on_chip
    movers = [name for name, engine in engines.items() if engine.kind is EngineKind.DMA]
    fed = {engine.streams_into for engine in engines.values()}
    own_buffer = "sram" if target.npu.waits_for_input else None
    used = {own_buffer}
    for name, engine in engines.items():
        if name in movers:
            continue
        reached = target.reach(name)
        used.update(outer for memory in reached for outer in target.memory.outwards_from(memory))
        needs = {
            Role.INPUTS: name not in fed,
            Role.WEIGHTS: engine.kind is EngineKind.MAC_ARRAY,
            Role.RESULTS: engine.streams_into is None,
        }
        for role in filter(needs.get, needs):
            if not any(target.may_hold(memory, role) for memory in reached):
                yield f"{table_of(name)} reaches no memory that holds {role}; it reaches {_listed(reached)}"
    for name, spec in on_chip.items():
        ends = {name, spec.filled_from}
        if name not in used:
            yield f"memory.{name} is out of reach: no engine lists it, or a memory that is filled from it"
        elif name == own_buffer:
            if spec.filled_from not in target.reach(MAIN_ENGINE):
                yield f"npu.waits_for_input fills sram from {spec.filled_from}, which npu does not reach"
        elif ends <= set(target.memories) and not any(ends <= set(target.reach(each)) for each in movers):
            yield f"memory.{name} is filled from {spec.filled_from}, but no DMA engine reaches both"


def _idle_arithmetic(target: "Target") -> Iterator[str]:
    """Settings of a datapath that no operator on its engine would read, and ambiguous stage names."""
    declared = {name: engine.datapath for name, engine in target.engine.items() if engine.datapath}
    datapaths, owners = {MAIN_ENGINE: target.datapath, **declared}, dict[str, str]()
    has_stages = any(datapath.stages for datapath in datapaths.values())
    for name, datapath in datapaths.items():
        table, engine = "datapath" if name == MAIN_ENGINE else f"engine.{name}.datapath", target.engines[name]
        for stage in datapath.stages:
            if (owner := owners.setdefault(stage.name, table)) != table:
                yield f"{table} has a stage named '{stage.name}', and so has {owner}"
        if datapath.saturates_each_addition and not (has_stages and engine.kind is EngineKind.MAC_ARRAY):
            yield f"{table}.saturates_each_addition would have no effect: it needs a MAC array, and stages"
        for field in ("rounding", "multiplier_bits"):
            is_set = getattr(datapath, field) != getattr(Datapath, field)
            if (
                is_set
                and name != MAIN_ENGINE
                and (engine.operators == "all" or "RESCALE" not in engine.operators)
            ):
                yield f"{table}.{field} would have no effect: engine.{name}.operators does not name RESCALE"
    for name, engine in target.engine.items():
        own = [stage.name for stage in engine.datapath.stages] if engine.datapath else []
        for slow in engine.slow_stages:
            if slow.name not in own:
                yield f"engine.{name}.slow_stages has '{slow.name}', and its stages are {_listed(own)}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"
