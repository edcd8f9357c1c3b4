"""Matrix products."""

import math

from npu_sim.formats.kit import floats, weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.recurrent import linear
from npu_sim.formats.kit.registry import Trait, refuse
from npu_sim.formats.mil.arguments import lowers
from npu_sim.ir import DType, require


def _require_floats(x: Expr) -> None:
    if not x.dtype.is_float:
        refuse(f"a product of {x.dtype} is not supported")


def _swapped(x: Expr) -> Expr:
    return x.move_axis(-1, -2) if x.rank > 1 else x


@lowers("linear")
def _linear(x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    _require_floats(x)
    require(
        x.shape[-1:] == weight.shape[1:], f"cannot multiply {list(x.shape)} by weights {list(weight.shape)}"
    )
    return linear(x, weight, bias)


@lowers("matmul")
def _matmul(x: Expr, y: Expr, transpose_x: bool = False, transpose_y: bool = False) -> Expr:
    _require_floats(x)
    x, y = _swapped(x) if transpose_x else x, _swapped(y) if transpose_y else y
    return weighted.matmul(x, y)


@lowers("einsum")
def _einsum(values: list[Expr], equation: str) -> Expr:
    """MIL has one equation, nchw,nwhu->nchu, with any letters and with or without n."""
    x, y = values
    a, b, result = equation.replace("->", ",").replace(" ", "").split(",")
    if len(a) not in (3, 4) or (b[:-1], result) != (a[:-3] + a[-1] + a[-2], a[:-1] + b[-1]):
        refuse(f"the equation must have the form nchw,nwhu->nchu, not '{equation}'")
    return _matmul(x.move_axis(-2, -3), y.move_axis(-2, -3)).move_axis(-3, -2)


@lowers("scaled_dot_product_attention", traits=Trait.IN_FP32)
def _attention(query: Expr, key: Expr, value: Expr, attn_mask: Expr | None = None) -> Expr:
    scores = _matmul(query, key, transpose_y=True) * (1 / math.sqrt(query.shape[-1]))
    if attn_mask:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype is DType.BOOL else scores + attn_mask
    return _matmul(floats.softmax(scores), value)
