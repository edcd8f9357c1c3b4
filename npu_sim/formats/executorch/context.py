"""The registry of ExecuTorch's lowerings, and how one is called for a kernel call."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Registry, import_lowerings, refuse
from npu_sim.ir import DType, GraphBuilder, TensorType, require

Argument: TypeAlias = "Expr | bool | int | float | str | Sequence[Argument] | None"
"""A value of a method. A tensor is in the order of its sizes, whatever its `dim_order`."""

LOWERINGS: Registry[str, Expr | Sequence[Expr]] = Registry()
"""Keyed by name and overload, as `aten::add.out`. A lowering takes a `KernelContext`, then the arguments."""
lowers = LOWERINGS.register


@dataclass(frozen=True)
class KernelContext:
    builder: GraphBuilder
    kind: str
    outputs: Sequence[TensorType]
    """The types that the file declares for the out tensors."""

    @property
    def name(self) -> str:
        """The operator's name, without its namespace and overload."""
        return self.kind.rpartition("::")[2].partition(".")[0]

    @property
    def output(self) -> TensorType:
        return self.outputs[0]

    def constant(self, data: Any, dtype: DType) -> Expr:
        with np.errstate(over="ignore"):
            return Expr(self.builder, self.builder.constant(data, dtype))


def lower_kernel(
    builder: GraphBuilder, kind: str, arguments: Sequence[Argument], outputs: Sequence[TensorType]
) -> list[Expr]:
    """One result of each type in `outputs`. `arguments` leaves out the out tensors and the returned value."""
    LOWERINGS.require_supported(kind)
    context = KernelContext(builder, kind, outputs)
    try:
        inspect.signature(LOWERINGS[kind]).bind(context, *arguments)
    except TypeError:
        refuse(f"its form with {len(arguments)} arguments is not supported")
    made = LOWERINGS[kind](context, *arguments)
    results = [made] if isinstance(made, Expr) else list(made)
    require(len(results) == len(outputs), f"gives {len(results)} results, not {len(outputs)}")
    return [_as_declared(result, declared) for result, declared in zip(results, outputs, strict=True)]


def _as_declared(result: Expr, declared: TensorType) -> Expr:
    """Only axes of extent 1 may differ, so that a reduction need not look at `keepdim`."""
    found, wanted = ([extent for extent in each.shape if extent != 1] for each in (result, declared))
    require(found == wanted, f"gives {result.type}, but its output is declared {declared}")
    return result.reshape(*declared.shape).cast(declared.dtype)


import_lowerings("npu_sim.formats.executorch.operators")
