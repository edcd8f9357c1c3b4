"""Convolutions and matrix products. `kit.qdq.linear` computes them in integers where it can."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.qdq import linear
from npu_sim.formats.kit.qdq.linear import LinearLayer
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.onnx.context import NodeContext, lowers
from npu_sim.formats.onnx.nodes import SourceNode, readers_of
from npu_sim.formats.onnx.operators.pooling import window_of
from npu_sim.ir import require


def convolution_of(
    x: Expr, w: Expr, group: int = 1, kernel_shape: Sequence[int] = (), **geometry: Any
) -> LinearLayer:
    require(
        w.rank == x.rank >= 3, f"the input {list(x.shape)} and the weights {list(w.shape)} must have one rank"
    )
    taken = w.shape[1] * group
    require(x.shape[1] == taken, f"the input has {x.shape[1]} channels, the weights take {taken}")
    window = window_of(x, w.shape[2:], **geometry)
    return linear.convolution(window, depthwise=group == x.shape[1] > 1)


@lowers("Conv")
def _conv(context: NodeContext, x: Expr, w: Expr, bias: Expr | None = None, **attributes: Any) -> Expr:
    return convolution_of(x, w, **attributes).lower(context, x, w, bias)


@lowers("ConvTranspose")
def _conv_transpose(
    context: NodeContext,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Expr:
    if x.rank > 4:
        refuse("a transposed convolution over three extents is not supported")
    window, extents = window_of(x, w.shape[2:], **geometry), np.array(x.shape[2:])
    extra = np.array(output_padding or [0] * len(extents))
    before, after = np.array(window.pad[::2]), np.array(window.pad[1::2])
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extents) :] if output_shape else extents * window.stride
        excess = (extents - 1) * window.stride + window.reach + extra - wanted
        excess = excess if output_shape else np.maximum(excess, 0)
        before = (np.maximum(excess, 0) + (auto_pad != "SAME_UPPER")) // 2
        after = excess - before
    window = dataclasses.replace(window, pad=tuple(np.stack([before, after - extra], 1).ravel().tolist()))
    return linear.transposed_convolution(window, group).lower(context, x, w, bias)


@lowers("MatMul")
def _matmul(context: NodeContext, a: Expr, b: Expr, bias: Expr | None = None) -> Expr:
    """Only `fuse_biases` gives a bias."""
    if a.dtype.is_integer:
        refuse(f"a product of {a.dtype} is not supported")
    return linear.MATMUL.lower(context, a, b, bias)


@lowers("Gemm")
def _gemm(
    context: NodeContext,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    require(a.rank == b.rank == 2, f"the operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    c = c * beta if c and beta != 1 else c
    is_bias = c and math.prod(c.shape[:-1]) == 1
    product = linear.gemm(transpose_input=bool(transA), transpose_weights=bool(transB), gain=alpha)
    if c and not is_bias:
        if c.dtype.is_integer:
            refuse("an integer bias must be the same for every row")
        return product.lower(dataclasses.replace(context, target=None), a, b, None) + c
    return product.lower(context, a, b, c)


def fuse_biases(
    nodes: Sequence[SourceNode], values: Mapping[str, Expr | None], outputs: Collection[str]
) -> list[SourceNode]:
    """Exporters write a dense layer of more than two axes as MatMul and Add. Make it one layer again."""
    readers, merged, absorbed = readers_of(nodes), [], set()
    for node in nodes:
        weights = values.get(node.inputs[1]) if node.kind == "MatMul" and len(node.inputs) == 2 else None
        users = readers[node.outputs[0]] if weights and node.outputs[0] not in outputs else []
        if weights and weights.rank == 2 and len(users) == 1 and users[0].kind == "Add":
            names = [
                name
                for name in users[0].inputs
                if (bias := values.get(name)) and bias.shape == weights.shape[1:]
            ]
            if names:
                absorbed.add(users[0])
                node = dataclasses.replace(node, inputs=(*node.inputs, names[0]), outputs=users[0].outputs)
        if node not in absorbed:
            merged.append(node)
    return merged
