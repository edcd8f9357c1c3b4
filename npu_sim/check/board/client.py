"""What `check_board` needs of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from npu_sim.check.board.link import SerialLink
from npu_sim.check.board.readings import BoardReading, Tensors
from npu_sim.check.board.results import BoardReport
from npu_sim.model import Model


class Client(ABC):
    """A board that holds `model`. Methods raise LinkError once the link's retries are spent."""

    source: ClassVar[str]

    def __init__(self, link: SerialLink, model: Model, report: BoardReport) -> None:
        self.link, self.model, self.report = link, model, report
        self.other_model: str | None = None
        """How the board is known to hold another file than the model's. It then cannot pass."""
        report.source = self.source

    @abstractmethod
    def run(self, inputs: Tensors, what: str, verify: bool) -> Sequence[BoardReading]:
        """The outputs of one inference. With `verify`, the board is known to have had these very inputs."""

    @abstractmethod
    def measure(self, inputs: Tensors) -> None:
        """Put the time and the counters in the report."""

    def can_tell_apart(self, one: Tensors, other: Tensors) -> bool:
        """Whether what the board shows would differ between two inferences with these tensors."""
        return any(one[each.name].tobytes() != other[each.name].tobytes() for each in self.model.outputs)

    def inner_tensors(self, inputs: Tensors, what: str) -> Sequence[BoardReading]:
        """Those that the board shows, in the order of the model's layers."""
        return ()

    def other_input(self, inputs: Tensors) -> Tensors | None:
        """What the model got instead of `inputs`, if the firmware converts them without saying so."""
        return None

    def adopt_other_input(self) -> None:  # noqa: B027
        """Allow for that conversion from now on."""
