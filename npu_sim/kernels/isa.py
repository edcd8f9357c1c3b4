"""The instruction sets that the kernels are built for, and which of them this processor has."""

import functools
from dataclasses import dataclass

from npu_sim.errors import UnavailableError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    """The int32 values in a vector register."""
    features: tuple[str, ...]
    """LLVM's names for all that the code may use beyond the architecture's baseline."""
    tiles: tuple[tuple[int, int], ...]
    """The (vectors, rows) of the matrix tiles whose sums fit in registers; four sums are stored at once."""
    depthwise_rows: int
    """Output rows that the depthwise kernel makes at once, to share the loads of weights."""
    lane_taps: int = 4
    """The products that a lane adds at once: four of bytes, or two of bytes that were widened to int16."""

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def narrow_tile_rows(self) -> int:
        """The rows of a tile that is two registers wide, as those of the word and float GEMMs are."""
        return dict(self.tiles)[2]


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", "avx512vnni")
VNNI = InstructionSet("vnni", 16, _AVX512, ((4, 6), (3, 8), (2, 8), (1, 8)), 4)
AVX_VNNI = InstructionSet("avx-vnni", 8, ("avx2", "fma", "avxvnni"), ((3, 4), (2, 6), (1, 8)), 2)
AVX2 = InstructionSet("avx2", 8, ("avx2", "fma"), ((2, 6), (1, 8)), 2, lane_taps=2)
PORTABLE = InstructionSet("portable", 4, (), ((2, 4), (1, 8)), 4)
INSTRUCTION_SETS = (VNNI, AVX_VNNI, AVX2, PORTABLE)


@functools.cache
def supported() -> tuple[InstructionSet, ...]:
    """Fastest first."""
    import llvmlite.binding as llvm

    if not llvm.get_process_triple().startswith("x86_64"):
        return (PORTABLE,)
    present = llvm.get_host_cpu_features()
    return tuple(isa for isa in INSTRUCTION_SETS if all(present.get(name) for name in isa.features))


def choose(name: str | None = None) -> InstructionSet:
    for isa in supported():
        if name in (None, isa.name):
            return isa
    names = ", ".join(isa.name for isa in supported())
    raise UnavailableError(f"this processor has no '{name}' kernels; it can run: {names}")
