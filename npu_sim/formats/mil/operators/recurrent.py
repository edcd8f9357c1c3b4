"""Recurrent layers over [time, batch, features]. They are unrolled, and carry their state in fp32."""

import math

from npu_sim.formats.kit import activations
from npu_sim.formats.kit.expression import Expr, concatenate
from npu_sim.formats.kit.recurrent import Activation, Cell, CellState, GruCell, LstmCell, linear, unroll
from npu_sim.formats.kit.registry import Trait, choice, refuse
from npu_sim.formats.mil.arguments import lowers
from npu_sim.ir import require

_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "relu": activations.relu,
    "sigmoid_hard": activations.hard_sigmoid,
    "hard_sigmoid": activations.hard_sigmoid,
    "linear": lambda x: x,
}
_RUNS_BACKWARDS = {"forward": False, "reverse": True}


def _activation(name: str) -> Activation:
    return choice(_ACTIVATIONS, name.lower(), "an activation")


def _run(
    cell: Cell, projected: Expr, carried: CellState, direction: str, output_sequence: bool
) -> list[Expr]:
    sequence, last = unroll(cell, projected, carried, reverse=choice(_RUNS_BACKWARDS, direction, "direction"))
    return [sequence if output_sequence else last[0].reshape(1, *last[0].shape), *last]


@lowers("rnn", traits=Trait.IN_FP32)
def _rnn(
    x: Expr,
    initial_h: Expr,
    weight_ih: Expr,
    weight_hh: Expr,
    bias: Expr | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> list[Expr]:
    cell = Cell(weights=weight_hh, candidate=_activation(activation))
    return _run(cell, linear(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@lowers("gru", traits=Trait.IN_FP32)
def _gru(
    x: Expr,
    initial_h: Expr,
    weight_ih: Expr,
    weight_hh: Expr,
    bias: Expr | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
) -> list[Expr]:
    """The reset gate multiplies the recurrent product, and the one bias lies outside it."""
    if reset_after:
        refuse("'reset_after' is not supported")

    def candidate_last(values: Expr) -> Expr:
        reset, candidate, update = values.chunks(0, 3)
        return concatenate([update, reset, candidate], 0)

    gate, candidate = _activation(recurrent_activation), _activation(activation)
    cell = GruCell(weights=candidate_last(weight_hh), gate=gate, candidate=candidate, reset_after=True)
    projected = linear(x, candidate_last(weight_ih), bias and candidate_last(bias))
    return _run(cell, projected, (initial_h,), direction, output_sequence)


@lowers("lstm", traits=Trait.IN_FP32)
def _lstm(
    x: Expr,
    initial_h: Expr,
    initial_c: Expr,
    weight_ih: Expr,
    weight_hh: Expr,
    bias: Expr | None = None,
    peephole: Expr | None = None,
    weight_ih_back: Expr | None = None,
    weight_hh_back: Expr | None = None,
    bias_back: Expr | None = None,
    peephole_back: Expr | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float = math.inf,
) -> list[Expr]:
    if clip < math.inf:
        refuse("'clip' is not supported")
    gate, candidate, output = map(_activation, (recurrent_activation, cell_activation, activation))

    def one_way(
        projected: Expr, weights: Expr, peepholes: Expr | None, state: CellState, way: str
    ) -> list[Expr]:
        cell = LstmCell(
            weights=weights, order="ifoc", gate=gate, candidate=candidate, output=output, peepholes=peepholes
        )
        return _run(cell, projected, state, way, output_sequence)

    projected = linear(x, weight_ih, bias)
    if direction != "bidirectional":
        return one_way(projected, weight_hh, peephole, (initial_h, initial_c), direction)
    require(weight_ih_back and weight_hh_back, "two directions need 'weight_ih_back' and 'weight_hh_back'")
    assert weight_ih_back and weight_hh_back
    first, second = zip(initial_h.chunks(-1, 2), initial_c.chunks(-1, 2), strict=True)
    forward = one_way(projected, weight_hh, peephole, first, "forward")
    backward = one_way(linear(x, weight_ih_back, bias_back), weight_hh_back, peephole_back, second, "reverse")
    return [concatenate(pair, -1) for pair in zip(forward, backward, strict=True)]
