"""Refuses a target field that was given a value, but that nothing would read.

An inherited value may stay: a systolic array that extends a block array keeps its parent's micro-blocks.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from npu_sim.errors import TargetError
from npu_sim.target.array import Array, Bus, Dataflow
from npu_sim.target.schema import Target
from npu_sim.target.support import Support

_SYSTOLIC_ONLY = ("npu.array.rows", "npu.array.columns")
_BLOCKS_ONLY = tuple(
    f"npu.array.{name}" for name in Array.model_fields if name not in ("dataflow", "rows", "columns")
)
_FAST_DECODER = ("npu.array.fast_weights_per_cycle", "npu.bus.fast_weight_buffer_bytes")
_REQUEST_LIMITS = tuple(
    f"memory.{memory}.pending_{kind}" for memory in ("sram", "external") for kind in ("reads", "writes")
)
_OWN_COMPILER_ONLY = (
    *(f"support.{name}" for name in Support.model_fields),
    "npu.buffers.accumulator_bytes",
    "npu.buffers.max_block",
    "memory.external.direct_access",
)
_DEFAULTS = {
    "npu": {"array": Array.model_validate({}).model_dump(mode="json"), "bus": Bus().model_dump(mode="json")}
}


def require_effect(fields: Mapping[str, Any], parent: Mapping[str, Any], place: str) -> None:
    """Raise TargetError if `fields`, which were merged over `parent`, change a field that does not apply."""
    _refuse(fields, _changed(fields, parent), place)


def require_effect_in_full(
    fields: Mapping[str, Any], builtins: Iterable[Mapping[str, Any]], place: str
) -> None:
    """The same for a file that extends nothing.

    `targets NAME` and `calibrate` write inherited values out in full, so the built-in target that is most
    like the file counts as its parent. `builtins` is read only if that could matter.
    """
    if _value(fields, "npu.macs_per_cycle") is None and _value(fields, "npu.array.rows") == 1:
        return  # A base file with no array yet: the file that extends it decides which fields apply.
    if changed := _changed(fields, {}):
        fewest = min([changed, *(_changed(fields, each) for each in builtins)], key=len)
        _refuse(fields, fewest, place)


def unread_by_vela(target: Target, stock: Target) -> list[str]:
    """The fields that only our own compiler reads, and in which `target` differs from the `stock` Ethos-U."""
    ours, theirs = (each.model_dump(mode="json") for each in (target, stock))
    names = (name for name in _OWN_COMPILER_ONLY if target.memory.external or not name.startswith("memory."))
    return [name for name in names if _value(ours, name) != _value(theirs, name)]


def _unread(fields: Mapping[str, Any]) -> dict[str, str]:
    """The fields that do not apply to this target, each with the reason."""
    value = functools.partial(_value, fields)
    reasons: dict[str, str] = {}
    if not str(value("npu.configuration")).startswith("ethos-u85"):
        reasons |= dict.fromkeys(_FAST_DECODER, "only an Ethos-U85 has a fast weight decoder")
    dataflow = value("npu.array.dataflow")
    if dataflow == Dataflow.BLOCKS:
        reason = "only a systolic array has rows and columns, and npu.array.dataflow is 'blocks'"
        reasons |= dict.fromkeys(_SYSTOLIC_ONLY, reason)
    elif dataflow in list(Dataflow):
        reason = f"a {dataflow} systolic array is described by npu.array.rows and npu.array.columns alone"
        reasons |= dict.fromkeys(_BLOCKS_ONLY, reason)
    if value("npu.bus.input_buffer_bytes"):
        reasons["npu.bus.slice_fetch_cycles"] = "with npu.bus.input_buffer_bytes, slices are fetched ahead"
    if not any(map(value, _REQUEST_LIMITS)):
        reasons["npu.bus.turnaround_cycles"] = "no memory limits its pending_reads or pending_writes"
    return reasons


def _changed(fields: Mapping[str, Any], parent: Mapping[str, Any]) -> list[str]:
    return [name for name in _unread(fields) if _value(fields, name) != _value(parent, name)]


def _refuse(fields: Mapping[str, Any], names: Iterable[str], place: str) -> None:
    reasons = _unread(fields)
    faults = [
        f"{name} is {_value(fields, name)!r}, which would have no effect: {reasons[name]}"
        for name in names
        if _value(fields, name) != _value({}, name)
    ]
    if faults:
        raise TargetError(f"{place}: {'; '.join(faults)}")


def _value(fields: Mapping[str, Any], name: str) -> Any:
    """A dotted field of tables that are not validated yet. One that is left out has its default."""
    for value in (fields, _DEFAULTS):
        found: Any = value
        for part in name.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        if found is not None:
            return to_jsonable_python(found, fallback=repr)
    return None
