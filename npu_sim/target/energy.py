"""A target's `[energy]` and `[area]` tables. docs/targets.md explains each field.

A multiplier's figures are for 8 x 8 bits and grow with the product of the widths. An adder's are for 32
bits and grow with the width.
"""

from typing import Annotated

from pydantic import Field

from npu_sim.target.fields import NUMBER, Section

Coefficient = Annotated[float, Field(ge=0, le=1_000_000_000), NUMBER]

COEFFICIENT_TABLES = ("energy", "area")
INPUT_BUFFER, ACCUMULATORS = "input_buffer", "accumulators"
"""The names under which `[energy.memory]` knows the two stores of `[npu.buffers]`."""

STATED_SRAM_BYTES = 64 << 10
"""The size of the SRAM for which the energy of an access is stated."""


class AccessEnergy(Section):
    read_pj_per_byte: Coefficient
    write_pj_per_byte: Coefficient


class Energy(Section):
    process: str
    """What the coefficients describe. Every result quotes it."""
    multiply_pj: Coefficient
    add_pj: Coefficient
    register_pj_per_bit: Coefficient
    sram_read_pj_per_byte: Coefficient
    sram_write_pj_per_byte: Coefficient
    sram_size_exponent: Annotated[float, Field(ge=0, le=1), NUMBER] = 0.5
    """An access to an on-chip memory costs the stated energy times (size / 64 KiB) to this power."""
    external_pj_per_byte: Coefficient
    multiplier_leakage_uw: Coefficient
    adder_leakage_uw: Coefficient
    register_leakage_uw_per_bit: Coefficient
    sram_leakage_uw_per_kib: Coefficient
    static_mw: Coefficient = 0
    """Further power that is drawn throughout an inference, whatever the design's size."""
    host_mw: Coefficient | None = None
    """The host's power while it runs layers or the driver. Left out, that energy is unknown."""
    memory: dict[str, AccessEnergy] = Field(default_factory=dict)
    """Figures for single memories, which replace those above and do not scale with size."""


class Area(Section):
    multiplier_um2: Coefficient
    adder_um2: Coefficient
    register_um2_per_bit: Coefficient
    sram_um2_per_kib: Coefficient
    port_um2_per_byte: Coefficient
    """For each byte that an on-chip memory's ports move in a cycle."""
    fixed_mm2: Coefficient = 0
