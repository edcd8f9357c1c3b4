"""Decides when the kernels are worth loading, and when they are worth waiting for the compiler.

It goes by an estimate of the plain operators' time. Unlike a clock, that decides alike on a busy machine.
"""

from npu_sim.kernels import isa, library
from npu_sim.kernels.isa import InstructionSet

_OPERATOR_SECONDS, _ELEMENT_SECONDS, _PRODUCT_SECONDS = 1e-4, 1e-8, 3e-10
_TRIVIAL_SECONDS = 0.004
"""A single job below this is done before the kernels could be loaded."""
_SMALL_SECONDS = 1.0
"""A process that gives the plain operators more than this, in all, compiles the kernels."""
_REPEATED = 3
"""So does the third job of one model, unless it is trivial."""

_plain_seconds_so_far = 0.0


def plain_seconds(operators: int, elements: int, products: int) -> float:
    """For a chain of operators that each make so many elements, with so many products in all."""
    return operators * (_OPERATOR_SECONDS + elements * _ELEMENT_SECONDS) + products * _PRODUCT_SECONDS


class Policy:
    """For the jobs of one model. Naming an instruction set insists on its kernels."""

    def __init__(self, seconds_per_sample: float, instruction_set: str | None = None) -> None:
        self._seconds_per_sample, self._jobs = seconds_per_sample, 0
        self._chosen = isa.choose(instruction_set) if instruction_set else None

    def kernels_for(self, samples: int) -> InstructionSet | None:
        """The kernels for the next job and all later ones, or None for the plain operators."""
        global _plain_seconds_so_far
        if not self._chosen:
            seconds = samples * self._seconds_per_sample
            self._jobs += 1
            _plain_seconds_so_far += seconds
            trivial = seconds < _TRIVIAL_SECONDS
            if trivial and self._jobs == 1:
                return None
            worth_waiting = _plain_seconds_so_far > _SMALL_SECONDS or (
                self._jobs >= _REPEATED and not trivial
            )
            if worth_waiting or library.is_compiled(isa.choose()):
                self._chosen = isa.choose()
        return self._chosen
