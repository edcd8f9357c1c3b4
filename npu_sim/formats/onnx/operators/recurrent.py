"""RNN, GRU and LSTM, unrolled over their fixed number of steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_sim.formats.kit import recurrent
from npu_sim.formats.kit.activations import relu, sigmoid, tanh
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.registry import choice, refuse
from npu_sim.formats.onnx.context import NodeContext, lowers

_ACTIVATIONS = {"relu": relu, "sigmoid": sigmoid, "tanh": tanh}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each operator's cell, and the fields that its activations fill, in the order in which ONNX lists them.
_CELLS: dict[str, tuple[type[recurrent.Cell], tuple[str, ...]]] = {
    "RNN": (recurrent.Cell, ("candidate",)),
    "GRU": (recurrent.GruCell, ("gate", "candidate")),
    "LSTM": (recurrent.LstmCell, ("gate", "candidate", "output")),
}


@lowers(*_CELLS)
def _recurrent(
    context: NodeContext,
    x: Expr,
    w: Expr,
    r: Expr,
    bias: Expr | None = None,
    lengths: Expr | None = None,
    initial_h: Expr | None = None,
    initial_c: Expr | None = None,
    peepholes: Expr | None = None,
    *,
    direction: str = "forward",
    activations: Sequence[str] = (),
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    hidden_size: int = 0,
) -> list[Expr]:
    """With `layout` the batch is the first axis of the data, the states and the results."""
    x, hidden = x.move_axis(0, 1) if layout else x, r.shape[-1]
    if input_forget or (lengths and (lengths.known("the sequence lengths") != x.shape[0]).any()):
        refuse("input_forget and sequences of different lengths are not supported")
    kind, roles = _CELLS[context.kind]
    directions = choice(_REVERSED, direction, "direction")
    zeros = x.constant(np.zeros((len(directions), x.shape[1], hidden)))
    initial = [state.move_axis(0, layout) if state else zeros for state in (initial_h, initial_c)]
    outputs, finals = [], []
    for index, reverse in enumerate(directions):
        names = activations[index * len(roles) :]
        fields: dict[str, Any] = {
            role: choice(_ACTIVATIONS, name.lower(), "an activation")
            for role, name in zip(roles, names, strict=False)
        }
        fields |= {"reset_after": True} if linear_before_reset else {}
        fields |= {"peepholes": _own(peepholes, index)} if peepholes else {}
        input_bias, recurrent_bias = _own(bias, index).chunks(0, 2) if bias else (None, None)
        cell = kind(weights=_own(r, index), bias=recurrent_bias, **fields)
        carried = tuple(_own(state, index) for state in initial[: 1 + (context.kind == "LSTM")])
        steps, carried = recurrent.unroll(
            cell, recurrent.linear(x, _own(w, index), input_bias), carried, reverse=reverse
        )
        outputs.append(steps.reshape(x.shape[0], 1, x.shape[1], hidden))
        finals.append([state.reshape(1, *state.shape) for state in carried])
    states = (concatenate(both, 0).move_axis(0, layout) for both in zip(*finals, strict=True))
    return [concatenate(outputs, 1).move_axis(2, 0 if layout else 2), *states]


def _own(stacked: Expr, direction: int) -> Expr:
    return stacked.narrow(0, direction, 1).reshape(*stacked.shape[1:])
