"""What each of a method's tensors holds, as its instructions are lowered in order.

The exporter leaves no instruction for a view: two values simply share an address. So contents are kept by
address. What is read from an address before anything is written there lasts from call to call: a state.
"""

from collections.abc import Hashable

import numpy as np

from npu_sim.formats.executorch.program import Method, TensorValue
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import refuse
from npu_sim.ir import GraphBuilder, Tensor, require


class Contents:
    """A branch has contents of its own, and takes what they lack from those `outside` it, as an input."""

    def __init__(self, method: Method, builder: GraphBuilder, outside: "Contents | None" = None) -> None:
        self._method, self._builder, self._outside = method, builder, outside
        self._held: dict[Hashable, tuple[TensorValue, Expr]] = {}
        self._aliases: dict[int, int] = {}
        self._states: dict[Tensor, TensorValue] = {}
        self.captured: dict[Tensor, Tensor] = {}
        """A branch's input for each tensor from outside."""

    def read(self, index: int) -> Expr:
        index = self.resolve(index)
        tensor, key = self._method.tensor(index), self._key(index)
        if key not in self._held:
            # A state may be read through a view first, which does not carry its first value.
            base = self._method.initialised.get(tensor.address) if not self._outside else None
            held = base if base and _key_of(base) == key else tensor
            self._held[key] = held, self._first_value(index, held)
        return view_as(*self._held[key], tensor)

    def write(self, index: int, value: Expr) -> None:
        tensor = self._method.tensor(index)
        require(value.type == tensor.type, f"gives {value.type}, but value {index} is {tensor.type}")
        require(tensor.address or tensor.data is None, f"writes value {index}, which is a constant")
        self._aliases.pop(index, None)
        self._held[self._key(index)] = tensor, value

    def update(self, index: int, value: Expr) -> None:
        """Write in place, to the tensor that this value stands for."""
        if self._outside:
            refuse("a write in place inside a branch is not supported")
        self.write(self.resolve(index), value)

    def alias(self, index: int, source: int) -> None:
        """From now on the value stands for another."""
        self._aliases[index] = self.resolve(source)

    def resolve(self, index: int) -> int:
        if index in self._aliases:
            return self._aliases[index]
        return self._outside.resolve(index) if self._outside else index

    def is_written(self, index: int) -> bool:
        held = self._key(self.resolve(index)) in self._held
        return held or bool(self._outside and self._outside.is_written(index))

    def update_states(self) -> None:
        for state, tensor in self._states.items():
            self._builder.update_state(state, view_as(*self._held[_key_of(tensor)], tensor).tensor)

    def _key(self, index: int) -> Hashable:
        tensor = self._method.tensor(index)
        return _key_of(tensor) if tensor.address else index

    def _first_value(self, index: int, tensor: TensorValue) -> Expr:
        builder, dtype = self._builder, tensor.type.dtype
        if not tensor.type.size:
            return Expr(builder, builder.constant(np.zeros(tensor.type.shape), dtype))
        if tensor.data is not None and not tensor.address:
            return Expr(builder, builder.constant(tensor.data, dtype, tensor.name or f"constant_{index}"))
        if self._outside:
            outer = self._outside.read(index).tensor
            if outer not in self.captured:
                self.captured[outer] = builder.input(outer.name, outer.shape, outer.dtype)
            return Expr(builder, self.captured[outer])
        require(tensor.address, f"reads value {index} before anything writes it")
        if any(_overlap(tensor, other) for other, _ in self._held.values()):
            refuse(f"value {index} is a view of a part of another tensor, or of it in another type")
        initial = np.zeros(tensor.type.shape, dtype.numpy) if tensor.data is None else tensor.data
        state = builder.state(tensor.name or f"state_{index}", initial, dtype)
        self._states[state] = tensor
        return Expr(builder, state)


def view_as(held: TensorValue, value: Expr, wanted: TensorValue) -> Expr:
    """The same bytes, with another shape or order of axes."""
    if (held.type, held.dim_order) == (wanted.type, wanted.dim_order):
        return value
    return value.transpose(*held.dim_order).reshape(*wanted.stored_shape).transpose(*wanted.logical_order)


def _key_of(tensor: TensorValue) -> Hashable:
    return tensor.address, tensor.type.size, tensor.type.dtype


def _overlap(first: TensorValue, second: TensorValue) -> bool:
    if not (first.address and second.address) or first.address[0] != second.address[0]:
        return False
    return -first.type.nbytes < first.address[1] - second.address[1] < second.type.nbytes
