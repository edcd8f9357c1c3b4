"""`quantize`, as users call it: it asks a target what its NPU runs, and holds the result to that."""

from collections.abc import Iterable

import numpy as np

from npu_sim.emulator import AMPLE_SRAM, Emulator, TargetLike
from npu_sim.errors import DoesNotFitError, InputError, UnsupportedError
from npu_sim.formats.datasets import Progress
from npu_sim.formats.kit import rescaling
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.quantized_type import QuantizedType, accumulator_type
from npu_sim.ir import DType, GraphBuilder, ops
from npu_sim.machine.timing.estimate import LayerEstimate
from npu_sim.model import Model
from npu_sim.quantizer.auto import DEFAULT_FLOOR_DB, Abilities
from npu_sim.quantizer.emitter import INT48_RULE, RULE
from npu_sim.quantizer.quantize import Samples, quantize_model
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target

_LAYERS_NAMED = 3
_SIDE = 16


def quantize(
    model: Model,
    samples: Samples,
    scheme: str = "auto",
    *,
    calibration: str | None = None,
    percentile: float | None = None,
    weight_bits: int = 8,
    min_sqnr_db: float = DEFAULT_FLOOR_DB,
    target: TargetLike | None = None,
    compiler: str | None = None,
    progress: Progress = lambda done: None,
) -> Model:
    """A model with integer inputs and outputs, under the same names and shapes, and no float inside.

    `scheme` is "int8", "int16x8" or "auto", which is int8 with as much int16 as `min_sqnr_db` needs at the
    outputs, and gives an `AccuracyWarning` if that is out of reach. `weight_bits` is 8 or 4.

    `calibration` is "minmax", or "percentile", which leaves out (100 - `percentile`)% of a tensor's
    values at each end. It is "minmax" unless a percentile is given.

    With a `target`, every layer of the result runs on its NPU, or else UnsupportedError names the others.
    """
    if target is None and compiler:
        raise InputError("a compiler needs a target")
    npu = None if target is None else load_target(target)
    small = quantize_model(
        model,
        samples,
        scheme,
        calibration=calibration,
        percentile=percentile,
        weight_bits=weight_bits,
        min_sqnr_db=min_sqnr_db,
        abilities=abilities_of(npu, compiler) if npu else Abilities(),
        progress=progress,
    )
    if npu and (hosted := _host_layers(small, npu, compiler)):
        problem = f"the NPU of {npu.name} cannot run all of {model.name} quantised:"
        advice = "Without a target it is quantised all the same, and these layers run on the host."
        raise UnsupportedError("\n  ".join([problem, *_by_reason(hosted)]) + f"\n{advice}")
    return small


def abilities_of(target: Target, compiler: str | None = None) -> Abilities:
    """Asks the target's compiler, with one small layer for each question."""

    def runs(data: DType, other: DType, result: DType, operator: ops.Conv2d | ops.MatMul) -> bool:
        return not _host_layers(_product(data, other, result, operator), target, compiler)

    narrow, wide = DType.INT8, DType.INT16
    has_int16 = runs(narrow, narrow, wide, ops.Conv2d())
    return Abilities(
        int16_tensors=has_int16,
        int16_convolutions=has_int16 and runs(wide, narrow, wide, ops.Conv2d()),
        int16_matmuls=has_int16 and runs(wide, wide, wide, ops.MatMul()),
        int4_weights=runs(narrow, DType.INT4, narrow, ops.Conv2d()),
    )


def _product(data: DType, other: DType, result: DType, operator: ops.Conv2d | ops.MatMul) -> Model:
    builder = GraphBuilder()
    if isinstance(operator, ops.MatMul):
        inputs = [builder.input(name, (1, _SIDE, _SIDE), data) for name in "ab"]
    else:
        inputs = [
            builder.input("a", (1, _SIDE, 1, _SIDE), data),
            builder.constant(np.ones((_SIDE, 1, 1, _SIDE)), other),
            builder.constant(np.zeros(_SIDE), accumulator_type(data)),
        ]
    sums, rule = Expr(builder, builder.add(operator, *inputs)), RULE if data is DType.INT8 else INT48_RULE
    return Model(builder.finish([rescaling.rescale(sums, 0.01, rule, QuantizedType(result)).tensor]))


def _host_layers(model: Model, target: Target, compiler: str | None) -> list[LayerEstimate]:
    """Whether the model also fits the target's memories is for `estimate` to say."""
    try:
        emulator = Emulator(model, target, compiler)
    except DoesNotFitError:
        memories = ("sram", "external") if target.memory.external else ("sram",)
        roomy = load_target(target, {f"memory.{name}.size_bytes": AMPLE_SRAM for name in memories})
        emulator = Emulator(model, roomy, compiler)
    return [layer for layer in emulator.estimate().layers if layer.reason]


def _by_reason(layers: Iterable[LayerEstimate]) -> list[str]:
    names: dict[str, list[str]] = {}
    for layer in layers:
        names.setdefault(layer.reason, []).append(f"'{layer.name}'")
    return [
        ", ".join(each[:_LAYERS_NAMED])
        + (f" and {len(each) - _LAYERS_NAMED} more" if len(each) > _LAYERS_NAMED else "")
        + f": {reason}"
        for reason, each in names.items()
    ]
