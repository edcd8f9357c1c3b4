"""Restates a region's function in the engines' own operators."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npu_sim.fixedpoint.datapath import MAIN_ENGINE, Datapath
from npu_sim.fixedpoint.stages import Granularity, StageKind
from npu_sim.ir import DType, EngineKind, Layer, Node, Primitive, Shape, Tensor, TensorType, ops
from npu_sim.ir.ops.staged import operand_type
from npu_sim.ir.passes.mapping.fitting import Fit, fit_affine
from npu_sim.ir.passes.mapping.lookups import fit_lookup
from npu_sim.ir.passes.mapping.recipes import Affine, Operand, Slot, has_channel_gain
from npu_sim.ir.passes.mapping.reciprocals import fit_reciprocals
from npu_sim.ir.passes.mapping.regions import (
    Constants,
    Function,
    Product,
    Region,
    Tabulated,
    UnmappableError,
    read_function,
)

_MOST_ERROR = 0.005
"""The RMS error that a layer may have, as a share of its results' range. Beyond it the host computes it."""
_LEAST_SPAN = 256
"""A range of fewer LSBs counts as this many, so that an error of about one LSB is always allowed."""
_MOST_FUSED_NOISE = 1 / 24
"""In squared LSBs: half of what rounding a convolution's result to its type would add."""
_MOST_DENSE_CHANNELS = 64
"""As a dense convolution, a depthwise one costs this many times its products. Then a CPU is as quick."""
_MOST_GAIN_AFTER_POOL = 2
"""A pool rounds to its input's scale, and a gain after it magnifies that error."""


class Instruction(NamedTuple):
    """An operator on the running value. Its other inputs are tensors of the model, or new constants."""

    operator: Primitive
    layer: Layer
    operands: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Lowered:
    source: Tensor
    instructions: tuple[Instruction, ...]
    noise: float = 0
    losses: dict[str, str] = field(default_factory=dict)
    """By the name of the stage, or of whatever else departs from the model."""


class _Sums(NamedTuple):
    """A convolution on the bare array, and the affine function that is left for the stages."""

    source: Tensor
    instructions: tuple[Instruction, ...]
    shape: Shape
    affine: Affine
    engine: str
    losses: dict[str, str]


class Lowerer:
    """Each method raises UnmappableError if the stages cannot compute the region, or only badly."""

    def __init__(self, datapath: Datapath, constants: Constants, producers: dict[Tensor, Node]) -> None:
        self._datapath, self._constants, self._producers = datapath, constants, producers

    def lower(self, region: Region) -> Lowered:
        if region.output.dtype not in ops.rules.NARROW_INTEGERS:
            raise UnmappableError(f"its stages give no {region.output.dtype} tensor")
        if isinstance(pool := region.core.operator, ops.MaxPool2d):
            return Lowered(
                region.core.inputs[0], (self._pool("max", pool, region.core, region.output.dtype),)
            )
        function = self._read(region)
        try:
            return self._lowered(region, function)
        except UnmappableError:
            least, greatest = region.output.dtype.range
            if (function.low, function.high) == (least, greatest) or len(region.nodes) == 1:
                raise
        # The stages that could clamp are taken, so the clamp gets a pass of its own.
        first = self._lowered(region, replace(function, low=least, high=greatest))
        clamp = _identity(region.output.dtype, function.low, function.high)
        return self._then(first, clamp, region, region.output.shape)

    def fused(self, convolution: Region, region: Region) -> Lowered:
        """`region` adds a tensor to the convolution's result, or multiplies by one, before it is rounded."""
        inner, outer = self._read(convolution), self._read(region)
        middle = convolution.output
        least, greatest = middle.dtype.range
        # With its zero point at an end of the type, saturation is the layer's ReLU, and cannot be left out.
        if (inner.low, inner.high) != (least, greatest) or inner.zero_point in (least, greatest):
            raise UnmappableError("the convolution has an activation")
        sums = self._sums(convolution, inner)
        for source, after in self._elementwise(region, outer):
            if source is not middle or not (after.addend or after.factor) or sums.shape != middle.shape:
                continue
            if middle in [each.tensor for each in (after.addend, after.factor) if each]:
                continue
            gain, offset = sums.affine.gain, sums.affine.offset + inner.zero_point
            reach = sums.affine.reach
            if after.factor:
                # A product has no range of its own to fit the stages to, so that of the middle tensor serves.
                ends = (np.array([[least], [greatest]]) - offset) / gain
                reach = np.clip(ends[0], *reach), np.clip(ends[1], *reach)
            affine = replace(
                after, gain=gain * after.gain, offset=offset * after.gain + after.offset, reach=reach
            )
            lowered = self._after_sums(sums, affine, region)
            if lowered.noise <= _MOST_FUSED_NOISE * (1 if middle.dtype is DType.INT8 else 24):
                loss = f"takes layer {convolution.nodes[-1].layer.index}'s result unrounded and unsaturated"
                return replace(lowered, losses={"fusion": loss} | lowered.losses)
        raise UnmappableError("too few stages are left after the convolution")

    def _read(self, region: Region) -> Function:
        return read_function(region, self._constants, self._producers)

    def _lowered(self, region: Region, function: Function) -> Lowered:
        terms = list(function.linear.gains)
        match terms:
            case [Node(operator=ops.Weighted() | ops.MatMul())]:
                sums = self._sums(region, function)
                return self._after_sums(sums, sums.affine, region)
            case [Node() as node]:
                return self._mean(region, function, node)
            case [Tabulated() as lookup]:
                return self._lookup(region, function, lookup)
        options, refusal = [], UnmappableError("no stage takes its operands")
        for source, affine in self._elementwise(region, function):
            try:
                options.append(self._then(Lowered(source, ()), affine, region, source.shape))
            except UnmappableError as cause:
                refusal = cause
        if not options:
            raise refusal
        return min(options, key=lambda each: each.noise)

    def _elementwise(self, region: Region, function: Function) -> Iterator[tuple[Tensor, Affine]]:
        """Each way to state the function with one tensor as the running value and another as an operand."""
        gains, result = function.linear.gains, region.output

        def affine_of(
            source: Tensor,
            gain: np.ndarray,
            offset: np.ndarray,
            factor: Operand | None = None,
            addend: Operand | None = None,
        ) -> Affine:
            least, greatest = (np.array([end]) for end in source.dtype.range)
            limits = result.dtype, function.low, function.high, function.zero_point
            return Affine(gain, offset, (least, greatest), *limits, factor, addend)

        def pairs_up(source: Tensor, other: Tensor) -> bool:
            is_row = other.shape == (*[1] * (result.type.rank - 1), *result.shape[-1:])
            runs = source.shape == result.shape and source not in self._constants
            return runs and (is_row or other.shape == result.shape)

        match list(gains):
            case [Tensor() as source] if source.type.size == result.type.size:
                yield source, affine_of(source, gains[source], function.linear.offset)
            case [Tensor() as first, Tensor() as second]:
                for source, other in ((first, second), (second, first)):
                    if pairs_up(source, other) and gains[other].size == 1 and gains[other][0]:
                        addend = Operand(other, float(gains[other][0]))
                        yield source, affine_of(source, gains[source], function.linear.offset, addend=addend)
            case [Product() as product] if gains[product].size == 1 and not function.linear.offset.any():
                weight, sides = (
                    float(gains[product][0]),
                    list(zip(product.factors, product.zero_points, strict=True)),
                )
                for (source, own_zero), (other, zero) in (sides, sides[::-1]):
                    if pairs_up(source, other):
                        centred = source, np.ones(1), np.array([-float(own_zero)])
                        yield source, affine_of(*centred, factor=Operand(other, weight, zero))
                        if zero:  # a * (b - zero) = a * b - zero * a, for stages that cannot subtract from b.
                            addend = Operand(source, -weight * zero, own_zero)
                            yield source, affine_of(*centred, factor=Operand(other, weight), addend=addend)

    def _sums(self, region: Region, function: Function) -> _Sums:
        """Takes both zero points and the bias out of a convolution: the array has none of them."""
        (node, gain), *others = function.linear.gains.items()
        if others or not (isinstance(node, Node) and isinstance(node.operator, ops.Weighted | ops.MatMul)):
            raise UnmappableError("it is no single convolution")
        source, before, convolution, weights, bias = self._as_conv2d(node)
        engine = self._datapath.engine_for(convolution.name, EngineKind.MAC_ARRAY)
        gain = np.broadcast_to(gain, len(weights)).astype(np.float64)
        offset = function.linear.offset + gain * bias
        equalise = not has_channel_gain(list(self._datapath.stream_from(engine)))
        dtype = node.inputs[1].dtype
        dtype = DType.INT8 if dtype is DType.INT4 and convolution.weight_zp else dtype
        weights, gain, is_rounded = _held_weights(weights, gain, dtype, source.dtype, equalise)
        losses = {}
        if is_rounded:
            why = "no stage has a multiplier for each channel" if equalise else "the array has no zero point"
            losses["weights"] = f"are rounded again, because {why}"
        # The border holds the zero point, so every window's sum is off by the same zero point * sum(w).
        offset = offset - gain * convolution.input_zp * weights.sum((1, 2, 3))
        corners = [weights * end for end in source.dtype.range]
        reach = np.minimum(*corners).sum((1, 2, 3)), np.maximum(*corners).sum((1, 2, 3))
        array = ops.ArrayConv2d(
            engine=engine,
            accumulator=self._datapath.of_engine(engine).accumulator,
            pad=convolution.pad,
            stride=convolution.stride,
            dilation=convolution.dilation,
            pad_value=convolution.input_zp,
        )
        held = _constant(node.inputs[1].name, weights, dtype)
        shape = node.output.shape if not before else (1, 1, *node.output.shape[1:])
        if not before:
            source = self._uncropped(source, array, held, shape)
        affine = Affine(
            gain, offset, reach, region.output.dtype, function.low, function.high, function.zero_point
        )
        return _Sums(
            source, (*before, Instruction(array, node.layer, (held,))), shape, affine, engine, losses
        )

    def _as_conv2d(
        self, node: Node
    ) -> tuple[Tensor, tuple[Instruction, ...], ops.Conv2d, np.ndarray, np.ndarray]:
        """The input, what reshapes it, a dense convolution, its centred weights, and its bias."""
        operator, (source, *parameters) = node.operator, node.inputs
        if not all(tensor in self._constants for tensor in parameters):
            raise UnmappableError("its stages need constant weights and bias")
        weights, *biases = (self._constants[tensor].astype(np.int64) for tensor in parameters)
        if isinstance(operator, ops.MatMul) and len(weights) == 1:
            reshape = Instruction(ops.Reshape((1, *source.shape)), node.layer)
            dense = ops.Conv2d(input_zp=operator.a_zp, weight_zp=operator.b_zp)
            return source, (reshape,), dense, (weights[0].T - operator.b_zp)[:, None, None], np.zeros(1)
        if isinstance(operator, ops.Conv2d):
            return source, (), operator, weights - operator.weight_zp, biases[0]
        if not isinstance(operator, ops.DepthwiseConv2d):
            raise UnmappableError(f"its array has no {operator.name}")
        height, width, channels, multiplier = weights.shape
        if channels > _MOST_DENSE_CHANNELS:
            raise UnmappableError(f"its array has no depthwise mode, and {channels} channels are too many")
        filters = (weights - operator.weight_zp).reshape(height, width, -1).transpose(2, 0, 1)
        diagonal = np.eye(channels, dtype=np.int64).repeat(multiplier, 0)[:, None, None]
        return source, (), ops.Conv2d(**vars(operator)), filters[..., None] * diagonal, biases[0]

    def _uncropped(self, source: Tensor, array: ops.ArrayConv2d, weights: Tensor, shape: Shape) -> Tensor:
        """TOSA needs the rows that no window reaches to be sliced off. An array simply leaves them."""
        producer = self._producers.get(source)
        if not (producer and isinstance(producer.operator, ops.Slice)) or any(producer.operator.start):
            return source
        whole = producer.inputs[0]
        padded_crop = any(
            array.pad[2 * at + 1] and whole.shape[1 + at] != source.shape[1 + at] for at in (0, 1)
        )
        if padded_crop or whole.shape[::3] != source.shape[::3]:
            return source
        return whole if array.infer([whole.type, weights.type]).shape == shape else source

    def _after_sums(self, sums: _Sums, affine: Affine, region: Region) -> Lowered:
        bits = self._datapath.of_engine(sums.engine).accumulator_bits
        stream = list(self._datapath.stream_from(sums.engine))
        fit = _accepted(fit_affine(affine, stream, bits, math.prod(sums.shape)), affine.dtype)
        uses = self._instructions(fit, sums.shape, sums.instructions[-1].layer, region)
        return Lowered(sums.source, (*sums.instructions, *uses), fit.noise, sums.losses | fit.losses)

    def _mean(self, region: Region, function: Function, node: Node) -> Lowered:
        """A pool in the input's scale, and a pass of its own if the result has another."""
        before: tuple[Instruction, ...] = ()
        if isinstance(pool := node.operator, ops.AvgPool2d):
            if any(pool.pad):
                raise UnmappableError("its pool counts the border in an average, and the model does not")
            source, shape = node.inputs[0], node.output.shape
        else:
            source, whole, axes = function.summed[node]
            outer, inner = math.prod(whole[: axes.start]), math.prod(whole[axes.stop :])
            count = math.prod(whole[axes.start : axes.stop])
            # A square window keeps each side, and so each reciprocal, within what pooling engines have.
            height = max(side for side in range(1, math.isqrt(count) + 1) if count % side == 0)
            pool = ops.AvgPool2d(kernel=(height, count // height))
            before = (Instruction(ops.Reshape((outer, *pool.kernel, inner)), node.layer),)
            shape = (outer, 1, 1, inner)
        gain, dtype = function.linear.gains[node] * pool.window.size, region.output.dtype
        if gain.size > 1 or function.linear.offset.size > 1 or abs(gain[0]) > _MOST_GAIN_AFTER_POOL:
            raise UnmappableError("its pool would round the mean too coarsely for the result's scale")
        instruction = self._pool("average", pool, node, source.dtype)
        assert isinstance(instruction.operator, ops.StagePool)
        zero_point = source.quantization.zero_point if source.quantization else pool.input_zp
        average, error, largest = fit_reciprocals(
            instruction.operator, source.dtype, pool.input_zp, zero_point
        )
        if error > _MOST_ERROR * 2**source.dtype.bits:
            raise UnmappableError(f"stage '{average.stage.name}' has too few bits for its reciprocals")
        loss = f"multiplies by two reciprocals and rounds after each (up to {max(largest, 0.5):.2g} LSB)"
        lowered = Lowered(
            source, (*before, instruction._replace(operator=average)), losses={average.stage.name: loss}
        )
        affine = replace(
            _identity(source.dtype, function.low, function.high),
            gain=gain,
            offset=function.linear.offset,
            dtype=dtype,
            zero_point=function.zero_point,
        )
        drift = np.abs((gain - 1) * source.dtype.range + affine.offset + affine.zero_point).max()
        if drift < 0.01 and dtype is source.dtype and (function.low, function.high) == dtype.range:
            return lowered
        return self._then(lowered, affine, region, shape)

    def _pool(self, function: str, pool: ops.Pool, node: Node, dtype: DType) -> Instruction:
        for stream in self._streams(EngineKind.POOLING):
            for engine, stage in stream:
                if (
                    stage.kind == StageKind.POOL
                    and function in stage.offered_functions
                    and dtype.bits <= stage.bits
                ):
                    window = {name: getattr(pool, name) for name in ("kernel", "stride", "pad")}
                    return Instruction(
                        ops.StagePool(engine=engine, stage=stage, function=function, **window), node.layer
                    )
        raise UnmappableError(f"no stage takes the {function} of {dtype} windows")

    def _lookup(self, region: Region, function: Function, lookup: Tabulated) -> Lowered:
        gain, offset, source = function.linear.gains[lookup], function.linear.offset, lookup.source
        if gain.size > 1 or offset.size > 1 or source.type.size != region.output.type.size:
            raise UnmappableError("its stages have one table for all channels")
        wanted = np.clip(lookup.results * gain + offset + function.zero_point, function.low, function.high)
        dtype = region.output.dtype
        fit = self._best(
            EngineKind.TABLE, lambda stream: fit_lookup(wanted, source.dtype, dtype, stream), dtype
        )
        instructions = self._instructions(fit, source.shape, region.core.layer, region)
        return Lowered(source, instructions, fit.noise, fit.losses)

    def _then(self, first: Lowered, affine: Affine, region: Region, shape: Shape) -> Lowered:
        """One more pass, from memory, over what `first` gives."""
        bits = int(affine.reach[1].max()).bit_length() + 1
        size = math.prod(shape)
        fit = self._best(
            EngineKind.VECTOR, lambda stream: fit_affine(affine, stream, bits, size), affine.dtype
        )
        more = self._instructions(fit, shape, region.core.layer, region)
        if first.instructions and not isinstance(first.instructions[-1].operator, ops.StagePool):
            more = (Instruction(ops.Reshape(shape), region.core.layer), *more)
        return Lowered(
            first.source, first.instructions + more, first.noise + fit.noise, first.losses | fit.losses
        )

    def _best(self, kind: EngineKind, fit_to: Callable[[Sequence[Slot]], Fit | None], dtype: DType) -> Fit:
        """The fit on the first engine that has a good one, starting with those of this kind."""
        refusal = UnmappableError("no stage has its function")
        for stream in self._streams(kind):
            try:
                if fit := fit_to(stream):
                    return _accepted(fit, dtype)
            except UnmappableError as cause:
                refusal = cause
        raise refusal

    def _streams(self, kind: EngineKind) -> list[list[Slot]]:
        """The stages from each engine on. A MAC array's are the last resort for a value in memory."""
        engines = sorted(
            self._datapath.engines, key=lambda each: (each.kind != kind, each.kind == "mac_array")
        )
        return [
            list(self._datapath.stream_from(name))
            for name in [each.name for each in engines] or [MAIN_ENGINE]
        ]

    def _instructions(self, fit: Fit, shape: Shape, layer: Layer, region: Region) -> tuple[Instruction, ...]:
        """Stages belong to `layer` until one takes a second tensor. The last belongs to the result's."""
        made = []
        for operator, operand in fit.uses:
            if isinstance(operand, np.ndarray):
                row = np.broadcast_to(operand, (*[1] * (len(shape) - 1), *shape[-1:]))
                dtype = operand_type(operator.stage.operand_bits_for(Granularity.CHANNEL))
                operand = _constant(f"{region.output.name}/{operator.stage.name}_operand", row, dtype)
            elif operand is not None:
                layer = region.core.layer
            made.append(Instruction(operator, layer, () if operand is None else (operand,)))
        return (*made[:-1], made[-1]._replace(layer=region.nodes[-1].layer))


def _accepted(fit: Fit | None, dtype: DType) -> Fit:
    if fit is None:
        raise UnmappableError(f"its stages lack a function that it needs, or cannot give {dtype}")
    if (error := math.sqrt(max(fit.noise, 0))) > _MOST_ERROR * max(fit.span, _LEAST_SPAN):
        raise UnmappableError(f"its stages would be off by {error:.3g} LSB (RMS)")
    return fit


def _identity(dtype: DType, low: int, high: int) -> Affine:
    least, greatest = dtype.range
    return Affine(np.ones(1), np.zeros(1), (np.array([least]), np.array([greatest])), dtype, low, high)


def _constant(name: str, values: np.ndarray, dtype: DType) -> Tensor:
    return Tensor(name, TensorType(values.shape, dtype), np.ascontiguousarray(values, dtype.numpy))


def _held_weights(
    weights: np.ndarray, gain: np.ndarray, dtype: DType, source: DType, equalise: bool
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Weights that fit `dtype`, each channel's gain with them, and whether any had to be rounded."""
    # A channel that no input moves by a hundredth of an LSB often has a tiny gain and a huge bias, which
    # would take the shared shifts from all others. It is a constant, so it gets no weights and a usual gain.
    is_dead = np.abs(gain) * np.abs(weights).sum((1, 2, 3)) * 2**source.bits < 0.01
    weights = weights * ~is_dead[:, None, None, None]
    low, high = dtype.range
    excess = np.maximum(weights.max((1, 2, 3)) / high, weights.min((1, 2, 3)) / low)
    held = gain * np.maximum(excess, 1)
    if not is_dead.all():
        held = np.where(is_dead, np.abs(held[~is_dead]).max(), held)
    if equalise or is_dead.all():
        held = np.full_like(held, np.abs(held).max() or 1)
    exact = weights * (gain / held)[:, None, None, None]
    rounded = np.rint(exact).astype(np.int64)
    return rounded, held, not np.array_equal(rounded, exact)
