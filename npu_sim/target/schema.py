"""The schema of a target file. docs/targets.md explains each field."""

from typing import Literal, Self

from pydantic import model_validator

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.target.array import Npu
from npu_sim.target.fields import Count, Duration, Rate, Section
from npu_sim.target.memory import Memories
from npu_sim.target.support import Support


class Host(Section):
    clock_mhz: Rate
    cycles_per_mac: Rate
    cycles_per_element: Rate
    call_cycles: Rate
    driver_overhead_us: Duration = 0
    runtime: Literal["tflite-micro", "litert"] = "tflite-micro"
    """What runs a TFLite model on the host of an Ethos-U."""


class Validation(Section):
    """A comparison with measurements. It holds only while the timing fields have this `fingerprint`."""

    fingerprint: str
    against: str
    networks: Count
    held_out: bool = True
    median_error_percent: Duration
    worst_error_percent: Duration
    own_compiler_error_percent: Duration | None = None
    """Stored files may hold this. No result quotes it, since no board runs our compiler's programs."""


class Target(Section):
    version: Literal[1] = 1
    name: str
    description: str = ""
    compiler: Literal["npu-sim", "vela"] | None = None
    """What this hardware is deployed with. Left out, it is Vela for an Ethos-U and ours for any other."""
    datapath: Datapath = Datapath()
    support: Support
    npu: Npu
    memory: Memories
    host: Host
    validation: Validation | None = None

    @model_validator(mode="after")
    def _vela_has_an_ethos_u(self) -> Self:
        if self.compiler == "vela" and self.npu.configuration is None:
            raise ValueError("compiler is 'vela', which needs an Ethos-U in npu.configuration")
        return self
