"""Cancels transposes and merges reshapes. The interface keeps its layout.

A channels-first model reaches us with a transpose on each side of every convolution. This pass
defers each transpose, sinks it past layout-agnostic operators, and emits it only when an operator or
an output needs another order. It usually cancels against the next convolution's transpose first.
"""

from collections import Counter
from dataclasses import dataclass

from npu_sim.ir import Graph, Layer, Node, Origin, Primitive, Shape, Tensor, ops
from npu_sim.ir.ops.conversion import is_per_channel
from npu_sim.ir.passes import permutations
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.permutations import Perm, identity, inverse, moves_data, permuted
from npu_sim.ir.passes.rewriter import Rewriter


def optimize_layout(graph: Graph) -> Graph:
    return remove_dead_code(_LayoutOptimizer(graph).rebuild())


@dataclass(frozen=True)
class _View:
    """A tensor of the source graph, as `base.transpose(perm)` in the new one."""

    base: Tensor
    perm: Perm
    asked_by: Layer | None = None
    """The user's own transpose, which is charged if the data does have to move."""


class _LayoutOptimizer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._new = Rewriter(graph)
        self._views: dict[Tensor, _View] = {}
        self._transposes: dict[tuple[Tensor, Perm], Tensor] = {}
        self._private: set[Tensor] = set()
        """New tensors with one reader, so that computing them in another way leaves no duplicate."""
        self._marked: set[tuple[str, int | None]] = set()
        self._uses = Counter([*graph.results, *(tensor for node in graph.nodes for tensor in node.inputs)])
        self._layer_sizes = Counter(node.layer for node in graph.nodes)

    def rebuild(self) -> Graph:
        for node in self._graph.nodes:
            self._visit(node)
        writers = self._graph.producers()
        for result in self._graph.results:
            if result in writers:
                self._settle(result, writers[result].layer)
        return self._new.finish()

    def _visit(self, node: Node) -> None:
        match node.operator:
            case ops.Identity():
                self._record(node, self._view(node.inputs[0]))
            case ops.Transpose(perms=perms):
                view = self._view(node.inputs[0])
                asked_by = node.layer if self._layer_sizes[node.layer] == 1 else view.asked_by
                self._record(node, _View(view.base, permuted(view.perm, perms), asked_by))
            case ops.Reshape() if node.output.type.size:
                self._record(node, self._reshape(node))
            case _:
                self._compute(node)

    def _view(self, old: Tensor) -> _View:
        return self._views.get(old) or _View(self._new[old], identity(old.type.rank))

    def _record(self, node: Node, view: _View) -> None:
        old = node.output
        self._views[old] = view
        if view.base in self._new.producers:
            view.base.quantization = view.base.quantization or old.quantization
        if self._uses[old] > 1:
            self._private.discard(view.base)
        if old.origin:
            self._mark(view.base, permutations.origin_before_transpose(old.origin, view.perm), node.layer)

    def _mark(self, tensor: Tensor, origin: Origin, layer: Layer) -> None:
        """Put an origin where its values are computed, since a reshape after that may yet be merged away."""
        writer = self._new.producers.get(tensor)
        if writer is None or tensor.origin or (origin.name, origin.index) in self._marked:
            return
        if isinstance(writer.operator, ops.Reshape):
            (source,) = writer.inputs
            if source.origin and writer.layer != layer:
                return  # `layer` has vanished, and the same values are shown already.
            earlier = permutations.origin_before_reshape(origin, source.shape, tensor.shape)
            if earlier and source.origin is None:
                self._mark(source, earlier, layer)
                source.quantization = source.quantization or (tensor.quantization if source.origin else None)
                if source.origin:
                    return
        tensor.name, tensor.origin = origin.name, origin
        self._marked.add((origin.name, origin.index))

    def _settle(self, old: Tensor, layer: Layer) -> None:
        self._new.replace(old, self._held_as(old, identity(old.type.rank), layer))

    def _compute(self, node: Node) -> None:
        perm = self._cheapest_layout(node)
        operator = None if perm is None else permutations.before_transpose(node.operator, perm)
        if perm is None or operator is None:
            for tensor in node.inputs:
                self._settle(tensor, node.layer)
            self._new.copy(node)
            return
        inputs = [self._held_as(tensor, perm, node.layer) for tensor in node.inputs]
        result = self._add_before_reshape(operator, inputs, node)
        self._private.add(result)
        self._record(node, _View(result, perm))

    def _add_before_reshape(self, operator: Primitive, inputs: list[Tensor], node: Node) -> Tensor:
        """Hoist a unary operator above a reshape, so that it can be fused with its producer."""
        writer = self._new.producers.get(inputs[0])
        widens = _widens(inputs[0], node.output)
        if writer and isinstance(writer.operator, ops.Reshape) and _is_unary(operator) and not widens:
            result = self._new.add(operator, writer.inputs, node.layer, node.output)
            return self._new.add(writer.operator, [result], node.layer, node.output)
        return self._new.add(operator, inputs, node.layer, node.output)

    def _cheapest_layout(self, node: Node) -> Perm | None:
        """Of the layouts that the inputs have, the one that moves least; a tie defers the transpose."""
        if len({tensor.type.rank for tensor in node.inputs}) != 1:
            return None
        views = [view for view in map(self._view, node.inputs) if not view.base.is_constant]

        def cost(perm: Perm) -> tuple[int, bool]:
            moved = sum(self._bytes_moved(view.base, permuted(view.perm, inverse(perm))) for view in views)
            return moved, perm == identity(len(perm))

        return min(dict.fromkeys(view.perm for view in views), key=cost, default=None)

    def _bytes_moved(self, base: Tensor, order: Perm) -> int:
        if order == identity(len(order)) or (base, order) in self._transposes:
            return 0
        if writer := self._widening(base):
            return self._bytes_moved(writer.inputs[0], order)
        return base.type.nbytes if moves_data(base.shape, order) else 1

    def _widening(self, tensor: Tensor) -> Node | None:
        """The producer of `tensor` if it only widens its input, which is then cheaper to transpose."""
        writer = self._new.producers.get(tensor)
        if writer and tensor in self._private and _is_unary(writer.operator):
            return writer if _widens(writer.inputs[0], tensor) else None
        return None

    def _held_as(self, old: Tensor, perm: Perm, layer: Layer) -> Tensor:
        """The new tensor that gives `old` when transposed by `perm`."""
        view = self._view(old)
        held = self._transposed(view.base, permuted(view.perm, inverse(perm)), view.asked_by or layer)
        if old.origin and view.asked_by:
            self._mark(held, permutations.origin_before_transpose(old.origin, perm), view.asked_by)
        return held

    def _transposed(self, base: Tensor, order: Perm, layer: Layer) -> Tensor:
        if order == identity(len(order)):
            return base
        if (base, order) not in self._transposes:
            self._transposes[base, order] = self._move(base, order, layer)
        return self._transposes[base, order]

    def _move(self, base: Tensor, order: Perm, layer: Layer) -> Tensor:
        if base.data is not None:
            return self._new.constant(base.data.transpose(order).copy(), base)
        if writer := self._widening(base):
            assert isinstance(writer.operator, Primitive)
            narrow = self._transposed(writer.inputs[0], order, writer.layer)
            result = self._new.add(writer.operator, [narrow], writer.layer, base)
            result.origin = base.origin and permutations.origin_before_transpose(base.origin, inverse(order))
            return result
        if moves_data(base.shape, order):
            return self._new.add(ops.Transpose(order), [base], layer, base)
        return self._reshaped(base, permuted(base.shape, order), layer, base)

    def _reshape(self, node: Node) -> _View:
        old, shape = node.inputs[0], node.output.shape
        view = self._view(old)
        if not moves_data(view.base.shape, view.perm):
            return _View(self._reshaped(view.base, shape, node.layer, node.output), identity(len(shape)))
        old_order, new_order = permutations.reshape_in_place(old.shape, view.perm, shape)
        grouped = self._held_as(old, inverse(old_order), node.layer)
        base = self._reshaped(grouped, permuted(shape, new_order), node.layer, node.output)
        return _View(base, inverse(new_order))

    def _reshaped(self, base: Tensor, shape: Shape, layer: Layer, like: Tensor) -> Tensor:
        if base.data is not None:
            return self._new.constant(base.data.reshape(shape), like)
        writer = self._new.producers.get(base)
        # A reshape with an origin is all that shows its layer's result, unless it is the whole layer.
        expendable = writer and (base.origin is None or self._layer_sizes[writer.layer] == 1)
        if writer and expendable and isinstance(writer.operator, ops.Reshape) and base.shape != shape:
            base = writer.inputs[0]
        return base if base.shape == shape else self._new.add(ops.Reshape(shape), [base], layer, like)


def _widens(source: Tensor, result: Tensor) -> bool:
    """Becoming unsigned counts too, because TOSA cannot move unsigned tensors."""
    return (source.dtype.bits, source.dtype.is_unsigned) < (result.dtype.bits, result.dtype.is_unsigned)


def _is_unary(operator: object) -> bool:
    """Whether each result depends on one input element, and not on its position."""
    return isinstance(operator, ops.Elementwise) and operator.arity == 1 and not is_per_channel(operator)
