"""A target's `[memory]` tables."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from npu_sim.target.fields import NUMBER, Count, Duration, Rate, Section, Size


class Role(StrEnum):
    """What some bytes are to the operation that uses them."""

    INPUTS = "inputs"
    WEIGHTS = "weights"
    RESULTS = "results"


class MemorySpec(Section):
    """A memory, as the NPU sees it through its bus."""

    size_bytes: Size
    bytes_per_cycle: Rate
    duplex: bool = False
    rate_window_cycles: Duration = 0
    open_share: Annotated[float, Field(ge=0.01, le=1), NUMBER] = 1
    beat_bytes: Count = 16
    burst_bytes: Count = 64
    read_latency_cycles: Duration = 0
    write_latency_cycles: Duration = 0
    pending_reads: Count | None = None
    pending_writes: Count | None = None
    ports: Count = 1
    """Each port moves `bytes_per_cycle` and serves one engine at a time."""
    clock_mhz: Rate | None = None
    """The clock that this table's rates and latencies count. Left out, it is the NPU's."""
    name: str = ""
    """What the chip calls it, such as "mram"."""


class OnChip(MemorySpec):
    """Any memory but the external one."""

    holds: tuple[Role, ...] = Field(tuple(Role), min_length=1)
    filled_from: str = "external"
    """The next memory outwards. Data enters and leaves this one only through it."""
    banks: Count | None = None
    """Equal parts, each of which holds one buffer at a time."""
    input_banks: Count | None = None
    weight_banks: Count | None = None
    """These two fix the split of the banks. Left out, the input takes what it needs, and weights the rest."""
    keeps_weights: bool = False
    """Weights stay here from one inference to the next, as far as they fit."""
    prefetch_layers: Annotated[int, Field(ge=1, le=64), NUMBER] = 1
    """How many layers ahead of the running one the DMA may bring weights here."""

    @property
    def bank_bytes(self) -> int:
        """The unit in which the memory is allotted: one byte, if it has no banks."""
        return self.size_bytes // self.banks if self.banks else 1

    @model_validator(mode="after")
    def _has_these_banks(self) -> Self:
        split = (self.input_banks or 1) + (self.weight_banks or 1)
        if (self.input_banks or self.weight_banks) and split > (self.banks or 0):
            raise ValueError(
                f"input_banks and weight_banks need {split} banks together, and banks is {self.banks}"
            )
        return self


class Storage(MemorySpec):
    """A memory of the chip or its board that can hold the weights."""

    volatile: bool = False
    """It is RAM, and so can hold the arena too."""


class External(Storage):
    writable: bool = True
    direct_access: bool = False
    overflow: str | None = None
    """The `[storage]` that takes the weights if they do not fit here."""

    @property
    def label(self) -> str:
        return self.name or ("dram" if self.writable else "flash")


class Memories(Section):
    """`sram`, `external`, and further on-chip memories under any other names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OnChip] = Field(init=False)

    sram: OnChip
    external: External | None = None

    def __hash__(self) -> int:
        return hash(tuple(sorted(self.by_name.items())))

    @property
    def on_chip(self) -> dict[str, OnChip]:
        return {"sram": self.sram, **self.__pydantic_extra__}

    @property
    def by_name(self) -> dict[str, MemorySpec]:
        return {**self.on_chip, "external": self.external} if self.external else {**self.on_chip}

    def outwards_from(self, name: str) -> list[str]:
        """The memory `name`, the one that it is filled from, and so on to the outermost."""
        chain, on_chip, known = [name], self.on_chip, self.by_name
        while chain[-1] in on_chip and (outer := on_chip[chain[-1]].filled_from) in known:
            if outer in chain:
                raise ValueError(f"filled_from goes round in a circle: {' <- '.join([*chain, outer])}")
            chain.append(outer)
        return chain

    @model_validator(mode="after")
    def _form_one_tree(self) -> Self:
        for name, memory in self.on_chip.items():
            if memory.filled_from not in (*self.on_chip, "external"):
                raise ValueError(
                    f"{name}.filled_from is '{memory.filled_from}', "
                    f"and the memories are {', '.join(self.by_name)}"
                )
        outermost = sorted({self.outwards_from(name)[-1] for name in self.on_chip})
        if len(outermost) > 1:
            raise ValueError(
                f"nothing connects {' and '.join(outermost)}: "
                "add memory.external, or name one in another's filled_from"
            )
        return self
