"""Reads a TOSA file of any supported version into a graph of TOSA 1.0's operators."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from npu_sim import limits, ops
from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.options import LoadOptions
from npu_sim.formats.tosa import legacy_schema, operators, schema, tensors, upgrade
from npu_sim.formats.tosa.call import Call
from npu_sim.formats.tosa.document import Document, open_document
from npu_sim.formats.tosa.fields import Record, Table
from npu_sim.ir import Graph, GraphBuilder, Layer, Origin, Shape, Tensor, TensorType, require

_REFUSED = {
    "FFT2D": "the EXT-FFT extension is not supported",
    "RFFT2D": "the EXT-FFT extension is not supported",
    "CUSTOM": "TOSA does not define what a custom operator computes",
}
_COPIES = ("VARIABLE_READ", "VARIABLE_WRITE")


def read(path: Path, options: LoadOptions) -> Graph:
    if options.arithmetic not in (None, "tosa"):
        raise InputError(
            f"{path.name} states its own rounding, so the arithmetic '{options.arithmetic}' cannot apply to it"
        )
    document = open_document(path, options.tosa_version)
    return _BlockReader(document, document.entry(options.function), itertools.count(1)).read(options.shapes)


class _BlockReader:
    """Reads one block. `depth` counts the control-flow operators around it."""

    def __init__(self, document: Document, block: Record, counter: Iterator[int], depth: int = 0) -> None:
        limits.check_limit("the nesting of control flow", depth, limits.NESTING_DEPTH)
        self._document, self._block, self._counter, self._depth = document, block, counter, depth
        self._builder = GraphBuilder(block["name"])
        self._records = {record["name"]: record for record in block["tensors"] + block["shapes"]}
        self._values: dict[str, Tensor] = {}
        self._variables: dict[str, Tensor] = {}

    def read(self, shapes: Mapping[str, Shape]) -> Graph:
        for name in self._block["inputs"]:
            self._add_input(name, shapes.get(name))
        for name, record in self._records.items():
            if record.get("variable") and name not in self._values:
                self._add_variable(name)
        earlier = itertools.takewhile(lambda block: block is not self._block, self._document.blocks)
        first_index = sum(len(block["operators"]) for block in earlier)
        for position in _running_order(self._block["operators"], set(self._values)):
            limits.check_limit("the number of operators", next(self._counter), limits.OPERATORS)
            operator = self._block["operators"][position]
            name = next(iter(operator["outputs"]), "")
            with self._builder.layer(name, operator["op"], first_index + position) as layer:
                self._add_operator(layer, operator)
        for name, state in self._variables.items():
            self._builder.update_state(state, self._values[name])
        return self._builder.finish([self._output(name) for name in self._block["outputs"]])

    def _record(self, name: str) -> Record:
        if name not in self._records:
            raise ModelError(f"graph '{self._block['name']}' uses '{name}', but declares no such tensor")
        return self._records[name]

    def _add_input(self, name: str, wanted: Shape | None) -> None:
        record = self._record(name)
        declared = tensors.declared_type(self._document, record)
        if name in self._values or "rank" in record:
            raise ModelError(
                f"input '{name}' of graph '{self._block['name']}' is a shape, or is listed twice"
            )
        shape = declared.shape
        if -1 in shape or record["is_unranked"]:
            if wanted is None:
                raise InputError(f"input '{name}' has the open shape {list(shape)}; give its shape")
            fits = tensors.matches(record, declared, TensorType(wanted, declared.dtype))
            if not fits or min(wanted, default=1) < 1:
                raise InputError(
                    f"input '{name}' has the shape {list(shape)}, so it cannot be {list(wanted)}"
                )
            shape = wanted
        self._values[name] = self._builder.input(name, shape, declared.dtype)

    def _add_variable(self, name: str) -> None:
        if self._depth:
            raise UnsupportedError(f"variable '{name}' is inside control flow, which is not supported")
        record = self._records[name]
        declared = tensors.declared_type(self._document, record)
        if tensors.stored_bytes(self._document, record) or -1 in declared.shape:
            initial = tensors.constant_data(self._document, record)
        else:
            initial = np.zeros(declared.shape, declared.dtype.numpy)
        held = f"{name}/previous" if name in self._block["outputs"] else name
        self._values[name] = self._variables[name] = self._builder.state(held, initial, declared.dtype)

    def _output(self, name: str) -> Tensor:
        if name not in self._values:
            raise ModelError(f"nothing writes the output '{name}' of graph '{self._block['name']}'")
        if name in self._variables:
            self._builder.rename(self._values[name], name)
        return self._values[name]

    def _add_operator(self, layer: Layer, operator: Record) -> None:
        self._check_known(layer)
        if layer.kind == "VARIABLE":  # The tensor's own flag says it all.
            return
        names = operator["outputs"]
        if layer.kind not in ("COND_IF", "WHILE_LOOP"):
            require(len(names) == 1, f"needs 1 output, but has {len(names)}")
        for name in operator["inputs"]:
            require(name in self._values, f"reads '{name}', which nothing writes before it")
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
            if not result.is_constant and not is_variable:
                result.origin = Origin(name, result.shape, result.dtype)
            self._values[name] = result

    def _check_known(self, layer: Layer) -> None:
        if layer.kind in _REFUSED:
            raise UnsupportedError(f"{layer}: {_REFUSED[layer.kind]}")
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
        attributes = self._attributes(operator)
        call = Call(
            self._builder, layer, self._document.version, attributes, inputs, names, declared, self._body
        )
        if layer.kind in _COPIES:
            return call.finish(ops.Identity(), inputs)
        return (upgrade if self._document.is_legacy else operators).add_operator(call)

    def _attributes(self, operator: Record) -> Record:
        kind, found = operator["op"], operator["attribute_type"]
        if self._document.is_legacy:
            wanted = legacy_schema.ATTRIBUTE_TYPES.get(kind, "NONE")
            table = legacy_schema.TABLES.get(wanted, Table())
        else:
            wanted, table = schema.attribute_type(kind), Table(**schema.ATTRIBUTES[kind])
        require(found in (wanted, "NONE"), f"its attributes must be {wanted}, not {found}")
        if found != "NONE" and operator["attribute"] is not None:
            return operator["attribute"]
        require(kind in _OPTIONAL_ATTRIBUTES or not (table.fields or kind == "RESIZE"), f"has no {wanted}")
        return table.defaults

    def _body(self, name: str) -> Graph:
        graph = _BlockReader(self._document, self._document.block(name), self._counter, self._depth + 1).read(
            {}
        )
        graph.name = name
        return graph


# Writers leave these operators' tables out when every field is zero, or matters only for floats.
_OPTIONAL_ATTRIBUTES = ("CAST", "MATMUL", "NEGATE", "FULLY_CONNECTED", "MUL", "MAXIMUM", "MINIMUM")


def _running_order(listed: Sequence[Record], available: set[str]) -> list[int]:
    """The file's order, except that an operator waits for its operands. Those that never can run come last."""
    missing = [set(operator["inputs"]) - available for operator in listed]
    readers = defaultdict(list)
    for position, names in enumerate(missing):
        for name in names:
            readers[name].append(position)
    ready = [position for position, names in enumerate(missing) if not names]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for name in listed[order[-1]]["outputs"]:
            for position in readers.pop(name, ()):
                missing[position].discard(name)
                if not missing[position]:
                    heapq.heappush(ready, position)
    return order + [position for position, names in enumerate(missing) if names]
