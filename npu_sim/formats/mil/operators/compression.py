"""Compressed weights, which are expanded when the model is loaded."""

import math
from collections.abc import Mapping

import numpy as np

from npu_sim import limits
from npu_sim.formats.mil.arguments import Ints, Value, known, lowers, tensor
from npu_sim.formats.mil.weights import unpack_bits
from npu_sim.ir import Shape, require

_SPARSE_OPERANDS = {
    "constexpr_sparse_to_dense": ("mask", "nonzero_data"),
    "constexpr_lut_to_sparse": ("indices_mask", "indices_nonzero_data"),
    "constexpr_sparse_blockwise_shift_scale": ("data_mask", "nonzero_data"),
}


def made_consistent(kind: str, given: dict[str, Value]) -> Mapping[str, Value]:
    """For a model without its weights: a stand-in mask with one set bit for each stored value."""
    if kind not in _SPARSE_OPERANDS:
        return given
    role, stored = _SPARSE_OPERANDS[kind]
    mask, is_packed = tensor(given[role], role), "shape" in given
    shape = tuple(known(given["shape"], "shape").tolist()) if is_packed else mask.shape
    limits.check_shape(role, shape)
    bits = np.random.default_rng(0).permutation(math.prod(shape)) < tensor(given[stored], stored).size
    return given | {
        role: mask.constant(np.packbits(bits, bitorder="little") if is_packed else bits.reshape(shape))
    }


def _unpacked(packed: np.ndarray, bits: int, shape: Shape) -> np.ndarray:
    limits.check_shape("weights", shape)
    return unpack_bits(packed, bits, math.prod(shape)).reshape(shape)


def _by_block(values: np.ndarray, shape: Shape) -> np.ndarray:
    """One value for each block of a tensor, repeated so that it broadcasts against the tensor."""
    if values.size == 1:
        return values.reshape(())
    fits = values.ndim == len(shape) and not any(np.mod(shape, np.maximum(values.shape, 1)))
    require(fits, f"shape {list(values.shape)} does not divide {list(shape)} into blocks")
    for axis, count in enumerate(values.shape):
        values = values.repeat(shape[axis] // count, axis) if count > 1 else values
    return values


@lowers("constexpr_cast")
def _cast(source_val: np.ndarray, output_dtype: str) -> np.ndarray:
    return source_val


@lowers("constexpr_affine_dequantize")
def _affine(
    quantized_data: np.ndarray, zero_point: np.ndarray, scale: np.ndarray, axis: int = 0
) -> np.ndarray:
    along = [1] * quantized_data.ndim
    along[axis] = -1
    return _shift_scale(quantized_data, scale.reshape(along), zero_point.reshape(along))


@lowers("constexpr_blockwise_shift_scale")
def _shift_scale(data: np.ndarray, scale: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
    steps = data.astype(np.float64) - (0 if offset is None else _by_block(offset, data.shape))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(steps * _by_block(scale, data.shape), scale.dtype)


@lowers("constexpr_lut_to_dense")
def _palette(
    indices: np.ndarray, lut: np.ndarray, shape: Ints | None = None, vector_axis: int | None = None
) -> np.ndarray:
    """With `shape`, as in ios16, the indices are packed. From ios18, `lut` is [*groups, entry, vector]."""
    if shape is not None:
        require(
            lut.size in (2, 4, 16, 64, 256),
            f"a palette must have 2, 4, 16, 64 or 256 entries, not {lut.size}",
        )
        return lut.ravel()[_unpacked(indices, lut.size.bit_length() - 1, shape)]
    *groups, entries, width = lut.shape
    limits.check_shape("weights", (*indices.shape, width))
    vectors = lut.reshape(-1, entries, width)[
        _by_block(np.arange(math.prod(groups)).reshape(groups), indices.shape), indices
    ]
    require(width == 1 or vector_axis is not None, "a palette of vectors needs 'vector_axis'")
    axis = range(indices.ndim)[vector_axis or 0]
    return np.moveaxis(vectors, -1, axis + 1).reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])


@lowers("constexpr_sparse_to_dense")
def _sparse(nonzero_data: np.ndarray, mask: np.ndarray, shape: Ints | None = None) -> np.ndarray:
    """With `shape`, as in ios16, the mask is packed."""
    kept = (mask if shape is None else _unpacked(mask, 1, shape)) != 0
    require(
        kept.sum() == nonzero_data.size,
        f"the mask marks {kept.sum()} values, but there are {nonzero_data.size}",
    )
    dense = np.zeros(kept.shape, nonzero_data.dtype)
    dense[kept] = nonzero_data.ravel()
    return dense


@lowers("constexpr_lut_to_sparse")
def _sparse_palette(
    indices_mask: np.ndarray,
    indices_nonzero_data: np.ndarray,
    lut: np.ndarray,
    vector_axis: int | None = None,
) -> list[np.ndarray]:
    dense = _palette(_sparse(indices_nonzero_data, indices_mask), lut, vector_axis=vector_axis)
    mask = indices_mask.repeat(lut.shape[-1], vector_axis or 0)
    return [mask, dense[mask != 0]]


@lowers("constexpr_sparse_blockwise_shift_scale")
def _sparse_shift_scale(
    data_mask: np.ndarray, nonzero_data: np.ndarray, scale: np.ndarray, offset: np.ndarray | None = None
) -> list[np.ndarray]:
    return [data_mask, _shift_scale(_sparse(nonzero_data, data_mask), scale, offset)[data_mask != 0]]
