"""Translates an Ethos-U target into Vela's command-line arguments and .ini file."""

import math
from typing import NamedTuple

from npu_sim.ethosu.configuration import CONFIGURATIONS, Family
from npu_sim.machine.memory import Memory
from npu_sim.machine.timing.bus import memory_spec
from npu_sim.target.memory import MemorySpec
from npu_sim.target.schema import Target
from npu_sim.target.vela import MODE, names_in

SETTINGS_FILE = "target.ini"
_DERIVED_MODE = "Target"
_LARGEST_CACHE_BYTES = 1 << 30
_MOST_PENDING = 64


class VelaSettings(NamedTuple):
    family: Family
    arguments: tuple[str, ...]
    ini: str
    """The text of `SETTINGS_FILE`, which the arguments name in the working directory."""


def settings_for(target: Target) -> VelaSettings:
    family = CONFIGURATIONS[target.npu.configuration or ""].family
    # Vela takes the ports to be 8 bytes wide only if the system's name starts with Ethos_U55.
    own = target.vela
    system = own.system_config or f"Ethos_{family.upper()}_Target"
    mode = own.memory_mode or _DERIVED_MODE
    while not own.memory_mode and mode in names_in(own.ini or "", MODE):
        mode += "_"
    arguments = (
        f"--accelerator-config={target.npu.configuration}",
        f"--config=./{SETTINGS_FILE}",
        f"--system-config={system}",
        f"--memory-mode={mode}",
        *([f"--optimise={own.optimise}"] if own.optimise else []),
        *([f"--arena-cache-size={own.arena_cache_bytes}"] if own.arena_cache_bytes else []),
    )
    ini = f"{own.ini.rstrip()}\n" if own.ini else _system(target, family, system)
    return VelaSettings(family, arguments, ini if own.memory_mode else ini + _mode(target, family, mode))


def _is_dedicated(target: Target, family: Family) -> bool:
    """Whether the SRAM is only a cache for the arena. A U55 cannot write through its second port."""
    return bool(target.memory.external and target.memory.external.writable) and family is not Family.U55


def _system(target: Target, family: Family, system: str) -> str:
    """The target's memories as a section of Vela's .ini file."""
    sram, external = (memory_spec(each, target) for each in (Memory.SRAM, Memory.EXTERNAL))
    second = "Dram" if _is_dedicated(target, family) else "OffChipFlash"
    lines = [
        f"[System_Config.{system}]",
        f"core_clock={target.npu.clock_mhz * 1e6}",
        "axi0_port=Sram",
        f"axi1_port={second}",
        *_port_settings("Sram", sram, family, burst_bytes=64 if family is Family.U85 else 32),
        *_port_settings(second, external, family, burst_bytes=128),
    ]
    return "\n".join(lines) + "\n"


def _mode(target: Target, family: Family, mode: str) -> str:
    """Where the target keeps the weights and the arena, as a section of Vela's .ini file."""
    lines = [
        f"[{MODE}.{mode}]",
        f"const_mem_area={'Axi1' if target.memory.external else 'Axi0'}",
        f"arena_mem_area={'Axi1' if _is_dedicated(target, family) else 'Axi0'}",
        "cache_mem_area=Axi0",
        f"arena_cache_size={min(target.memory.sram.size_bytes, _LARGEST_CACHE_BYTES)}",
    ]
    return "\n".join(lines) + "\n"


def _port_settings(memory: str, store: MemorySpec, family: Family, burst_bytes: int) -> list[str]:
    """Vela states a bandwidth as a share of its ports' width. The bursts are those of Arm's own files."""
    port_bytes = 8 if family is Family.U55 else 16
    ports = math.ceil(store.bytes_per_cycle / port_bytes) if family is Family.U85 else 1
    settings = {
        "clock_scale": store.bytes_per_cycle / (ports * port_bytes),
        "burst_length": burst_bytes,
        "read_latency": round(store.read_latency_cycles),
        "write_latency": round(store.write_latency_cycles),
    }
    if family is Family.U85:
        pending = {"max_reads": store.pending_reads, "max_writes": store.pending_writes}
        settings |= {"ports_used": ports} | {
            key: max(most // ports, 1) if most else _MOST_PENDING for key, most in pending.items()
        }
    return [f"{memory}_{key}={value}" for key, value in settings.items()]
