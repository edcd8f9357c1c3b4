"""Raw memory for Numba code. Kernels use no arrays, so their machine code needs no Numba runtime."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Pointer = Any
"""What `pointer` gives: it is indexed like an array, with no bounds."""

OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = numba.njit(inline="always", **OPTIONS)


def _tuple_type(fields: Any) -> Any:
    members = [
        _tuple_type(kind) if hasattr(kind, "_fields") else types.int64
        for kind in fields.__annotations__.values()
    ]
    return types.BaseTuple.from_types(members, fields)


def named_values(builder: ir.IRBuilder, fields: Any, value: ir.Value) -> Any:
    """A kernel's arguments inside an intrinsic: the same named tuple, holding LLVM values."""
    members = zip(fields.__annotations__.values(), cgutils.unpack_tuple(builder, value), strict=True)
    return fields(
        *(named_values(builder, kind, item) if hasattr(kind, "_fields") else item for kind, item in members)
    )


@intrinsic
def read_call(typing: Any, fields: Any, address: Any) -> Any:
    """Load a kernel's arguments, a named tuple of class `fields`, from an address."""
    call = _tuple_type(fields.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load(builder.inttoptr(arguments[1], context.get_value_type(call).as_pointer()))

    return call(fields, address), emit


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic(prefer_literal=True)
def move(typing: Any, output: Any, source: Any, size: Any) -> Any:
    """Copy a constant number of bytes through a register."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        block = ir.VectorType(ir.IntType(8), size.literal_value).as_pointer()
        value = builder.load(builder.inttoptr(arguments[1], block), align=1)
        builder.store(value, builder.inttoptr(arguments[0], block), align=1)

    return types.void(types.int64, types.int64, size), emit


@intrinsic
def call_kernel(typing: Any, kernel: Any, call: Any, first: Any, samples: Any) -> Any:
    """Call the kernel at an address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        function = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 3)
        return builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit
