"""Loops and branches. What is decided when the model is loaded is inlined, so that it can be quantised."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.mil.arguments import Value, tensor, tensors
from npu_sim.formats.mil.program import MilBlock, MilOperation
from npu_sim.ir import Graph, GraphBuilder, Operator, ops, require
from npu_sim.ir.passes.simplify import simplify

Variables = dict[str, Value | None]

_MOST_UNROLLED = 128


class RefusedOperand(Exception):
    """An operand depends on a refused operation, which has been noted already."""


@dataclass(frozen=True)
class EnclosingScope:
    """The graph and the variables around a loop or a branch."""

    builder: GraphBuilder
    scope: Variables
    lower: Callable[[MilBlock, Variables, GraphBuilder], list[Expr]]

    def inline(self, block: MilBlock, arguments: Sequence[Expr] = ()) -> list[Expr]:
        return self.lower(block, self.scope | _bound(block, arguments), self.builder)

    def captured(self, blocks: Sequence[MilBlock]) -> dict[str, Expr]:
        """The outer variables that the blocks read. A graph sees only its inputs, so these become inputs."""
        found = {name: self.scope.get(name) for block in blocks for name in block.mentions()}
        return {name: x for name, x in found.items() if isinstance(x, Expr) and x.data is None}

    def graph(
        self,
        block: MilBlock,
        arguments: Sequence[Expr],
        captured: Mapping[str, Expr],
        *,
        returns_captured: bool = False,
    ) -> Graph:
        builder = GraphBuilder(block.outputs[0] if block.outputs else "block")
        own = [
            Expr(builder, builder.input("input", x.shape, x.dtype)) for x in (*arguments, *captured.values())
        ]
        outer = own[len(arguments) :]
        scope: Variables = {
            name: Expr(builder, value.tensor) if isinstance(value := self.scope[name], Expr) else value
            for name in block.mentions()
            if name in self.scope
        }
        scope.update(zip(captured, outer, strict=True))
        scope.update(_bound(block, own[: len(arguments)]))
        results = [*self.lower(block, scope, builder), *(outer if returns_captured else ())]
        return simplify(builder.finish([builder.add(ops.Identity(), x.tensor) for x in results]))

    def add(self, operator: Operator, inputs: Sequence[Expr]) -> list[Expr]:
        return [
            Expr(self.builder, made) for made in self.builder.add_node(operator, [x.tensor for x in inputs])
        ]


def _bound(block: MilBlock, arguments: Sequence[Expr]) -> dict[str, Expr]:
    require(
        len(block.inputs) == len(arguments), f"a block takes {len(block.inputs)} values, not {len(arguments)}"
    )
    return {variable.name: value for variable, value in zip(block.inputs, arguments, strict=True)}


def _while_loop(enclosing: EnclosingScope, operation: MilOperation, given: Mapping[str, Value]) -> list[Expr]:
    condition, body = operation.blocks
    carried = tensors(given["loop_vars"], "loop_vars")
    # Only a loop without one inside is unrolled, or the work would grow as a power of the nesting.
    is_innermost = not any(inner.blocks for block in operation.blocks for inner in block.operations)
    for _ in range(_MOST_UNROLLED * is_innermost):
        (goes_on,) = enclosing.inline(condition, carried)
        if goes_on.data is None:
            break
        if not goes_on.data.item():
            return carried
        carried = enclosing.inline(body, carried)
    captured = enclosing.captured(operation.blocks)
    loop = ops.WhileLoop(
        enclosing.graph(condition, carried, captured),
        enclosing.graph(body, carried, captured, returns_captured=True),
    )
    return enclosing.add(loop, [*carried, *captured.values()])


def _cond(enclosing: EnclosingScope, operation: MilOperation, given: Mapping[str, Value]) -> list[Expr]:
    predicate, (taken, otherwise) = tensor(given["pred"], "pred"), operation.blocks
    if predicate.data is not None:
        return enclosing.inline(taken if predicate.data.item() else otherwise)
    captured = enclosing.captured(operation.blocks)
    branch = ops.CondIf(enclosing.graph(taken, (), captured), enclosing.graph(otherwise, (), captured))
    return enclosing.add(branch, [predicate, *captured.values()])


KINDS = {"while_loop": _while_loop, "cond": _cond}
