"""Compiles with Arm's Vela, which is how an Ethos-U is deployed."""

from npu_sim.compiler.vela.driver import (
    compile_with_vela,
    is_given_whole,
    is_velas_file,
    placed_for,
    version_of,
)
from npu_sim.compiler.vela.process import run_vela, vela_version

__all__ = [
    "compile_with_vela",
    "is_given_whole",
    "is_velas_file",
    "placed_for",
    "run_vela",
    "vela_version",
    "version_of",
]
