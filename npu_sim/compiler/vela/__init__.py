"""Compiles with Arm's Vela, which is how an Ethos-U is deployed."""

from npu_sim.compiler.vela.installation import vela_version
from npu_sim.compiler.vela.process import run_vela

__all__ = ["run_vela", "vela_version"]
