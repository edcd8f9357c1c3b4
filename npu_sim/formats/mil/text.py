"""Parses `model.mil`. Apple publishes no grammar; this one was inferred from its compiler's output."""

import functools
from pathlib import Path
from typing import Any

import lark

from npu_sim import files
from npu_sim.errors import ModelError
from npu_sim.formats.mil.program import (
    Blob,
    Flexibility,
    Function,
    Literal,
    MilBlock,
    MilOperation,
    MilProgram,
    ValueType,
    Variable,
)

# Types are not keywords, so a variable may have any name. Program 1.0 spells a scalar as a tensor of rank 0.
_GRAMMAR = r"""
start: "program" "(" NUMBER ")" [attributes] "{" function* "}"
function: "func" NAME "<" NAME ">" "(" [variables] ")" [attributes] body ";"
body: "{" operations "}" "->" "(" [names] ")"
operations: operation*
operation: variables "=" call | call
call: NAME "(" [pairs] ")" [attributes] block* ";"
block: "(" [variables] ")" body
variables: variable ("," variable)*
variable: type NAME
names: NAME ("," NAME)*
attributes: "[" [pairs] "]"
pairs: pair ("," pair)*
pair: NAME "=" value
value: NAME -> reference
    | type "(" literal ")" -> typed
    | "(" value ("," value)* ")" -> group
type: NAME ("<" _parameter ("," _parameter)* ">")?
_parameter: type | extent | extents
extents: "[" (extent ("," extent)*)? "]"
extent: NUMBER
    | "?" -> unknown
literal: NUMBER -> number
    | STRING -> string
    | NAME -> word
    | "BLOBFILE" "(" pairs ")" -> blob
    | "[" _literals? "]" -> items
    | "{" _literals? "}" -> items
    | "(" _literals ")" -> items
_literals: literal ("," literal)*

NAME: /[A-Za-z_][A-Za-z0-9_@]*/
NUMBER: /[-+]?(0x[0-9a-f]*\.?[0-9a-f]*(p[-+]?\d+)?|\d+\.?\d*(e[-+]?\d+)?)|[-+](inf|nan)/i
STRING: /"(\\.|[^"\\])*"/s
%ignore /\s+/
"""

_WORDS = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}


def parse_program(path: Path) -> MilProgram:
    try:
        return _parser().parse(files.read_text(path, ModelError))  # type: ignore[return-value]
    except lark.UnexpectedCharacters as cause:
        problem = f"line {cause.line}, column {cause.column}: did not expect {cause.char!r}"
    except lark.UnexpectedToken as cause:
        found = (
            f"did not expect {cause.token.value[:40]!r}" if cause.token.value else "the file ends too soon"
        )
        problem = f"line {cause.line}, column {cause.column}: {found}"
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as cause:
        problem = f"a type, a value or the shape information is malformed ({cause!r})"
    raise ModelError(f"{path} is not a MIL program: {problem}")


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", transformer=_ToProgram())


@lark.v_args(inline=True)
class _ToProgram(lark.Transformer):
    """One method for each rule of the grammar."""

    def start(self, version: str, attributes: object, *functions: tuple[str, Function]) -> MilProgram:
        return MilProgram(dict(functions))

    def function(
        self, name: str, opset: str, inputs: Any, attributes: Any, body: Any
    ) -> tuple[str, Function]:
        stated = (attributes or {}).get("FlexibleShapeInformation")
        return str(name), Function(
            self.block(inputs, body), _flexibility(dict(stated.content if stated else ()))
        )

    def block(self, inputs: Any, body: Any) -> MilBlock:
        operations, outputs = body
        return MilBlock(inputs or (), operations, tuple(map(str, outputs or ())))

    def operation(self, *parts: Any) -> MilOperation:
        kind, arguments, attributes, *blocks = parts[-1]
        return MilOperation(
            str(kind), parts[0] if len(parts) > 1 else (), arguments or {}, attributes or {}, blocks
        )

    def variable(self, type_: ValueType, name: str) -> Variable:
        return Variable(str(name), type_)

    def attributes(self, pairs: Any) -> Any:
        return pairs

    def pairs(self, *pairs: Any) -> dict[str, Any]:
        return {str(name): value for name, value in pairs}

    def reference(self, name: str) -> str:
        return str(name)

    def typed(self, type_: ValueType, content: object) -> Literal:
        return Literal(type_, content)

    def type(self, name: str, *parameters: Any) -> ValueType:
        if name == "tensor":
            element, shape = parameters
            return ValueType(element.element, tuple(shape))
        if name == "state":
            return ValueType(parameters[0].element, parameters[0].shape, is_state=True)
        return ValueType(str(name))

    def extent(self, text: str) -> int:
        return int(text)

    def unknown(self) -> None:
        return None

    def number(self, text: str) -> float:
        if text.lstrip("+-").isdigit():
            return int(text)
        return float.fromhex(text) if "x" in text.lower() else float(text)

    def string(self, text: str) -> str:
        return text[1:-1]

    def word(self, text: str) -> float:
        return _WORDS[str(text)]

    def blob(self, fields: dict[str, Any]) -> Blob:
        return Blob(str(fields["path"].content), int(fields["offset"].content))

    def items(self, *items: Any) -> tuple[Any, ...]:
        return items

    body = operations = call = variables = names = pair = group = extents = items


def _flexibility(stated: dict[str, Any]) -> Flexibility:
    """A dictionary is written as a list of pairs."""

    def shapes(pairs: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(map(int, shape)) for name, shape in pairs}

    return Flexibility(
        shapes(stated.get("DefaultShapes", ())),
        [shapes(combination) for _, combination in stated.get("EnumeratedShapes", ())],
        {name: [(int(low), int(high)) for low, high in axes] for name, axes in stated.get("RangeDims", ())},
    )
