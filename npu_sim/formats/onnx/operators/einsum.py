"""Einsum, as transposes and batched matrix products."""

import math

from npu_sim.formats.kit import weighted
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import refuse
from npu_sim.formats.onnx.context import NodeContext, lowers
from npu_sim.ir import ops, require


@lowers("Einsum")
def _einsum(context: NodeContext, first: Expr, *others: Expr, equation: str) -> Expr:
    """Operands are multiplied from left to right, each pair as one batched matrix product."""
    operands = [first, *others]
    terms, arrow, wanted = equation.replace(" ", "").partition("->")
    labels = terms.split(",")
    if not arrow or "." in equation or any(len(set(term)) < len(term) for term in labels):
        refuse(f"the equation must have '->', no ellipsis and no diagonal, not '{equation}'")
    require(
        [len(term) for term in labels] == [x.rank for x in operands], f"'{equation}' does not fit the inputs"
    )
    result, held = first, labels[0]
    for position, operand in enumerate(others, start=1):
        needed = wanted + "".join(labels[position + 1 :])
        result, held = _contracted(result, held, operand, labels[position], needed)
    result = result.reduce(ops.ReduceSum, [axis for axis, label in enumerate(held) if label not in wanted])
    order = [*map(held.index, wanted), *(axis for axis, label in enumerate(held) if label not in wanted)]
    return result.transpose(*order).reshape(*(result.shape[axis] for axis in order[: len(wanted)]))


def _contracted(a: Expr, a_labels: str, b: Expr, b_labels: str, needed: str) -> tuple[Expr, str]:
    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    batch, summed = (
        [x for x in a_labels if x in b_labels and (x in needed) == kept] for kept in (True, False)
    )
    rows, columns = [x for x in a_labels if x not in b_labels], [x for x in b_labels if x not in a_labels]

    def stacked(x: Expr, labels: str, *groups: list[str]) -> Expr:
        moved = x.transpose(*(labels.index(label) for group in groups for label in group))
        return moved.reshape(*(math.prod(extents[label] for label in group) for group in groups))

    left = stacked(a, a_labels, batch, rows, summed)
    right = stacked(b, b_labels, batch, summed, columns)
    held = "".join(batch + rows + columns)
    return weighted.batch_matmul(left, right).reshape(*(extents[label] for label in held)), held
