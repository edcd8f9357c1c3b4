"""A target's `[engine.NAME]` tables: the units beside the main MAC array."""

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import EngineKind
from npu_sim.target.fields import Count
from npu_sim.target.pace import Pace
from npu_sim.target.support import OperatorNames

MAIN_ENGINE = "npu"
"""The name of the MAC array that `[npu]` describes."""
DEFAULT_DMA = "dma"
"""The name of the DMA engine of a target that declares none."""


class Engine(Pace):
    """A unit with a command queue of its own."""

    kind: EngineKind
    count: Count = 1
    """Identical instances, which share the work of each command."""
    operators: OperatorNames = "all"
    """By their TOSA names. "all" is every operator of the engine's kind that `[support]` allows."""
    memories: tuple[str, ...] | None = None
    """Those that it reads and writes. `Target.reach` resolves the default."""
    streams_into: str | None = None
    """The engine that can take its results directly, with no trip through memory."""
    datapath: Datapath | None = None
    """Left out, it is the target's."""
