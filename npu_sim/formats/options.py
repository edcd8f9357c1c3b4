"""What a user may say about how a model file is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from npu_sim.ir import Shape


@dataclass(frozen=True)
class LoadOptions:
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Input shapes, by name. A reader binds flexible dimensions with them; `load` checks the rest."""
    arithmetic: str | None = None
    """A name from `fixedpoint.arithmetic`; None for the file's own."""
    tosa_version: str | None = None
    """The version of a TOSA binary that is too old to state it."""
    function: str | None = None
    """The entry point of a file that has several."""
    fixed: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """The values of the inputs that become constants, by name."""
