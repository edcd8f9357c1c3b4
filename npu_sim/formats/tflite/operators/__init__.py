"""The lowering of each TFLite operator, by family."""

from npu_sim.formats.tflite.call import Lowering
from npu_sim.formats.tflite.operators import (
    activations,
    arithmetic,
    control,
    conversions,
    layout,
    recurrent,
    reductions,
    resizing,
    weighted,
)

_FAMILIES = (activations, arithmetic, control, conversions, layout, recurrent, reductions, resizing, weighted)
LOWERINGS: dict[str, Lowering] = {kind: how for family in _FAMILIES for kind, how in family.LOWERINGS.items()}
