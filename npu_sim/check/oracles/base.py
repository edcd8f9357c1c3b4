"""What `check` needs of an oracle."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class OracleInfo:
    name: str
    version: str
    settings: Mapping[str, object] = field(default_factory=dict)


class Oracle(AbstractContextManager["Oracle"]):
    """One model in one runtime. Raises UnavailableError if the runtime is missing or cannot run it."""

    info: OracleInfo

    @abstractmethod
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One step: every output, and each inner tensor with an origin that the runtime can show.

        Keys are the names of our graph's tensors; values have the file's layout and type.
        State carries on from the previous step.
        """

    def reset(self) -> None:
        """Put the model's state back to what it was before the first step."""

    def close(self) -> None:
        """Release processes and files."""

    def __exit__(self, *exception: object) -> None:
        self.close()
