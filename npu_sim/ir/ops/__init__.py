"""The operators: those of TOSA 1.0, and a few extensions. Importing a class here exports it.

Each has its shape rule, checks, reference arithmetic, class of work and access pattern.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from npu_sim.ir.ops.activation import Clamp, Table
from npu_sim.ir.ops.arithmetic import Abs, Add, IntDiv, Maximum, Minimum, Mul, Negate, Sub
from npu_sim.ir.ops.bitwise import (
    ArithmeticRightShift,
    BitwiseAnd,
    BitwiseNot,
    BitwiseOr,
    BitwiseXor,
    Clz,
    LogicalLeftShift,
    LogicalRightShift,
)
from npu_sim.ir.ops.control_flow import CondIf, WhileLoop
from npu_sim.ir.ops.conversion import Cast, Rescale
from npu_sim.ir.ops.convolution import (
    Conv2d,
    Conv3d,
    Convolution,
    DepthwiseConv2d,
    MatMul,
    TransposeConv2d,
    Weighted,
)
from npu_sim.ir.ops.detection import DetectionPostProcess
from npu_sim.ir.ops.elementwise import Elementwise
from npu_sim.ir.ops.extensions import Dequantize, Divide, Quantize, Round, Sqrt
from npu_sim.ir.ops.float_functions import (
    Ceil,
    Cos,
    Erf,
    Exp,
    FloatFunction,
    Floor,
    Log,
    Pow,
    Reciprocal,
    Rsqrt,
    Sigmoid,
    Sin,
    Tanh,
)
from npu_sim.ir.ops.indexing import Gather, Scatter
from npu_sim.ir.ops.layout import Concat, Identity, Movement, Pad, Reshape, Reverse, Slice, Tile, Transpose
from npu_sim.ir.ops.logic import (
    Comparison,
    Equal,
    Greater,
    GreaterEqual,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    LogicalXor,
    Select,
)
from npu_sim.ir.ops.pooling import AvgPool2d, MaxPool2d, Pool
from npu_sim.ir.ops.reduction import (
    ArgMax,
    ArgSort,
    ReduceAll,
    ReduceAny,
    ReduceMax,
    ReduceMin,
    ReduceProduct,
    ReduceSum,
    Reduction,
)
from npu_sim.ir.ops.resize import Resize
from npu_sim.ir.ops.staged import (
    ElementwiseStage,
    OperandStage,
    StageAlu,
    StageConvert,
    Staged,
    StageMultiply,
    StageOperator,
    StageRelu,
    StageShift,
    StageTable,
)
from npu_sim.ir.ops.staged_sums import ArrayConv2d, ArraySum, StagePool
from npu_sim.ir.ops.sums import Accumulating

__all__ = [name for name, value in list(globals().items()) if isinstance(value, type)]
