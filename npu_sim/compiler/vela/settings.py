"""Translates an Ethos-U target into Vela's command-line arguments and .ini file."""

import math
from typing import NamedTuple

from npu_sim.ethosu.configuration import CONFIGURATIONS, Family
from npu_sim.target.memory import MemorySpec
from npu_sim.target.schema import Target

SETTINGS_FILE = "target.ini"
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
    system = f"Ethos_{family.upper()}_Target"
    arguments = (
        f"--accelerator-config={target.npu.configuration}",
        f"--config=./{SETTINGS_FILE}",
        f"--system-config={system}",
        "--memory-mode=Target",
    )
    return VelaSettings(family, arguments, _settings_file(target, family, system))


def _settings_file(target: Target, family: Family, system: str) -> str:
    """The target's memories as a Vela .ini file, with one system and a memory mode named Target."""
    sram, external = target.memory.sram, target.memory.external
    # A U55 cannot write through its second port.
    dedicated = external is not None and external.writable and family is not Family.U55
    second = "Dram" if dedicated else "OffChipFlash"
    lines = [
        f"[System_Config.{system}]",
        f"core_clock={target.npu.clock_mhz * 1e6}",
        "axi0_port=Sram",
        f"axi1_port={second}",
        *_port_settings("Sram", sram, family, burst_bytes=64 if family is Family.U85 else 32),
        *_port_settings(second, external or sram, family, burst_bytes=128),
        "[Memory_Mode.Target]",
        f"const_mem_area={'Axi1' if external else 'Axi0'}",
        f"arena_mem_area={'Axi1' if dedicated else 'Axi0'}",
        "cache_mem_area=Axi0",
        f"arena_cache_size={min(sram.size_bytes, _LARGEST_CACHE_BYTES)}",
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
