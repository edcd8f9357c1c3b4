"""The schema of a target file. docs/targets.md explains each field."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from npu_sim.fixedpoint.datapath import Datapath, EngineDatapath
from npu_sim.ir import EngineKind
from npu_sim.target.array import Npu
from npu_sim.target.energy import ACCUMULATORS, INPUT_BUFFER, Area, Energy
from npu_sim.target.engine import DEFAULT_DMA, MAIN_ENGINE, DatapathTable, Engine
from npu_sim.target.fields import Section
from npu_sim.target.host import Host
from npu_sim.target.measured import Validation
from npu_sim.target.memory import Memories, MemorySpec, Role, Storage
from npu_sim.target.support import Support
from npu_sim.target.topology import faults_of
from npu_sim.target.vela import Vela


class Target(Section):
    version: Literal[1] = 1
    name: str
    description: str = ""
    compiler: Literal["npu-sim", "vela"] | None = None
    """What this hardware is deployed with. Left out, it is Vela for an Ethos-U and ours for any other."""
    datapath: DatapathTable = Datapath()
    support: Support
    npu: Npu
    engine: dict[str, Engine] = Field(default_factory=dict)
    memory: Memories
    storage: dict[str, Storage] = Field(default_factory=dict)
    """The memories that are not in use, but that the weights or the arena can be moved to."""
    vela: Vela = Vela()
    host: Host
    energy: Energy | None = None
    area: Area | None = None
    validation: Validation | None = None

    @property
    def memories(self) -> dict[str, MemorySpec]:
        """Every memory that the target has, by name."""
        return self.memory.by_name

    @property
    def engines(self) -> dict[str, Engine]:
        """Every engine by name: the main array, those declared, and a DMA engine if none is declared."""
        shared = {name: value for name, value in self.npu if name in Engine.model_fields}
        engines = {MAIN_ENGINE: Engine.model_construct(kind=EngineKind.MAC_ARRAY, **shared), **self.engine}
        if all(engine.kind is not EngineKind.DMA for engine in engines.values()):
            engines[DEFAULT_DMA] = Engine.model_construct(kind=EngineKind.DMA)
        return engines

    @property
    def macs_per_cycle(self) -> int:
        """Of all the main array's cores, on dense 8-bit operands."""
        return self.npu.count * self.npu.macs_per_cycle

    def reach(self, engine: str) -> tuple[str, ...]:
        """The memories that an engine reads and writes.

        Unless it lists them, a DMA engine reaches all, and any other engine those that the main array does.
        These are by default all but the external memory, which takes `direct_access` or an array that
        fills its own buffer.
        """
        engines, external = self.engines, self.memory.external
        if (listed := engines[engine].memories) is not None:
            return listed
        if engines[engine].kind is EngineKind.DMA:
            return tuple(self.memories)
        if engine != MAIN_ENGINE:
            return self.reach(MAIN_ENGINE)
        is_direct = external is not None and (external.direct_access or self.npu.waits_for_input)
        return tuple(name for name in self.memories if name != "external" or is_direct)

    def may_hold(self, memory: str, role: Role) -> bool:
        if memory != "external":
            return role in self.memory.on_chip[memory].holds
        return role is not Role.RESULTS or bool(self.memory.external and self.memory.external.writable)

    def downstream(self, engine: str) -> list[str]:
        """The engine, the one that it streams into, and so on."""
        path, engines = [engine], self.engines
        while (sink := engines[path[-1]].streams_into) is not None:
            path.append(sink)
        return path

    def __hash__(self) -> int:
        return hash((self.name, self.datapath, self.support, self.npu, *self.memories.values()))

    @field_validator("engine", "memory", "storage", mode="before")
    @classmethod
    def _drop_removed_tables(cls, tables: Any, field: ValidationInfo) -> Any:
        if isinstance(tables, dict):
            return {name: table for name, table in tables.items() if table is not None}
        return {} if tables is None and field.field_name != "memory" else tables

    @field_validator("vela", mode="before")
    @classmethod
    def _derive_removed_settings(cls, table: Any) -> Any:
        return {} if table is None else table

    @model_validator(mode="after")
    def _is_connected(self) -> Self:
        if faults := faults_of(self):
            raise ValueError("\n".join(faults))
        return self

    @model_validator(mode="after")
    def _gather_datapaths(self) -> Self:
        """Give `datapath` those of the engines, so that it alone decides every value."""
        own = replace(self.datapath, engines=())
        gathered = tuple(
            EngineDatapath(
                name,
                engine.kind,
                None if engine.operators == "all" else tuple(engine.operators),
                engine.streams_into,
                own if name == MAIN_ENGINE else engine.datapath or replace(own, stages=()),
            )
            for name, engine in self.engines.items()
            if engine.kind is not EngineKind.DMA
        )
        object.__setattr__(self, "datapath", replace(own, engines=gathered if len(gathered) > 1 else ()))
        return self

    @model_validator(mode="after")
    def _energy_names_its_memories(self) -> Self:
        known = [*self.memories, INPUT_BUFFER, ACCUMULATORS]
        for name in self.energy.memory if self.energy else ():
            if name not in known:
                raise ValueError(f"energy.memory.{name} names no memory; there are {', '.join(known)}")
        return self

    @model_validator(mode="after")
    def _vela_has_an_ethos_u(self) -> Self:
        if self.compiler == "vela" and self.npu.configuration is None:
            raise ValueError("compiler is 'vela', which needs an Ethos-U in npu.configuration")
        return self

    @model_validator(mode="after")
    def _overflows_into_storage(self) -> Self:
        overflow = self.memory.external and self.memory.external.overflow
        if overflow and overflow not in self.storage:
            raise ValueError(f"memory.external.overflow is '{overflow}', but there is no storage.{overflow}")
        return self
