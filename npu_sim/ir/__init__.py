"""The one graph that every format is lowered to: types, tensors, nodes, and how to build and print them."""

# ruff: noqa: F401
# mypy: implicit-reexport

from npu_sim.ir.builder import GraphBuilder
from npu_sim.ir.context import Context, Hazard
from npu_sim.ir.dtypes import DType
from npu_sim.ir.graph import Graph, Node, State
from npu_sim.ir.layer import Layer
from npu_sim.ir.memory_plan import MemoryPlan
from npu_sim.ir.operator import Operator, Primitive, RuleError, require
from npu_sim.ir.tensor import Origin, Quantization, Shape, Tensor, TensorType
from npu_sim.ir.work import EngineKind, WorkClass
