"""Decides when a job is large enough to load the kernels, or to compile them if they are not cached.

It uses an estimate of the plain operators' time and no clock, so a busy machine decides the same way.
"""

from npu_sim.kernels import isa, library
from npu_sim.kernels.isa import InstructionSet

_OPERATOR_SECONDS, _ELEMENT_SECONDS, _PRODUCT_SECONDS = 1e-4, 1e-8, 3e-10
_TRIVIAL_SECONDS = 0.004
"""A single job below this is done before the kernels could be loaded."""
_SMALL_SECONDS = 1.0
"""A model that gives the plain operators more than this, in all, compiles the kernels."""
_REPEATED = 3
"""So does its third job, unless it is trivial."""


def plain_seconds(operators: int, elements: int, products: int) -> float:
    """For a chain of operators that each make so many elements, with so many products in all."""
    return operators * (_OPERATOR_SECONDS + elements * _ELEMENT_SECONDS) + products * _PRODUCT_SECONDS


class Policy:
    """For the jobs of one model. Naming an instruction set insists on its kernels."""

    def __init__(self, seconds_per_sample: float, instruction_set: str | None = None) -> None:
        self._seconds_per_sample = seconds_per_sample
        self._jobs, self._seconds = 0, 0.0
        self._chosen = isa.choose(instruction_set) if instruction_set else None

    def kernels_for(self, samples: int) -> InstructionSet | None:
        """The kernels for the next job and all later ones, or None for the plain operators."""
        if not self._chosen:
            seconds = samples * self._seconds_per_sample
            self._jobs += 1
            self._seconds += seconds
            trivial = seconds < _TRIVIAL_SECONDS
            if trivial and self._jobs == 1:
                return None
            worth_waiting = self._seconds > _SMALL_SECONDS or (self._jobs >= _REPEATED and not trivial)
            if worth_waiting or library.is_compiled(isa.choose()):
                self._chosen = isa.choose()
        return self._chosen
