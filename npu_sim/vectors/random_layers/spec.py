"""A layer as a small description, which a manifest stores and from which the layer is built again."""

import dataclasses
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from npu_sim import limits
from npu_sim.emulator import Emulator
from npu_sim.errors import DoesNotFitError, InputError
from npu_sim.fixedpoint.interpolation import LookupTable
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import INT8_ENTRIES, INT16_ENTRIES
from npu_sim.ir import DType, GraphBuilder, Layer, Primitive, Shape, Tensor, ops, require
from npu_sim.ir.ops.staged import operand_type
from npu_sim.layers import LayerBuilder
from npu_sim.model import Model
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.target.support import TypeName
from npu_sim.vectors.random_layers.values import Description, Values, array_of

Kind = Literal[
    "conv", "depthwise", "transposed", "matmul", "max_pool", "average_pool", "add", "multiply", "sum", "steps"
]
WEIGHTED: tuple[Kind, ...] = ("conv", "depthwise", "transposed")
POOLS: tuple[Kind, ...] = ("max_pool", "average_pool")
SLIDING: tuple[Kind, ...] = ("conv", "depthwise", *POOLS)

_FLOAT_UNIT = 1 / 64
"""A float tensor's values are its integers times this."""

Pair = tuple[PositiveInt, PositiveInt]


def dtype_named(name: str) -> DType:
    return DType[name.upper()]


class RescaleStep(Description):
    step: Literal["rescale"] = "rescale"
    dtype: TypeName
    multiplier: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    """One for the layer, or a list that is cut or repeated to have one for each channel."""
    shift: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    input_zp: int = 0
    output_zp: int = 0
    rounding: Rounding = Rounding.SINGLE
    scale32: bool = True

    def operator(self, shape: Shape, source: DType) -> ops.Rescale:
        count = shape[-1] if max(len(self.multiplier), len(self.shift)) > 1 else 1
        return ops.Rescale(
            dtype=dtype_named(self.dtype),
            multiplier=(self.multiplier * count)[:count],
            shift=(self.shift * count)[:count],
            input_zp=self.input_zp,
            output_zp=self.output_zp,
            rounding=self.rounding,
            scale32=self.scale32,
        )


class ClampStep(Description):
    step: Literal["clamp"] = "clamp"
    low: int
    high: int

    def operator(self, shape: Shape, source: DType) -> ops.Clamp:
        return ops.Clamp(self.low, self.high)


class TableStep(Description):
    step: Literal["table"] = "table"
    entries: Values

    def operator(self, shape: Shape, source: DType) -> ops.Table:
        count = INT8_ENTRIES if source is DType.INT8 else INT16_ENTRIES
        return ops.Table(tuple(array_of(self.entries, [count]).tolist()))


class StageTableSpec(Description):
    entries: Values
    settings: dict[str, int | tuple[int, int]] = Field(default_factory=dict)
    """The other fields of a `LookupTable`."""


class StageStep(Description):
    """One call of `LayerBuilder.stage`."""

    step: Literal["stage"] = "stage"
    name: str
    settings: dict[str, int | str | tuple[int, ...]] = Field(default_factory=dict)
    operand: Values | None = None
    """One that lies in memory. An operand for the whole layer is among the settings."""
    operand_for: Literal["channel", "element"] = "channel"
    tables: tuple[StageTableSpec, ...] = ()

    def add_to(self, builder: LayerBuilder) -> None:
        stage = next((each for each in builder.stages if each.name == self.name), None)
        settings: dict[str, Any] = dict(self.settings)
        if stage and self.operand is not None:
            shape = builder.shape if self.operand_for == "element" else builder.shape[-1:]
            settings["operand"] = _typed(self.operand, shape, operand_type(stage.operand_bits))
        if stage and self.tables:
            require(len(self.tables) <= len(stage.entries), f"stage '{self.name}' has too few tables")
            known = {each.name for each in dataclasses.fields(LookupTable)} - {"entries"}
            unknown = {name for each in self.tables for name in each.settings} - known
            require(not unknown, f"a table has no setting {', '.join(sorted(unknown))}")
            settings["tables"] = [
                LookupTable(tuple(array_of(each.entries, [count]).tolist()), **each.settings)  # type: ignore[arg-type]
                for each, count in zip(self.tables, stage.entries, strict=False)
            ]
        builder.stage(self.name, **settings)


class StoreStep(Description):
    """`LayerBuilder.store`, for stages that do not end in a converter."""

    step: Literal["store"] = "store"
    dtype: TypeName

    def add_to(self, builder: LayerBuilder) -> None:
        builder.store(self.dtype)


PlainStep = RescaleStep | ClampStep | TableStep
AnyStep = Annotated[PlainStep | StageStep | StoreStep, Field(discriminator="step")]


class LayerSpec(Description):
    """One operator and its output steps. A field that the kind does not have is ignored.

    The kind "steps" has no operator, and "sum" is a staged target's accumulator alone.
    """

    kind: Kind
    dtype: TypeName = "int8"
    shape: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    """The input's batch, rows, columns and channels. A "matmul" takes its rows and columns as one axis."""
    input: Values
    weights: Values = (1,)
    """Or the second input of a "matmul", an "add" or a "multiply"."""
    weight_dtype: TypeName = "int8"
    bias: Values = (0,)
    channels: PositiveInt = 1
    """Of the output. For a "depthwise" layer, the depth multiplier."""
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pad: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Top, bottom, left and right. For a "transposed" layer, TOSA's `out_pad`."""
    input_zp: int = 0
    """For a convolution in stages, the value of the padding."""
    weight_zp: int = 0
    output_zp: int = 0
    """Of an "average_pool"."""
    input_steps: tuple[RescaleStep, RescaleStep] | None = None
    """What brings the two inputs of an "add" to int32."""
    steps: tuple[AnyStep, ...] = ()
    sram_bytes: PositiveInt | None = None
    """Plan as if the SRAM had only this size, or the least that will do, so that a small layer is tiled."""

    @property
    def is_staged(self) -> bool:
        return self.kind == "sum" or any(isinstance(step, StageStep | StoreStep) for step in self.steps)

    @property
    def reach(self) -> Shape:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def changed(self, **fields: Any) -> Self:
        """A copy with other fields. Padding and input that the last window does not reach are cut off.

        Raises InputError for a value that no layer can have. `model` finds what is wrong beyond that.
        """
        try:
            spec = self.model_validate(dict(self) | fields)
        except ValidationError as cause:
            first = cause.errors()[0]
            raise InputError(f"a layer's {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        if spec.kind not in SLIDING or spec.is_staged:
            return spec
        shape, pad = list(spec.shape), list(spec.pad)
        for axis, (reach, stride) in enumerate(zip(spec.reach, spec.stride, strict=True)):
            spare = max(shape[1 + axis] + sum(pad[2 * axis : 2 * axis + 2]) - reach, 0) % stride
            cut = min(spare, pad[2 * axis + 1])
            pad[2 * axis + 1] -= cut
            shape[1 + axis] = max(shape[1 + axis] - (spare - cut), 1)
        return spec.model_copy(update={"shape": tuple(shape), "pad": tuple(pad)})

    def inputs(self) -> dict[str, np.ndarray]:
        """What the layer's model is run on."""
        dtype, (batch, rows, columns, depth) = dtype_named(self.dtype), self.shape
        if self.kind == "matmul":
            first = _typed(self.input, self.shape, dtype).reshape(batch, rows * columns, depth)
            return {"x": first, "z": _typed(self.weights, (batch, depth, self.channels), dtype)}
        second = {"z": _typed(self.weights, self.shape, dtype)} if self.kind in ("add", "multiply") else {}
        return {"x": _typed(self.input, self.shape, dtype), **second}

    def model(self, target: Target, number: int = 0) -> Model:
        """Its output is "y". Raises ModelError if the description breaks an operator's or a stage's rule."""
        name = f"layer{number}"
        graph = (self.in_stages(target, name).model() if self.is_staged else self._plain(name)).graph
        layer = Layer(number, name, self.kind)
        nodes = [dataclasses.replace(node, layer=layer) for node in graph.nodes]
        return Model(dataclasses.replace(graph, nodes=nodes))

    def emulator(self, target: Target, number: int = 0) -> Emulator:
        return planned_in(self.sram_bytes, self.model(target, number), target)

    def in_stages(self, target: Target, name: str = "layer") -> LayerBuilder:
        require(self.kind in ("conv", "sum", "steps"), f"a {self.kind} layer cannot be stated in stages")
        builder = LayerBuilder(target, self.shape, self.dtype, name)
        if self.kind == "conv":
            weights = self._weights()
            builder.convolve(weights, self.stride, self.dilation, self.pad, self.input_zp, self.weight_dtype)
        elif self.kind == "sum":
            builder.add_up()
        for step in self.steps:
            require(isinstance(step, StageStep | StoreStep), f"a {step.step} cannot stand among stages")
            assert isinstance(step, StageStep | StoreStep)
            step.add_to(builder)
        return builder

    def _plain(self, name: str) -> Model:
        builder, dtype = GraphBuilder(name), dtype_named(self.dtype)
        operands = [builder.input(key, each.shape, dtype) for key, each in self.inputs().items()]

        def through(step: PlainStep, value: Tensor) -> Tensor:
            return builder.add(step.operator(value.shape, value.dtype), value)

        with builder.layer(name, self.kind):
            if self.kind in WEIGHTED:
                sums = {DType.INT8: DType.INT32, DType.INT16: DType.INT48}.get(dtype, dtype)
                count = self.channels * (self.shape[3] if self.kind == "depthwise" else 1)
                operands.append(builder.constant(self._weights(), dtype_named(self.weight_dtype), "weights"))
                operands.append(builder.constant(_typed(self.bias, [count], sums), sums, "bias"))
            elif self.kind == "add" and self.input_steps:
                operands = list(map(through, self.input_steps, operands))
            require(self.kind != "steps" or self.steps, "a layer of steps needs a step")
            value = operands[0] if self.kind == "steps" else builder.add(self.operator(), *operands)
            for step in self.steps:
                assert isinstance(step, PlainStep)
                value = through(step, value)
        builder.rename(value, "y")
        return Model(builder.finish([value]))

    def _weights(self) -> np.ndarray:
        shape = (self.channels, *self.kernel, self.shape[3])
        weights = _typed(self.weights, shape, dtype_named(self.weight_dtype))
        return weights.transpose(1, 2, 3, 0).copy() if self.kind == "depthwise" else weights

    def operator(self) -> Primitive:
        zero_points: dict[str, Any] = {"input_zp": self.input_zp, "weight_zp": self.weight_zp}
        window: dict[str, Any] = {"stride": self.stride, "pad": self.pad}
        match self.kind:
            case "conv":
                return ops.Conv2d(dilation=self.dilation, **window, **zero_points)
            case "depthwise":
                return ops.DepthwiseConv2d(dilation=self.dilation, **window, **zero_points)
            case "transposed":
                return ops.TransposeConv2d(stride=self.stride, out_pad=self.pad, **zero_points)
            case "matmul":
                return ops.MatMul(a_zp=self.input_zp, b_zp=self.weight_zp)
            case "max_pool":
                return ops.MaxPool2d(kernel=self.kernel, **window)
            case "average_pool":
                ends: dict[str, Any] = {"input_zp": self.input_zp, "output_zp": self.output_zp}
                return ops.AvgPool2d(kernel=self.kernel, **window, **ends)
        return ops.Add() if self.kind == "add" else ops.Mul()


def planned_in(sram_bytes: int | None, model: Model, target: Target) -> Emulator:
    """Our own compiler's plan for no more than the target's SRAM."""
    if sram_bytes is None or sram_bytes >= target.memory.sram.size_bytes:
        return Emulator(model, target, "npu-sim")
    try:
        return Emulator(model, load_target(target, {"memory.sram.size_bytes": sram_bytes}), "npu-sim")
    except DoesNotFitError as refusal:
        return planned_in(refusal.needed_bytes if refusal.needed_bytes > sram_bytes else None, model, target)


def _typed(values: Values, shape: Shape | list[int], dtype: DType) -> np.ndarray:
    limits.check_shape("a described tensor", tuple(shape))
    array = array_of(values, shape)
    if dtype.is_float:
        return (array * _FLOAT_UNIT).astype(dtype.numpy)
    low, high = dtype.range
    for value in (int(array.min()), int(array.max())) if math.prod(shape) else ():
        require(low <= value <= high, f"{value} does not fit {dtype}")
    return array.astype(dtype.numpy)
