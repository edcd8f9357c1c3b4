"""Lowers a function's operations in turn. Each is one layer, and rounds once, to its declared type."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from npu_sim import limits
from npu_sim.errors import ModelError
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Refusals, import_lowerings, refuse
from npu_sim.formats.mil import control_flow
from npu_sim.formats.mil.arguments import LOWERINGS, Result, Value, call_lowering, tensor
from npu_sim.formats.mil.control_flow import RefusedOperand, Variables
from npu_sim.formats.mil.operators import compression
from npu_sim.formats.mil.program import Argument, Literal, MilBlock, MilOperation, Variable
from npu_sim.formats.mil.weights import ELEMENTS, WeightStore, element_named
from npu_sim.ir import DType, Graph, GraphBuilder, Layer, Origin, Shape, Tensor, ops, require

import_lowerings("npu_sim.formats.mil.operators")

_STATE_ARGUMENTS = {"write_state": ("input", "data"), "coreml_update_state": ("state", "value")}


def translate(
    name: str, body: MilBlock, shapes: Mapping[str, Shape], weights: WeightStore, title: str
) -> Graph:
    translator = _Translator(GraphBuilder(name), weights)
    scope: Variables = {each.name: translator.declare(each, shapes[each.name]) for each in body.inputs}
    translator.lower(body, scope)
    translator.refusals.raise_if_any(f"{title} cannot be loaded")
    return translator.finish(body, scope)


@dataclasses.dataclass
class _Translator:
    builder: GraphBuilder
    weights: WeightStore
    refusals: Refusals = dataclasses.field(default_factory=Refusals)
    layer: Layer | None = None
    """The loop or branch that is being lowered. The operations inside it belong to its layer."""
    depth: int = 0
    states: dict[Tensor, Expr] = dataclasses.field(default_factory=dict)
    """What each state holds at this point of the program."""
    writers: dict[str, Layer] = dataclasses.field(default_factory=dict)

    def declare(self, variable: Variable, shape: Shape) -> Expr | None:
        if variable.type.element not in ELEMENTS:
            self.refusals.add(f"input '{variable.name}': its type, {variable.type.element}, is not supported")
            return None
        dtype = ELEMENTS[variable.type.element].held
        if not variable.type.is_state:
            return Expr(self.builder, self.builder.input(variable.name, shape, dtype))
        limits.check_shape(variable.name, shape)
        if min(shape, default=0) < 0:
            raise ModelError(f"state '{variable.name}' has a negative dimension: {list(shape)}")
        state = self.builder.state(variable.name, np.zeros(shape, dtype.numpy), dtype)
        return self.states.setdefault(state, Expr(self.builder, state))

    def lower(self, block: MilBlock, scope: Variables) -> None:
        """Adds the block's variables to `scope`. Those that depend on a refused operation are None."""
        position = 0
        for operation in block.operations:
            name = operation.results[0].name if operation.results else operation.kind
            own = Layer(position, name, operation.kind)
            is_constant = operation.kind.startswith("const")
            position += not is_constant
            layer = self.layer or own
            place = (
                f"constant '{name}'"
                if is_constant
                else f"{layer}: '{name}' ({own.kind})"
                if self.layer
                else own
            )
            scope.update(dict.fromkeys(each.name for each in operation.results))
            with (
                self.builder.layer(layer.name, layer.kind, layer.index),
                self.refusals.collecting(place),
                suppress(RefusedOperand),
            ):
                results = self._results(operation, scope, layer)
                for variable, result in zip(operation.results, results, strict=False):
                    scope[variable.name] = self._as_declared(variable, result, layer)

    def inline(self, block: MilBlock, scope: Variables, builder: GraphBuilder) -> list[Expr]:
        """The outputs of a nested block. Only one that is inlined in this graph can touch a state."""
        limits.check_limit("the nesting of blocks", self.depth + 1, limits.NESTING_DEPTH)
        assert self.layer
        states = self.states if builder is self.builder else {}
        dataclasses.replace(self, builder=builder, depth=self.depth + 1, states=states).lower(block, scope)
        return [tensor(self._value(name, scope), name) for name in block.outputs]

    def finish(self, body: MilBlock, scope: Variables) -> Graph:
        """Each output is a tensor of its own, with the file's name. `simplify` removes the copies."""
        outputs = []
        for name in dict.fromkeys(body.outputs):
            value = scope.get(name)
            if not isinstance(value, Expr):
                raise ModelError(f"nothing writes a tensor to the output '{name}'")
            output = value.tensor
            if layer := self.writers.get(name):
                with self.builder.layer(layer.name, layer.kind, layer.index):
                    output = self.builder.add(ops.Identity(), output)
                output.name, output.origin = name, Origin(name, value.shape, value.dtype)
            outputs.append(output)
        for state, value in self.states.items():
            self.builder.update_state(state, value.tensor)
        return self.builder.finish(outputs)

    def _results(self, operation: MilOperation, scope: Variables, layer: Layer) -> Sequence[Result | Value]:
        kind = operation.kind
        LOWERINGS.require_supported(kind)
        # The constants of older opsets have their operands among the attributes.
        stated = (
            {**operation.attributes, **operation.arguments}
            if kind.startswith("const")
            else operation.arguments
        )
        given = {role: self._value(item, scope) for role, item in stated.items() if role != "name"}
        results: Sequence[Result | Value]
        if kind == "const":
            results = [given["val"]]
        elif kind in control_flow.KINDS:
            nested = dataclasses.replace(self, layer=layer)
            results = control_flow.KINDS[kind](
                control_flow.EnclosingScope(self.builder, scope, nested.inline), operation, given
            )
        elif kind in LOWERINGS:
            results = call_lowering(
                kind, compression.made_consistent(kind, given) if self.weights.missing else given
            )
        else:
            results = [self._use_state(kind, given)]
        require(
            len(results) >= len(operation.results),
            f"gives {len(results)} results, not {len(operation.results)}",
        )
        return results

    def _use_state(self, kind: str, given: Mapping[str, Value]) -> Expr:
        role, source = _STATE_ARGUMENTS.get(kind, ("input", None))
        state = tensor(given[role], role).tensor
        if state not in self.states and self.depth:
            refuse("a state cannot be used in a loop or a branch that depends on the inputs")
        require(state in self.states, f"'{state.name}' is not a state")
        if source:
            self.states[state] = tensor(given[source], source)
        return self.states[state]

    def _value(self, argument: Argument, scope: Variables) -> Value:
        if isinstance(argument, tuple):
            return tuple(self._value(item, scope) for item in argument)
        if isinstance(argument, Literal):
            return self._literal(argument)
        require(argument in scope, f"reads '{argument}', which nothing before it writes")
        value = scope[argument]
        if value is None:
            raise RefusedOperand
        return value

    def _literal(self, literal: Literal) -> Value:
        """Class labels are the only strings and lists, and no lowering looks at those."""
        if literal.type.element in ("string", "list"):
            content = literal.content
            return str(content[0] if isinstance(content, tuple) and content else content)
        return self._constant(self.weights.value_of(literal))

    def _constant(self, data: np.ndarray) -> Expr:
        return Expr(self.builder, self.builder.constant(data, DType.from_numpy(data.dtype)))

    def _as_declared(self, variable: Variable, result: Result | Value, layer: Layer) -> Value:
        if isinstance(result, str | tuple):
            return result
        value, declared = self._constant(result) if isinstance(result, np.ndarray) else result, variable.type
        if layer.kind != "classify":
            dtype = element_named(declared.element).held
            # A single value may be declared with rank 0 or rank 1.
            if value.size == 1 and declared.shape in ((), (1,)):
                value = value.reshape(*[1] * len(declared.shape))
            fits = declared.admits(value.shape) and dtype.is_float == value.dtype.is_float
            require(fits, f"gives {value.tensor.type}, but '{variable.name}' is declared {declared}")
            value = value.cast(dtype)
        if not self.depth:
            self.writers[variable.name] = layer
            self._record(variable.name, value.tensor, layer)
        return value

    def _record(self, name: str, made: Tensor, layer: Layer) -> None:
        """An operation that changes nothing gives a tensor of an earlier layer, which keeps its name."""
        if made.origin is None and made.name.startswith(f"{layer.name}/"):
            self.builder.rename(made, name)
            made.origin = None if made.is_constant else Origin(name, made.shape, made.dtype)
