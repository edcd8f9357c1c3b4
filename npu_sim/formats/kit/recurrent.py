"""Float recurrent layers, unrolled over [time, batch, features]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu_sim import limits
from npu_sim.formats.kit import activations, weighted
from npu_sim.formats.kit.expression import Expr, concatenate

Activation = Callable[[Expr], Expr]
CellState = tuple[Expr, ...]
"""The recurrent state, each part [batch, hidden]. The first part is also the step's output."""

_LEAST_OPERATORS_PER_STEP = 8


def linear(x: Expr, weights: Expr, bias: Expr | None = None) -> Expr:
    """[..., K] by [M, K]."""
    return weighted.fully_connected(x, weights, bias).reshape(*x.shape[:-1], weights.shape[0])


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The plain recurrent cell. `weights` are [gates * hidden, hidden], and act on the last output."""

    weights: Expr
    bias: Expr | None = None
    gate: Activation = activations.sigmoid
    candidate: Activation = activations.tanh

    def step(self, projected: Expr, state: CellState) -> CellState:
        return (self.candidate(projected + linear(state[0], self.weights, self.bias)),)


@dataclass(frozen=True, kw_only=True)
class LstmCell(Cell):
    """Its state is the output and the cell state."""

    order: str = "iofc"
    """Of the input, output and forget gates and the candidate, in the weights."""
    output: Activation = activations.tanh
    peepholes: Expr | None = None
    """[3 * hidden], for the gates in their order."""

    def step(self, projected: Expr, state: CellState) -> CellState:
        hidden, cell = state
        sums = (projected + linear(hidden, self.weights, self.bias)).chunks(-1, 4)
        gates = dict(zip(self.order, sums, strict=True))
        peepholes = self.peepholes.chunks(-1, 3) if self.peepholes else []
        peeping = dict(zip(self.order.replace("c", ""), peepholes, strict=False))

        def opened(name: str, peeked: Expr) -> Expr:
            return self.gate(gates[name] + peeked * peeping[name] if peeping else gates[name])

        cell = opened("f", cell) * cell + opened("i", cell) * self.candidate(gates["c"])
        return opened("o", cell) * self.output(cell), cell


@dataclass(frozen=True, kw_only=True)
class GruCell(Cell):
    order: str = "zr"
    """Of the update and reset gates in the weights. The candidate comes last."""
    reset_after: bool = False
    """Whether the reset gate acts on the recurrent product, and not on its input."""

    def step(self, projected: Expr, state: CellState) -> CellState:
        (hidden,) = state
        sizes = (2 * hidden.shape[-1], hidden.shape[-1])
        inputs, weights = projected.split(-1, sizes), self.weights.split(0, sizes)
        biases: Sequence[Expr | None] = self.bias.split(0, sizes) if self.bias else (None, None)
        opened = self.gate(inputs[0] + linear(hidden, weights[0], biases[0]))
        gates = dict(zip(self.order, opened.chunks(-1, 2), strict=True))
        if self.reset_after:
            recalled = gates["r"] * linear(hidden, weights[1], biases[1])
        else:
            recalled = linear(gates["r"] * hidden, weights[1], biases[1])
        return ((1 - gates["z"]) * self.candidate(inputs[1] + recalled) + gates["z"] * hidden,)


def check_steps(steps: int) -> None:
    limits.check_unrolling(f"{steps:,} time steps", _LEAST_OPERATORS_PER_STEP * steps)


def unroll(cell: Cell, projected: Expr, state: CellState, *, reverse: bool = False) -> tuple[Expr, CellState]:
    """Every step's output as [time, batch, hidden], and the final state.

    `projected` is the input times its weights, which needs no loop: [time, batch, gates * hidden].
    """
    check_steps(projected.shape[0])
    direction = -1 if reverse else 1
    outputs = []
    for step in projected.chunks(0, projected.shape[0])[::direction]:
        state = cell.step(step.reshape(*step.shape[1:]), state)
        outputs.append(state[0].reshape(1, *state[0].shape))
    return concatenate(outputs[::direction], 0), state
