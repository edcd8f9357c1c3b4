"""Reads a TOSA file of any supported version into a graph of TOSA 1.0's operators.

Drafts of 1.0 and 1.1 from before May 2025 number their types differently. They are recognised by blocks
without a `shapes` field, and refused.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from npu_sim import limits
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.tosa import legacy_schema, operators, schema, side_file, tensors, upgrade
from npu_sim.formats.tosa.call import TosaCall
from npu_sim.formats.tosa.document import Document, open_document
from npu_sim.formats.tosa.fields import FlatTable, Record
from npu_sim.formats.tosa.scopes import Scopes
from npu_sim.formats.tosa.test_case import read_test
from npu_sim.formats.values import convert
from npu_sim.ir import DType, Graph, GraphBuilder, Layer, Origin, Shape, Tensor, TensorType, ops, require

REFUSED = {
    "FFT2D": "the EXT-FFT extension is not supported",
    "RFFT2D": "the EXT-FFT extension is not supported",
    "CUSTOM": "TOSA does not define what a custom operator computes",
}
_CONTROL_FLOW = {"COND_IF": ops.CondIf, "WHILE_LOOP": ops.WhileLoop}
_COPIES = ("VARIABLE_READ", "VARIABLE_WRITE")


def read(path: Path, options: LoadOptions) -> Graph:
    if options.arithmetic not in (None, "tosa"):
        raise InputError(
            f"{path.name} states its own rounding, so the arithmetic '{options.arithmetic}' cannot apply"
        )
    return side_file.restore(read_document(open_document(path, options.tosa_version), options), path)


def read_document(document: Document, options: LoadOptions) -> Graph:
    entry = document.entry(options.function)
    return _BlockReader(document, Scopes(document), entry, Counter()).read_entry(options.shapes)


class _BlockReader:
    """Reads one block. `depth` counts the control-flow operators around it.

    `counts` totals the blocks and operators read from the file, in which a body is read once for each use.
    Variables become the entry's states. They, and whatever else a body takes from outside, are passed to it.
    """

    def __init__(
        self, document: Document, scopes: Scopes, block: Record, counts: Counter[str], depth: int = 0
    ) -> None:
        limits.check_limit("the nesting of control flow", depth, limits.NESTING_DEPTH)
        limits.check_limit("the number of uses of subgraphs", counts["blocks"], limits.SUBGRAPH_USES)
        counts["blocks"] += 1
        self._document, self._block, self._counts, self._depth = document, block, counts, depth
        self._scopes = scopes
        self._builder = GraphBuilder(block["name"])
        self._records = {record["name"]: record for record in block["tensors"] + block["shapes"]}
        self._values: dict[str, Tensor] = {}
        self._variables: dict[str, Tensor] = {}
        self._lazy_constants: set[Tensor] = set()

    def read_entry(self, shapes: Mapping[str, Shape]) -> Graph:
        for name in self._block["inputs"]:
            self._add_input(name, shapes.get(name))
        for name, record in self._document.variables.items():
            self._add_state(name, record)
        self._add_operators()
        for name, state in self._variables.items():
            self._builder.update_state(state, self._values[name])
        return self._builder.finish([self._output(name) for name in self._block["outputs"]])

    def read_body(self, outside: Mapping[str, Tensor], returned: Sequence[str]) -> Graph:
        """What is `outside` and not constant follows the block's inputs, and `returned` its outputs."""
        for name in self._block["inputs"]:
            self._add_input(name, None)
        written = {name for operator in self._block["operators"] for name in operator["outputs"]}
        passed = {}
        for name, outer in outside.items():
            if outer.data is None or name in self._document.variables:
                passed[name] = self._builder.input(name, outer.shape, outer.dtype)
            else:
                passed[name] = self._builder.constant(outer.data, outer.dtype, name)
            if name in self._document.variables:
                self._add_variable(name, passed[name])
            elif name not in written:
                self._values.setdefault(name, passed[name])
        self._add_operators()
        changed = {
            name: self._values[name]
            for name, first in self._variables.items()
            if self._values[name] is not first
        }
        if not changed.keys() <= set(returned):
            raise UnsupportedError(f"the loop condition '{self._block['name']}' writes a variable")
        outputs = [self._output(name) for name in self._block["outputs"]]
        return self._builder.finish(outputs + [changed.get(name, passed[name]) for name in returned])

    def _add_operators(self) -> None:
        first_index = self._document.first_indices[id(self._block)]
        for position in self._scopes.running_order(self._block, self._values):
            self._counts["operators"] += 1
            limits.check_limit("the number of operators", self._counts["operators"], limits.OPERATORS)
            operator = self._block["operators"][position]
            name = next(iter(operator["outputs"]), "")
            with self._builder.layer(name, operator["op"], first_index + position) as layer:
                self._add_operator(layer, operator)

    def _add_input(self, name: str, wanted: Shape | None) -> None:
        if name not in self._records:
            raise ModelError(f"graph '{self._block['name']}' uses '{name}', but declares no such tensor")
        record = self._records[name]
        declared = tensors.declared_type(self._document, record)
        if name in self._values or "rank" in record:
            raise ModelError(
                f"input '{name}' of graph '{self._block['name']}' is a shape, or is listed twice"
            )
        shape = declared.shape
        if -1 in shape or record["is_unranked"]:
            if wanted is None:
                advice = f"give its shape with --shape {name}=... or shapes="
                raise ModelError(f"input '{name}' has the open shape {list(shape)}; {advice}")
            fits = tensors.matches(record, declared, TensorType(wanted, declared.dtype))
            if not fits or min(wanted, default=1) < 1:
                raise InputError(
                    f"input '{name}' has the shape {list(shape)}, so it cannot be {list(wanted)}"
                )
            shape = wanted
        self._values[name] = self._builder.input(name, shape, declared.dtype)

    def _add_state(self, name: str, record: Record) -> None:
        declared = tensors.declared_type(self._document, record)
        if tensors.stored_bytes(self._document, record) or min(declared.shape, default=0) < 0:
            initial = tensors.constant_data(self._document, record)
        else:
            initial = np.zeros(declared.shape, declared.dtype.numpy)
        held = f"{name}/previous" if name in self._block["outputs"] else name
        self._add_variable(name, self._builder.state(held, initial, declared.dtype))

    def _add_variable(self, name: str, value: Tensor) -> None:
        if name in self._values or not self._records.get(name, {"variable": True}).get("variable"):
            raise ModelError(f"'{name}' is a variable, and also another tensor of '{self._block['name']}'")
        self._values[name] = self._variables[name] = value

    def _output(self, name: str) -> Tensor:
        if name not in self._values:
            raise ModelError(f"nothing writes the output '{name}' of graph '{self._block['name']}'")
        if name in self._variables:
            self._builder.rename(self._values[name], name)
        return self._values[name]

    def _add_operator(self, layer: Layer, operator: Record) -> None:
        self._check_known(layer)
        if layer.kind == "VARIABLE":  # The tensor's own flag already marks it as a variable.
            return
        names = operator["outputs"]
        if layer.kind == "CONST" and len(names) == 1 and names[0] in self._block["inputs"]:
            self._lazy_constants.add(self._values[names[0]])
            return
        if layer.kind not in _CONTROL_FLOW:
            require(len(names) == 1, f"needs 1 output, but has {len(names)}")
        for name in operator["inputs"]:
            require(name in self._values, f"reads '{name}', which nothing writes before it")
            if self._values[name].dtype is not DType.INT64:  # A shape may be empty.
                tensors.require_legal_shape(name, self._values[name].shape)
        for name in names:
            require(name in self._records, f"writes '{name}', which is not declared")
        declared = [tensors.declared_type(self._document, self._records[name]) for name in names]
        results = self._results(layer, operator, declared)
        require(len(results) == len(names), f"gives {len(results)} outputs, but has {len(names)}")
        for name, wanted, result in zip(names, declared, results, strict=True):
            is_variable = name in self._variables
            require(is_variable or name not in self._values, f"writes '{name}' a second time")
            fits = tensors.matches(self._records[name], wanted, result.type)
            require(fits, f"gives {result.type}, but '{name}' is declared {wanted}")
            if not result.is_constant:
                tensors.require_legal_shape(name, result.shape)
            if not result.is_constant and not is_variable:
                result.origin = Origin(name, result.shape, result.dtype)
            self._values[name] = result

    def _check_known(self, layer: Layer) -> None:
        if layer.kind in REFUSED:
            raise UnsupportedError(f"{layer}: {REFUSED[layer.kind]}")
        if self._document.is_legacy:
            known = layer.kind in legacy_schema.OP.names and layer.kind not in ("UNKNOWN", "RESERVED")
        elif layer.kind in schema.OPERATORS_1_1.split():
            raise UnsupportedError(f"{layer}: this operator of TOSA 1.1 is not supported")
        else:
            known = layer.kind in schema.ATTRIBUTES
        require(known, f"unknown operator: the file's version of TOSA has no {layer.kind}")

    def _results(self, layer: Layer, operator: Record, declared: Sequence[TensorType]) -> Sequence[Tensor]:
        inputs = [self._values[name] for name in operator["inputs"]]
        names = [f"{name}/next" if name in self._variables else name for name in operator["outputs"]]
        if layer.kind in ("CONST", "CONST_SHAPE"):
            require(not inputs, f"needs no inputs, but has {len(inputs)}")
            data = tensors.constant_data(self._document, self._records[operator["outputs"][0]])
            return [self._builder.constant(data, declared[0].dtype, names[0])]
        attributes, version = self._attributes(operator), self._document.version
        if layer.kind in _CONTROL_FLOW:
            return self._control_flow(operator, inputs, names)
        call = TosaCall(self._builder, layer, version, attributes, inputs, names, declared, self._constant_of)
        if layer.kind in _COPIES:
            return call.finish(ops.Identity(), inputs)
        return (upgrade if self._document.is_legacy else operators).add_operator(call)

    def _constant_of(self, tensor: Tensor) -> np.ndarray | None:
        """A lazily generated test lists its constants as inputs, and keeps their data in its folder."""
        if tensor not in self._lazy_constants:
            return tensor.data
        test = read_test(self._document.path.with_name("desc.json"))
        place = f"constant '{tensor.name}'"
        value = convert(test.read_input(tensor.name), tensor.dtype, place)
        require(
            value.shape == tensor.shape,
            f"{place} must have shape {list(tensor.shape)}, not {list(value.shape)}",
        )
        return value

    def _control_flow(
        self, operator: Record, inputs: Sequence[Tensor], names: Sequence[str]
    ) -> Sequence[Tensor]:
        captured = sorted(self._scopes.captured_by(operator) & self._values.keys())
        outside = {name: self._values[name] for name in captured}
        variables = [name for name in captured if name in self._variables]
        passed = [name for name in captured if name in variables or not outside[name].is_constant]
        # A loop's body returns every captured tensor, and its condition returns none.
        returned = ([], passed) if operator["op"] == "WHILE_LOOP" else (variables, variables)
        graphs = []
        for body, handed_on in zip(operator["attribute"].values(), returned, strict=True):
            block = self._document.block(body)
            reader = _BlockReader(self._document, self._scopes, block, self._counts, self._depth + 1)
            graphs.append(reader.read_body(outside, handed_on))
            graphs[-1].name = body
        results = self._builder.add_node(
            _CONTROL_FLOW[operator["op"]](*graphs),
            [*inputs, *(outside[name] for name in passed)],
            [*names, *(f"{name}/next" for name in returned[1])],
        )
        own = len(results) - len(returned[1])
        self._values.update(
            pair for pair in zip(returned[1], results[own:], strict=True) if pair[0] in variables
        )
        return results[:own]

    def _attributes(self, operator: Record) -> Record:
        kind, found = operator["op"], operator["attribute_type"]
        if self._document.is_legacy:
            wanted = legacy_schema.ATTRIBUTE_TYPES.get(kind, "NONE")
            table = legacy_schema.TABLES.get(wanted, FlatTable())
        else:
            wanted, table = schema.attribute_type(kind), FlatTable(**schema.ATTRIBUTES[kind])
        if kind == "IDENTITY":  # Converters mark its use on a variable with the variable operators' tables.
            return {}
        require(found in (wanted, "NONE"), f"its attributes must be {wanted}, not {found}")
        if found != "NONE" and operator["attribute"] is not None:
            return operator["attribute"]
        is_optional = kind in _OPTIONAL_ATTRIBUTES and operator["attribute"] is None
        require(is_optional or not (table.fields or kind == "RESIZE"), f"has no {wanted}")
        return table.defaults


# Writers leave these operators' tables out when every field is zero, or matters only for floats.
_OPTIONAL_ATTRIBUTES = ("CAST", "MATMUL", "NEGATE", "FULLY_CONNECTED", "MUL", "MAXIMUM", "MINIMUM")
