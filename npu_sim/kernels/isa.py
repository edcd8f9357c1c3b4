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

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def word_rows(self) -> int:
        """The rows of the word GEMM's tile."""
        return dict(self.tiles)[2]


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", "avx512vnni")
VNNI = InstructionSet("vnni", 16, _AVX512, ((4, 6), (3, 8), (2, 8), (1, 8)))
AVX2 = InstructionSet("avx2", 8, ("avx2", "fma"), ((2, 4), (1, 8)))
PORTABLE = InstructionSet("portable", 4, (), ((2, 4), (1, 8)))
INSTRUCTION_SETS = (VNNI, AVX2, PORTABLE)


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
