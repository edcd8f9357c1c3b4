"""Lists the hardware that a target provisions, and derives its area and its leakage."""

from typing import NamedTuple

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import EngineKind
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.target.array import Dataflow
from npu_sim.target.energy import Energy
from npu_sim.target.schema import Target

BUFFERS = "buffers"
_OPERAND_BITS = 8


class Hardware(NamedTuple):
    multipliers: float = 0
    """In units of 8 x 8 bits."""
    adders: float = 0
    """In units of 32 bits."""
    register_bits: float = 0
    sram_kib: float = 0
    port_bytes: float = 0


def multiplier_units(bits: int, other_bits: int) -> float:
    return bits * other_bits / 64


def adder_units(bits: int) -> float:
    return bits / 32


def inventory(target: Target) -> dict[str, Hardware]:
    """The parts on the chip, under the names that the causes of cycles and energy have."""
    npu, parts = target.npu, dict[str, Hardware]()
    arrays = 0
    for name, engine in target.engines.items():
        datapath = target.datapath.of_engine(name)
        cause = Cause.of_engine(name) if name in target.engine else Cause.MAC
        if engine.kind is EngineKind.MAC_ARRAY:
            arrays += engine.count
            parts[str(cause)] = _array(engine.count * npu.macs_per_cycle, datapath, npu.array.dataflow)
        elif engine.kind is not EngineKind.DMA:
            lanes = engine.elements_per_cycle or _output_lanes(target)
            parts[str(cause)] = _lanes(engine.count * lanes, datapath)
    parts[str(Cause.OUTPUT_STAGE)] = _lanes(arrays * _output_lanes(target), target.datapath)
    if npu.array.dataflow is not Dataflow.STRIPES:
        nbytes = npu.buffers.accumulator_bytes + (0 if npu.waits_for_input else npu.buffers.input_bytes)
        parts[BUFFERS] = Hardware(sram_kib=arrays * nbytes / 1024)
    for name, memory in target.memory.on_chip.items():
        parts[str(Cause.of_memory(Memory(name)))] = Hardware(
            sram_kib=memory.size_bytes / 1024, port_bytes=memory.ports * memory.bytes_per_cycle
        )
    return parts


def area_parts(target: Target) -> dict[str, float] | None:
    """In mm², largest first. None if the target has no `[area]` table."""
    if (area := target.area) is None:
        return None
    parts = {"fixed": area.fixed_mm2}
    for name, part in inventory(target).items():
        parts[name] = 1e-6 * (
            part.multipliers * area.multiplier_um2
            + part.adders * area.adder_um2
            + part.register_bits * area.register_um2_per_bit
            + part.sram_kib * area.sram_um2_per_kib
            + part.port_bytes * area.port_um2_per_byte
        )
    return largest_first(parts)


def area_mm2(target: Target) -> float | None:
    parts = area_parts(target)
    return None if parts is None else sum(parts.values())


def leakage_mw(target: Target, energy: Energy) -> float:
    return energy.static_mw + 1e-3 * sum(
        part.multipliers * energy.multiplier_leakage_uw
        + part.adders * energy.adder_leakage_uw
        + part.register_bits * energy.register_leakage_uw_per_bit
        + part.sram_kib * energy.sram_leakage_uw_per_kib
        for part in inventory(target).values()
    )


def largest_first(parts: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in sorted(parts.items(), key=lambda part: -part[1]) if value}


def _array(macs: int, datapath: Datapath, dataflow: Dataflow) -> Hardware:
    """Each MAC holds a weight. A systolic one also holds the input and the sum that it passes on."""
    sum_bits = datapath.accumulator_bits
    held = _OPERAND_BITS + (_OPERAND_BITS + sum_bits if dataflow.is_systolic else 0)
    return Hardware(macs, macs * adder_units(sum_bits), macs * held)


def _output_lanes(target: Target) -> float:
    cycles = target.npu.output_cycles.other
    return 1 / cycles if cycles else 0


def _lanes(count: float, datapath: Datapath) -> Hardware:
    """A lane rescales one sum in a cycle, with a multiplier, an adder and a register."""
    bits = datapath.accumulator_bits
    multipliers = multiplier_units(bits, datapath.multiplier_bits)
    return Hardware(count * multipliers, count * adder_units(bits), count * bits)
