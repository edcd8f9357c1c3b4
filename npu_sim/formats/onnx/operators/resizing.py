"""Resize and Upsample: nearest on any axes, linear on one or two, and any filter for floats."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from npu_sim import limits
from npu_sim.fixedpoint.arithmetic import Kind
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.kit import movement, rescaling, resizing, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Trait, choice, refuse
from npu_sim.formats.kit.rescaling import unsigned_offset
from npu_sim.formats.onnx.context import NodeContext, integers, lowers
from npu_sim.ir import DType, require

_HALF = np.float32(0.5)
_LARGEST_UNIT = 1 << 10
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - _HALF),
    "round_prefer_ceil": round_half_away,
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclasses.dataclass(frozen=True)
class _ResizedAxis:
    extent: int
    size: int
    scale: np.float32
    transformation: str

    def sources(self) -> np.ndarray:
        """Where each output lies in the input, in float32 as runtimes find it."""
        x, single = np.arange(self.size, dtype=np.float32), self.size == 1
        centred = (x + _HALF) / self.scale - _HALF
        positions = {
            "half_pixel": centred,
            "pytorch_half_pixel": x if single else centred,
            "asymmetric": x / self.scale,
            "align_corners": x * (self.extent - 1) / max(self.size - 1, 1),
            "tf_half_pixel_for_nn": (x + _HALF) / self.scale,
        }
        return choice(positions, self.transformation, "coordinate_transformation_mode")

    def weights(self, cubic_a: float | None, antialias: int, exclude_outside: int) -> np.ndarray:
        """Each input's share in each output, by Keys' cubic kernel or, without `cubic_a`, the linear one."""
        # An antialiasing filter is as much wider as the image gets smaller.
        stretch = max(1 / float(self.scale), 1) if antialias else 1
        reach = math.ceil((1 if cubic_a is None else 2) * stretch)
        limits.check_shape("Resize's weights", (self.size, max(self.extent, 2 * reach)))
        sources = self.sources().astype(np.float64)[:, None]
        taps = np.floor(sources).astype(int) + np.arange(1 - reach, reach + 1)
        d = np.abs(taps - sources) / stretch
        if cubic_a is None:
            shares = np.maximum(1 - d, 0)
        else:
            near, far = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1, cubic_a * (((d - 5) * d + 8) * d - 4)
            shares = np.select([d <= 1, d < 2], [near, far])
        inside = taps.clip(0, self.extent - 1)
        shares *= (taps == inside) | (not exclude_outside)
        matrix = np.zeros((self.size, self.extent))
        np.add.at(matrix, (np.arange(self.size)[:, None], inside), shares / shares.sum(1, keepdims=True))
        return matrix

    def sampling(self) -> resizing.Sampling:
        sources = self.sources()
        if self.transformation == "align_corners" or (self.size == 1 and not sources[0]):
            return resizing.Sampling.between(self.extent, self.size, align_corners=self.size > 1)
        ratio = Fraction(float(self.scale)).limit_denominator(_LARGEST_UNIT)
        centred = self.transformation != "asymmetric"
        exact = resizing.Sampling.between(ratio.denominator, ratio.numerator, half_pixel=centred)
        return dataclasses.replace(exact, size=self.size)


@lowers("Upsample", traits=Trait.ORDER_PRESERVING)
def _upsample(
    context: NodeContext, x: Expr, scales: Expr | Sequence[float], *, mode: str = "nearest"
) -> Expr:
    factors = scales if isinstance(scales, Expr) else context.constant(scales)
    return _resize(
        context,
        x,
        None,
        factors,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@lowers("Resize", traits=Trait.ORDER_PRESERVING)
def _resize(
    context: NodeContext,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] = (),
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Expr:
    if roi and not (scales or sizes):  # Opset 10 has the scales in second place, and Upsample's rules.
        return _upsample(context, x, roi, mode=mode)
    if keep_aspect_ratio_policy != "stretch":
        refuse("keep_aspect_ratio_policy is not supported")
    changed = _changed_axes(x, list(axes or range(x.rank)), scales, sizes, coordinate_transformation_mode)
    if mode == "cubic" or (mode == "linear" and (antialias or len(changed) > 2)):
        if not x.dtype.is_float:
            refuse("cubic, antialiased and three-axis interpolation need floats")
        for index, axis in changed.items():
            weights = axis.weights(cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
            x = _filtered(x, index, weights)
        return x
    if choice({"nearest": True, "linear": False, "bilinear": False}, mode, "mode") or not changed:
        pick = choice(_NEAREST, nearest_mode, "nearest_mode")
        picks = {
            index: pick(axis.sources()).clip(0, axis.extent - 1).astype(int)
            for index, axis in changed.items()
        }
        return context.views.moved(x, lambda data: _nearest(data, picks))
    if len(changed) > 2:
        refuse(f"linear interpolation runs along at most two axes, not {len(changed)}")
    return _linear(context, x, {index: axis.sampling() for index, axis in changed.items()})


def _changed_axes(
    x: Expr, axes: Sequence[int], scales: Expr | None, sizes: Expr | None, transformation: str
) -> dict[int, _ResizedAxis]:
    extents = np.array([x.shape[x.axis(axis)] for axis in axes], np.float32)
    if sizes and sizes.size:
        wanted = integers(sizes, "the sizes")
        factors = np.array(wanted, np.float32) / extents
    else:
        require(scales, "needs scales or sizes")
        assert scales
        factors = scales.known("the scales").astype(np.float32)
        wanted = [int(size) for size in extents * factors]
    require(min(wanted) >= 1, f"cannot resize {list(x.shape)} to {wanted}")
    limits.check_shape("Resize", wanted)
    return {
        x.axis(axis): _ResizedAxis(x.shape[axis], size, factor, transformation)
        for axis, size, factor in zip(axes, wanted, factors, strict=True)
        if factor != 1
    }


def _filtered(x: Expr, axis: int, weights: np.ndarray) -> Expr:
    """A constant is filtered here, because a position embedding is too large for the usual folding."""
    if x.data is not None:
        limits.check_shape("Resize", x.shape_with(axis, len(weights)))
        return x.constant(np.moveaxis(np.tensordot(weights, x.data, (1, axis)), 0, axis))
    return weighted.matmul(x.move_axis(axis, -1), x.constant(weights.T)).move_axis(-1, axis)


def _as_image(x: Expr, axes: Sequence[int], resize: Callable[[Expr], Expr]) -> Expr:
    """Resize with one or two axes as the height and width of a channels-last image."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    order = [*others[:1], *axes, *others[1:]]
    moved, batch = x.transpose(*order), [x.shape[axis] for axis in others[:1]]
    image = resize(
        moved.reshape(math.prod(batch), *[1] * (2 - len(axes)), *(x.shape[axis] for axis in axes), -1)
    )
    shape = (*batch, *image.shape[3 - len(axes) : 3], *(x.shape[axis] for axis in others[1:]))
    return image.reshape(*shape).transpose(*map(order.index, range(x.rank)))


def _nearest(x: Expr, picks: dict[int, np.ndarray]) -> Expr:
    for axis in sorted(picks)[:-2]:
        x = movement.gather(x, x.constant(picks[axis], DType.INT32), axis)
    axes = sorted(picks)[-2:]
    sources = [np.zeros(1, int)] * (2 - len(axes)) + [picks[axis] for axis in axes]
    return _as_image(x, axes, lambda image: resizing.resize_nearest(image, sources)) if axes else x


def _linear(context: NodeContext, x: Expr, samplings: dict[int, resizing.Sampling]) -> Expr:
    axes = sorted(samplings)
    rows, columns = [resizing.Sampling(1, 1, 1)] * (2 - len(axes)) + [samplings[axis] for axis in axes]
    gain = rows.unit * columns.unit
    interpolated = functools.partial(resizing.resize_bilinear, rows=rows, columns=columns)
    if x.dtype.is_integer:  # ONNX interpolates plain integers too, and truncates.
        whole = (
            _as_image(context.views.signed(x), axes, interpolated).cast(DType.INT32)
            + unsigned_offset(x.dtype) * gain
        )
        return (whole / gain).cast(x.dtype)
    operands = context.operands(x)
    if not (operands and context.target and operands[0].dtype is DType.INT8):
        return _as_image(x, axes, interpolated)
    codes, output = operands[0], context.target.signed
    real, rule = codes.scale / (gain * output.scale), context.rule(Kind.OTHER, codes)

    def rescaled(image: Expr) -> Expr:
        return rescaling.rescale(interpolated(image), real, rule, output, input_zp=codes.zero_point * gain)

    return context.views.dequantized(_as_image(codes, axes, rescaled), x.dtype)
