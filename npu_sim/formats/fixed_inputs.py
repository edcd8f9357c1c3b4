"""Makes an input constant, as `load(fixed=)` and `--fix` ask."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import limits
from npu_sim.errors import InputError
from npu_sim.formats.open_shapes import OPEN, shown
from npu_sim.formats.tensors.numpy_files import open_npy
from npu_sim.formats.values import convert
from npu_sim.ir import DType, Graph, Shape
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.folding import fold_constants


def as_arrays(fixed: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Copies, so that a later change to the caller's arrays does not change the model."""
    try:
        return {name: np.array(value) for name, value in fixed.items()}
    except ValueError as cause:
        raise InputError(f"a fixed value is not an array: {cause}") from cause


def require_inputs(fixed: Collection[str], inputs: Collection[str]) -> None:
    for name in fixed:
        if name not in inputs:
            raise InputError(f"the model has no input '{name}' to fix; its inputs are {list(inputs)}")


def fixed_value(name: str, value: np.ndarray, dtype: DType, declared: Shape | None) -> np.ndarray:
    """`value` in the input's type and shape. One number fills the input, and a flat list is reshaped.

    An extent of `declared` may be OPEN, and None stands for any shape.
    """
    if value.dtype.kind == "f" and not dtype.is_float:
        raise InputError(f"fixed input '{name}' is {dtype}, so its value must be whole numbers")
    value = convert(value, dtype, f"fixed input '{name}'")
    if declared is None:
        return value
    if value.ndim == len(declared) and all(
        a in (OPEN, b) for a, b in zip(declared, value.shape, strict=True)
    ):
        return value
    if value.ndim == 0:
        limits.check_shape(name, shape := [1 if extent == OPEN else extent for extent in declared])
        return np.full(shape, value)
    if value.ndim == 1 and OPEN not in declared and value.size == np.prod(declared):
        return value.reshape(declared)
    raise InputError(f"fixed input '{name}' must have shape {shown(declared)}, not {list(value.shape)}")


def with_fixed_inputs(graph: Graph, fixed: Mapping[str, np.ndarray]) -> Graph:
    """For a format whose reader does not do this itself. The tensors of `graph` are changed."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    require_inputs(fixed, inputs)
    for name, value in fixed.items():
        tensor = inputs.pop(name)
        tensor.data, tensor.origin = fixed_value(name, value, tensor.dtype, tensor.shape), None
    signatures = {name: shape for name, shape in graph.signatures.items() if name in inputs}
    is_open = any(OPEN in shape for shape in signatures.values())
    graph = dataclasses.replace(graph, inputs=list(inputs.values()), signatures=signatures if is_open else {})
    return remove_dead_code(fold_constants(graph))


def read_value(path: Path) -> np.ndarray:
    stored = open_npy(path)
    limits.check_shape(path.name, stored.shape)
    return next(stored.pieces(max(stored.size, 1)), np.zeros(0)).reshape(stored.shape)
