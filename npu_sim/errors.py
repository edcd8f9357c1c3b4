"""The errors and warnings that a user can cause. Each message names the place, the rule and the value."""

from collections.abc import Mapping


class Error(Exception):
    """Base of every error that npu-sim raises on purpose."""

    def to_dict(self) -> dict[str, object]:
        return {"error": type(self).__name__, "message": str(self)}


class ModelError(Error):
    """A model file is missing or damaged, or its graph breaks a rule."""


class UnsupportedError(ModelError):
    """A model is legal, but uses something that npu-sim does not implement or cannot express."""


class LimitError(Error):
    """An input exceeds one of the sizes in `npu_sim.limits`."""


class InputError(Error):
    """A tensor, a data file or an argument is not what was needed."""


class OutputError(Error):
    """A result could not be written."""


class TargetError(Error):
    """A target is unknown or invalid, or contradicts the model."""


class ProgramError(Error):
    """An NPU program is malformed or touches memory that it must not."""


class UnpredictableError(Error):
    """The data broke a REQUIRE rule for which no result exists, such as a division by zero."""


class UnavailableError(Error):
    """An optional package or an oracle is missing, or cannot run this model."""


class LinkError(Error):
    """The connection to a board failed."""


class DoesNotFitError(Error):
    """No plan fits the target's memory. `tensors` holds the bytes of each buffer at the peak."""

    def __init__(self, message: str, needed_bytes: int = 0, tensors: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.tensors = dict(tensors or {})

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"needed_bytes": self.needed_bytes, "tensors": self.tensors}


class AccuracyWarning(UserWarning):
    """A quantised model's outputs are further from the float model's than was asked for."""


class HazardWarning(UserWarning):
    """A run gave a result, but overflowed or broke a REQUIRE rule on the way."""


class MiscompilationWarning(HazardWarning):
    """A program does not compute what the model says, so neither will the board."""
