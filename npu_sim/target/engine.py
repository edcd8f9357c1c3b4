"""A target's `[engine.NAME]` tables: the units beside the main MAC array."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import WrapSerializer, WrapValidator

from npu_sim.errors import TargetError
from npu_sim.fixedpoint.datapath import MAIN_ENGINE as MAIN_ENGINE
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import EngineKind
from npu_sim.target.fields import Count
from npu_sim.target.pace import Pace
from npu_sim.target.support import OperatorNames

DEFAULT_DMA = "dma"
"""The name of the DMA engine of a target that declares none."""


def _read_datapath(table: Any, validate: Callable[[Any], Datapath]) -> Datapath:
    if isinstance(table, dict) and table.get("engines"):
        raise ValueError("there is no field 'engines'; give each engine an [engine.NAME.datapath] table")
    try:
        return validate(table)
    except TargetError as cause:
        raise ValueError(str(cause)) from None  # Pydantic adds the table's place to this kind only.


def _write_datapath(datapath: Datapath, dump: Callable[[Datapath], dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in dump(datapath).items() if name != "engines"}


DatapathTable = Annotated[Datapath, WrapValidator(_read_datapath), WrapSerializer(_write_datapath)]
"""A datapath as a file holds it: without `engines`, which follows from the target's other tables."""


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
    datapath: DatapathTable | None = None
    """Left out, it is the target's, without the stages."""
