"""What `check` needs of an oracle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np


@dataclass(frozen=True)
class OracleInfo:
    name: str
    version: str
    settings: Mapping[str, object] = field(default_factory=dict)


class Oracle(ABC):
    """One model in one runtime. Raises UnavailableError if the runtime is missing or cannot run it."""

    info: OracleInfo

    @abstractmethod
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One step: every output, and each inner tensor with an origin that the runtime can show.

        Keys are the names of our graph's tensors; values have the file's layout and type.
        State carries on from the previous step.
        """

    def reset(self) -> None:  # noqa: B027
        """Put the model's state back to what it was before the first step."""

    def close(self) -> None:  # noqa: B027
        """Release processes and files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
