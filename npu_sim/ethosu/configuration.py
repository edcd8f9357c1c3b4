"""The eleven Ethos-U configurations, as far as they change what a command stream means."""

from dataclasses import dataclass
from enum import StrEnum

from npu_sim.ir import require

TABLE_RAM_BYTES = 2048
OPERATIONS_IN_FLIGHT = 2


class Family(StrEnum):
    """In the order of the configuration word's product numbers."""

    U55 = "u55"
    U65 = "u65"
    U85 = "u85"


_DMAS_IN_FLIGHT = {Family.U55: 1, Family.U65: 2, Family.U85: 4}


@dataclass(frozen=True)
class Configuration:
    family: Family
    macs: int
    cores: int
    """How many weight streams an operation has: a U65's cores, or a U85's standard decoders."""
    internal_bytes: int
    """The RAM in the NPU that a DMA can write. The tables are at its end."""

    @property
    def name(self) -> str:
        return f"ethos-{self.family}-{self.macs}"

    @property
    def dmas_in_flight(self) -> int:
        return _DMAS_IN_FLIGHT[self.family]


CONFIGURATIONS = {
    configuration.name: configuration
    for configuration in (
        Configuration(Family.U55, 32, 1, 16 << 10),
        Configuration(Family.U55, 64, 1, 16 << 10),
        Configuration(Family.U55, 128, 1, 24 << 10),
        Configuration(Family.U55, 256, 1, 48 << 10),
        Configuration(Family.U65, 256, 1, 48 << 10),
        Configuration(Family.U65, 512, 2, 48 << 10),
        Configuration(Family.U85, 128, 1, TABLE_RAM_BYTES),
        Configuration(Family.U85, 256, 1, TABLE_RAM_BYTES),
        Configuration(Family.U85, 512, 2, TABLE_RAM_BYTES),
        Configuration(Family.U85, 1024, 4, TABLE_RAM_BYTES),
        Configuration(Family.U85, 2048, 4, TABLE_RAM_BYTES),
    )
}


def configuration_of(word: int) -> Configuration:
    """The NPU that a driver header's configuration word asks for."""
    product, macs = word >> 28, 1 << (word & 0xF)
    name = f"ethos-{dict(enumerate(Family)).get(product)}-{macs}"
    require(
        name in CONFIGURATIONS,
        f"the configuration word {word:#010x} (product {product}, {macs} MACs) names no known Ethos-U",
    )
    return CONFIGURATIONS[name]
