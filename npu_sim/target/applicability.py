"""Refuses a target field that was given a value, but that nothing would read.

An inherited value may stay: a systolic array that extends a block array keeps its parent's micro-blocks.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from npu_sim.ir import EngineKind
from npu_sim.target.array import STRIPE_DEFAULTS, Array, BlockSearch, Buffers, Bus, Dataflow, Npu
from npu_sim.target.engine import Engine
from npu_sim.target.fields import Section
from npu_sim.target.host import FORMULA_FIELDS
from npu_sim.target.memory import External, MemorySpec, OnChip, Role
from npu_sim.target.messages import refusal
from npu_sim.target.schema import Target
from npu_sim.target.support import Support

Rule = tuple[Iterable[str], str]
"""Some dotted fields, and why nothing reads them."""

_ANY_DATAFLOW = ("dataflow", "sparsity", "int4_speedup")
_GRID = ("rows", "columns")
_DELIVERY = ("result_cycles", "result_buffer_pixels", "latency_cycles")
_STRIPES_ONLY = ("stripe_pixels", "min_stripe_cycles", *_DELIVERY)
_GATHERING = ("npu.bus.direct_atoms", "npu.bus.gather_cycles")
_FAST_DECODER = ("npu.array.fast_weights_per_cycle", "npu.bus.fast_weight_buffer_bytes")
_OWN_COMPILER_ONLY = (
    *(f"support.{name}" for name in Support.model_fields),
    "npu.buffers.accumulator_bytes",
    "npu.buffers.max_block",
    *(f"npu.block_search.{name}" for name in BlockSearch.model_fields),
    "memory.external.direct_access",
)
_NOT_OF_AN_ETHOS_U = (
    "datapath.stages",
    *(f"npu.{name}" for name in ("count", "memories", "streams_into", "waits_for_input")),
    *(f"npu.array.{name}" for name in ("sparsity", "int4_speedup")),
    *(f"memory.sram.{name}" for name in OnChip.model_fields if name not in MemorySpec.model_fields),
)
_OF_ANY_DMA = ("kind", "count", "memories", "start_cycles", "reads_in_flight")
_TABLES: dict[str, type[Section]] = {
    "npu": Npu,
    "npu.array": Array,
    "npu.buffers": Buffers,
    "npu.bus": Bus,
    "npu.block_search": BlockSearch,
    "memory.external": External,
}
_NAMED_TABLES: dict[str, type[Section]] = {"engine": Engine, "memory": OnChip}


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


def unknown_to_vela(target: Target) -> list[str]:
    """The engines, memories and fields of `target` that no Ethos-U has, and so no program of Vela's uses."""
    fields = target.model_dump(mode="json")
    return [
        *(f"engine.{name}" for name in target.engine),
        *(f"memory.{name}" for name in target.memory.on_chip if name != "sram"),
        *(name for name in _NOT_OF_AN_ETHOS_U if _value(fields, name) not in (_value({}, name), [])),
    ]


def unread_by_vela(target: Target, stock: Target) -> list[str]:
    """The fields that only our own compiler reads, and in which `target` differs from the `stock` Ethos-U."""
    ours, theirs = (each.model_dump(mode="json") for each in (target, stock))
    names = (name for name in _OWN_COMPILER_ONLY if target.memory.external or not name.startswith("memory."))
    return [*unknown_to_vela(target), *(name for name in names if _value(ours, name) != _value(theirs, name))]


def _unread(fields: Mapping[str, Any]) -> dict[str, str]:
    """The fields that do not apply to this target, each with the reason."""
    rules = [*_unread_of_array(fields), *_unread_of_engines(fields), *_unread_of_memories(fields)]
    if _value(fields, "host.kernels"):
        rules.append(([f"host.{name}" for name in FORMULA_FIELDS], "host.kernels prices every operator"))
    return {name: reason for names, reason in rules for name in names}


def _unread_of_array(fields: Mapping[str, Any]) -> Iterator[Rule]:
    value = functools.partial(_value, fields)

    def all_but(*kept: str) -> list[str]:
        return [f"npu.array.{name}" for name in Array.model_fields if name not in (*_ANY_DATAFLOW, *kept)]

    if not str(value("npu.configuration")).startswith("ethos-u85"):
        yield _FAST_DECODER, "only an Ethos-U85 has a fast weight decoder"
    dataflow = value("npu.array.dataflow")
    if dataflow == Dataflow.BLOCKS:
        yield (
            [f"npu.array.{name}" for name in (*_GRID, *_STRIPES_ONLY)],
            "npu.array.dataflow is 'blocks', which npu.array.micro_blocks describes",
        )
    elif dataflow == Dataflow.STRIPES:
        reason = "npu.array.dataflow is 'stripes', which has no blocks"
        yield all_but(*_GRID, *_STRIPES_ONLY, "weights_per_cycle"), reason
        filled_in = STRIPE_DEFAULTS["buffers"]
        buffers = [
            name for name in Buffers.model_fields if value(f"npu.buffers.{name}") != filled_in.get(name)
        ]
        yield [f"npu.buffers.{name}" for name in buffers], reason
        yield ["npu.block_search.depths", "npu.block_search.widths"], reason
    elif dataflow in list(Dataflow):
        yield (
            all_but(*_GRID),
            f"a {dataflow} systolic array is described by npu.array.rows and npu.array.columns alone",
        )
    if value("npu.bus.input_buffer_bytes"):
        yield ["npu.bus.slice_fetch_cycles"], "with npu.bus.input_buffer_bytes, slices are fetched ahead"
    if not value("npu.waits_for_input") and all(
        kind in (EngineKind.DMA, EngineKind.MAC_ARRAY) for kind in _kinds(fields)
    ):
        yield ["npu.bus.atom_bytes"], "only other engines, and an array with npu.waits_for_input, read atoms"
    if value("npu.memories") is not None or value("npu.waits_for_input"):
        yield (
            ["memory.external.direct_access"],
            "npu.memories or npu.waits_for_input says what the array reaches",
        )
    if value("npu.waits_for_input"):
        names = ["npu.buffers.input_pixel_cycles", "npu.buffers.lead_slices", "npu.bus.record_lag"]
        yield names, "an array with npu.waits_for_input is not timed slice by slice"
    if not value("npu.bus.atom_bytes"):
        yield _GATHERING, "feature maps have no atoms without npu.bus.atom_bytes"
    if not value("npu.waits_for_input"):
        names = [*_GATHERING, "npu.bus.input_latency_cycles", *(f"npu.array.{name}" for name in _DELIVERY)]
        yield names, "it times only an array with npu.waits_for_input"


def _unread_of_engines(fields: Mapping[str, Any]) -> Iterator[Rule]:
    for engine in _names(fields, "engine"):
        kind = _value(fields, f"engine.{engine}.kind")
        if kind == EngineKind.DMA:
            names = [name for name in Engine.model_fields if name not in _OF_ANY_DMA]
            yield [f"engine.{engine}.{name}" for name in names], "a DMA engine only moves bytes"
        elif kind == EngineKind.MAC_ARRAY:
            names = ["elements_per_cycle", "start_cycles", "reads_in_flight"]
            yield [f"engine.{engine}.{name}" for name in names], "a further MAC array is timed as [npu] says"


def _unread_of_memories(fields: Mapping[str, Any]) -> Iterator[Rule]:
    value, memories = functools.partial(_value, fields), _names(fields, "memory")
    if not any(value(f"memory.{name}.pending_{kind}") for name in memories for kind in ("reads", "writes")):
        yield ["npu.bus.turnaround_cycles"], "no memory limits its pending_reads or pending_writes"
    for name in memories:
        if name == "external":
            continue
        table = f"memory.{name}"
        weights = [f"{table}.keeps_weights", f"{table}.prefetch_layers"]
        if name == "sram" and value("npu.waits_for_input"):
            yield [f"{table}.prefetch_layers"], "an array that waits for its input loads its weights itself"
        else:
            yield (
                [f"{table}.input_banks", f"{table}.weight_banks"],
                "they divide only the sram of an array with npu.waits_for_input",
            )
        reached = value("npu.memories")
        if isinstance(reached, list) and name not in reached and EngineKind.MAC_ARRAY not in _kinds(fields):
            yield (
                [f"{table}.prefetch_layers"],
                "weights are prefetched only into a memory that the array reaches",
            )
        if isinstance(holds := value(f"{table}.holds"), list) and Role.WEIGHTS not in holds:
            yield weights, f"{table}.holds has no weights"
        if value(f"{table}.filled_from") == "external" and "external" not in memories:
            yield weights, "there is no memory further out, so the weights are always here"


def _kinds(fields: Mapping[str, Any]) -> list[Any]:
    return [_value(fields, f"engine.{name}.kind") for name in _names(fields, "engine")]


def _names(fields: Mapping[str, Any], table: str) -> list[str]:
    tables = fields.get(table)
    return [name for name, each in tables.items() if each is not None] if isinstance(tables, Mapping) else []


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
        raise refusal(place, faults)


def _value(fields: Mapping[str, Any], name: str) -> Any:
    """A dotted field of tables that are not validated yet. One that is left out has its default."""
    found: Any = fields
    for part in name.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return to_jsonable_python(_default(name) if found is None else found, fallback=repr)


def _default(name: str) -> Any:
    table, _, key = name.rpartition(".")
    section = _TABLES.get(table) or _NAMED_TABLES.get(table.partition(".")[0])
    field = section.model_fields.get(key) if section else None
    return None if field is None or field.is_required() else field.default
