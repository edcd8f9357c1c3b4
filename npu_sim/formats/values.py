"""Users' arrays, checked against a graph's inputs; and seeded inputs for when they give none."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.errors import InputError
from npu_sim.fixedpoint.rounding import round_half_away
from npu_sim.formats.input_roles import MaskValues, mask_values, rows_indexed
from npu_sim.ir import DType, Graph, Tensor

# Runtimes refuse to give these layers a value that is not above zero.
_POSITIVE_KINDS = ("RSQRT", "SQRT", "LOG")


def bind_inputs(graph: Graph, given: Mapping[str, ArrayLike], *, batched: bool = False) -> list[np.ndarray]:
    """The values in the graph's order and types. If `batched`, each has one more leading axis."""
    names = [tensor.name for tensor in graph.inputs]
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dictionary with the keys {names}, not {type(given).__name__}")
    for name in given:
        if name not in names:
            raise InputError(f"the model has no input '{name}'; its inputs are {names}")
    for tensor in graph.inputs:
        if tensor.name not in given:
            raise InputError(f"input '{tensor.name}' ({tensor.type}) is missing")
    values = [_bind(tensor, given[tensor.name], batched) for tensor in graph.inputs]
    if batched and len({len(value) for value in values}) > 1:
        raise InputError(f"the inputs {names} hold different numbers of samples: {[len(v) for v in values]}")
    return values


def _bind(tensor: Tensor, given: ArrayLike, batched: bool) -> np.ndarray:
    place = f"input '{tensor.name}'"
    try:
        value = np.asarray(given)
    except ValueError as cause:
        raise InputError(f"{place} is not an array: {cause}") from cause
    if value.ndim < batched or value.shape[batched:] != tensor.shape:
        wanted = ["N"] * batched + [str(extent) for extent in tensor.shape]
        raise InputError(f"{place} must have shape [{', '.join(wanted)}], not {list(value.shape)}")
    return convert(value, tensor.dtype, place)


def convert(value: np.ndarray, dtype: DType, place: str) -> np.ndarray:
    """Integers of any type are accepted if they fit; real numbers only for a float tensor."""
    if value.dtype.kind not in ("biuf" if dtype.is_float else "biu"):
        advice = "; quantise real values first (--quantize-input)" if value.dtype.kind == "f" else ""
        raise InputError(f"{place} must be {dtype}, not {value.dtype}{advice}")
    if not dtype.is_float and (value.dtype != dtype.numpy or dtype in (DType.INT4, DType.INT48)):
        low, high = dtype.range
        for extreme in (int(value.min(initial=0)), int(value.max(initial=0))):
            if not low <= extreme <= high:
                raise InputError(f"{place} holds {extreme}, which does not fit {dtype} ({low} to {high})")
    with np.errstate(over="ignore"):
        return value.astype(dtype.numpy, copy=False)


def unscaled_integers(graph: Graph) -> frozenset[Tensor]:
    """The inputs that hold integers as such, like tokens and masks, and not quantised real values.

    An 8-bit or 16-bit input of a model with no scale at all is left out, since its scale may just be lost.
    """
    has_scales = any(tensor.quantization for tensor in graph.inputs)
    return frozenset(
        tensor
        for tensor in graph.inputs
        if not (tensor.dtype.is_float or tensor.quantization)
        if has_scales or tensor.dtype is DType.BOOL or tensor.dtype.bits > 16
    )


def whole_values(value: np.ndarray, tensor: Tensor, place: str) -> np.ndarray:
    """For an input with no scale, among real ones: whole numbers of any type are taken as they are."""
    if value.dtype.kind == "f":
        if not (np.abs(value) <= 2.0**53).all() or (value != np.rint(value)).any():
            raise InputError(f"cannot quantise {place}: the model gives no scale for '{tensor.name}'")
        value = value.astype(np.int64)
    return convert(value, tensor.dtype, place)


def quantize_values(value: np.ndarray, tensor: Tensor, place: str) -> np.ndarray:
    """Quantise real values for the tensor, rounding to nearest and saturating. Floats stay as they are."""
    if tensor.dtype.is_float or value.dtype.kind not in "biuf":
        return convert(value, tensor.dtype, place)
    if tensor.quantization is None:
        raise InputError(f"cannot quantise {place}: the model gives no scale for '{tensor.name}'")
    if np.isnan(value).any():
        raise InputError(f"cannot quantise {place}: it holds NaN")
    steps = round_half_away(value.astype(np.float64) / tensor.quantization.scale)
    return np.clip(steps + tensor.quantization.zero_point, *tensor.dtype.range).astype(tensor.dtype.numpy)


@limits.within_memory("make random inputs")
def random_inputs(graph: Graph, rng: np.random.Generator, spread: float = 1.0) -> dict[str, np.ndarray]:
    """Unit Gaussian floats, and integers over `spread` of their range about the zero point.

    An input that holds indices, as an embedding's tokens do, keeps to the rows of its table. An attention
    mask pads the end of each sequence.
    """
    rows = rows_indexed(graph)
    positive = {
        tensor for node in graph.nodes if node.layer.kind in _POSITIVE_KINDS for tensor in node.inputs
    }

    def draw(tensor: Tensor) -> np.ndarray:
        if tensor in rows:
            return np.asarray(rng.integers(rows[tensor], size=tensor.shape), tensor.dtype.numpy)
        if tensor.shape and (values := mask_values(graph, tensor)):
            return _random_mask(tensor, rng, values)
        return _random_value(tensor, rng, spread, tensor in positive)

    return {tensor.name: draw(tensor) for tensor in graph.inputs}


def _random_mask(tensor: Tensor, rng: np.random.Generator, values: MaskValues) -> np.ndarray:
    """Each sequence keeps at least its first half, and the rest is padding."""
    length = tensor.shape[-1]
    sequences = (*tensor.shape[:-1][:1], *[1] * len(tensor.shape[1:]))
    is_kept = np.arange(length) < rng.integers((length + 1) // 2, length, sequences, endpoint=True)
    return np.where(np.broadcast_to(is_kept, tensor.shape), *values).astype(tensor.dtype.numpy)


def _random_value(tensor: Tensor, rng: np.random.Generator, spread: float, is_positive: bool) -> np.ndarray:
    dtype = tensor.dtype
    if dtype.is_float:
        normal = rng.standard_normal(tensor.shape)
        return np.asarray(np.abs(normal) if is_positive else normal).astype(dtype.numpy)
    # TOSA leaves -8 out of INT4. Wide integers keep to 16 bits, so that ordinary arithmetic cannot overflow.
    low, high = (-7, 7) if dtype is DType.INT4 else DType.INT16.range if dtype.bits > 16 else dtype.range
    centre = min(max(tensor.quantization.zero_point if tensor.quantization else 0, low), high)
    reach = max(round(spread * (high - low)), 1)
    low = min(centre + 1, high) if is_positive else low
    drawn = rng.integers(max(centre - reach, low), min(centre + reach, high), tensor.shape, endpoint=True)
    return np.asarray(drawn).astype(dtype.numpy)
