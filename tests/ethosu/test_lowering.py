"""The graph's operators that stand for an Ethos-U operation, against the hardware's own stages."""

import numpy as np
import pytest

from npu_sim.errors import UnpredictableError
from npu_sim.ethosu.arithmetic import Combine, LeakyRelu, PoolStage, Preloaded, Scale, ShiftRight
from npu_sim.ethosu.lifting.lowering import lower
from npu_sim.ethosu.lifting.terms import CannotLiftError, TermBuilder
from npu_sim.ethosu.tables import INTERPOLATED_BYTES, Interpolation, Lookup, SigmoidTable, TanhTable
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, DType, Graph, Layer, Tensor, TensorType, ops
from npu_sim.ir.fused import FusedOperation, Step
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.kernels.batch.runner import BatchRunner
from tests.kernels.cases import FASTEST, Case

LAYER = Layer(0, "operation", "NPU_OP")
TYPES = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32)
ROUNDINGS = (Rounding.SINGLE, Rounding.DOUBLE, Rounding.DOUBLE_UP, Rounding.HALF_AWAY, Rounding.TRUNCATE)
UNARY = ("ABS", "CLZ", "NOT")
BINARY = "MUL ADD SUB MIN MAX SHL DIV CMP_EQ CMP_NE CMP_GE CMP_GT AND OR XOR AND_NOT".split()  # noqa: SIM905
POOLS = ("MAX", "MIN", "SUM", "AVERAGE", "REDUCE_SUM", "ARGMAX_X", "ARGMAX_Y")


def zero_point(case, dtype):
    return case.number(*dtype.range) if dtype.bits == 8 else 0


def scale(case, dtype, channels=1, **fields):
    def factor():
        multiplier = case.pick(1, 1 << 30, (1 << 31) + 1, case.number(0, (1 << 31) - 1))
        return multiplier, max(multiplier.bit_length() + case.pick(-3, -1, 0, 1, 4, 12, 30), 0)

    multiplier, shift = zip(*(case.pick((1, 0), factor(), factor()) for _ in range(channels)), strict=True)
    rounding, headroom = case.pick(*ROUNDINGS), case.pick(0, 0, 15, 20) * (dtype is DType.INT64)
    on_magnitude = rounding is Rounding.TRUNCATE and case.pick(False, True)
    return Scale(
        dtype=dtype,
        multiplier=multiplier,
        shift=shift,
        rounding=rounding,
        headroom=headroom,
        on_magnitude=on_magnitude,
        **fields,
    )


def output_steps(case, channels=1):
    dtype = case.pick(*TYPES)
    first = scale(
        case, dtype, channels, output_zp=zero_point(case, dtype), wraps=case.pick(False, False, True)
    )
    steps = [Step(LAYER, first, dtype)]
    if case.pick(False, True):
        steps.append(Step(LAYER, ops.Clamp(*sorted(case.number(*dtype.range) for _ in range(2))), dtype))
    if case.pick(False, False, True):
        result, entries = case.pick(DType.INT16, DType.INT32), case.random.bytes(INTERPOLATED_BYTES)
        if dtype.bits == 8:
            table = Lookup(result, dtype.range[0], entries)
        else:
            table = (Interpolation if dtype.bits == 16 else case.pick(TanhTable, SigmoidTable))(entries)
        steps.append(Step(LAYER, table, result))
    return tuple(steps)


def elementwise(case):
    dtype, shape = case.pick(*TYPES), (1, 3, 4, 5)
    operator = case.pick(
        *[Combine(case.pick(*UNARY, *BINARY))] * 4,
        ShiftRight(case.pick(*ROUNDINGS), case.pick(None, dtype.bits)),
        LeakyRelu(scale(case, DType.INT64), scale(case, DType.INT64)),
    )
    is_unary = isinstance(operator, LeakyRelu) or getattr(operator, "mode", None) in UNARY
    operands = [case.values(shape, dtype)]
    if not is_unary:
        operands.append(case.values(case.pick(shape, (1, 3, 1, 5), (1, 1, 1, 1)), dtype))
    if isinstance(operator, ShiftRight):
        operands[1] = case.random.integers(0, 70, operands[1].shape).astype(dtype.numpy)
    # Vela scales the operands only of what cannot then outgrow 64 bits.
    is_scaled = getattr(operator, "mode", None) in ("ADD", "SUB", "MIN", "CMP_GT") and dtype.bits < 32
    plain = {"dtype": DType.INT64, "multiplier": (1,), "shift": (0,)}
    scales = [
        scale(case, DType.INT64, input_zp=zero) if is_scaled else Scale(**plain, input_zp=zero)
        for zero in (zero_point(case, dtype) for _ in operands)
    ]
    before = tuple((Step(LAYER, each, DType.INT64),) for each in scales)
    return FusedOperation(before, Step(LAYER, operator, DType.INT64), output_steps(case)), operands, shape


def pool(case):
    dtype, mode = case.pick(*TYPES), case.pick(*POOLS)
    kernel, stride = ((case.number(1, 3), case.number(1, 3)) for _ in range(2))
    pad = case.pick((0, 0, 0, 0), tuple(case.number(0, 2) for _ in range(4)))
    extents = [4 * stride[axis] + kernel[axis] - sum(pad[2 * axis : 2 * axis + 2]) for axis in range(2)]
    operator = PoolStage(mode=mode, kernel=kernel, stride=stride, pad=pad, input_zp=zero_point(case, dtype))
    operands, shape = [case.values((1, *extents, 3), dtype)], (1, 5, 5, 1 if mode == "REDUCE_SUM" else 3)
    if mode in ("MAX", "MIN", "SUM") and case.pick(False, True):
        operator = Preloaded(operator, "ADD" if mode == "SUM" else mode)
        operands.insert(0, case.values(shape, DType.INT32).astype(np.int64) + (case.pick(0, 5) << 48))
    after = output_steps(case, case.pick(1, shape[-1]))
    return FusedOperation(((),) * len(operands), Step(LAYER, operator, DType.INT64), after), operands, shape


def agrees(make, seed):
    """False where the program itself would run in place of the graph."""
    case = Case(seed)
    operation, operands, shape = make(case)
    builder, context = TermBuilder(Datapath(), LAYER), Context()
    tensors = [
        Tensor(
            f"x{at}",
            TensorType(each.shape, DType.from_numpy(each.dtype)),
            each if at and case.pick(False, True) else None,
        )
        for at, each in enumerate(operands)
    ]
    inputs = [each for each, tensor in zip(operands, tensors, strict=True) if not tensor.is_constant]
    try:
        result = TensorType(shape, operation.after[-1].dtype)
        term = lower(builder, operation, list(map(builder.of, tensors)), result).broadcast(shape)
        graph = Graph(
            "lowered", [each for each in tensors if not each.is_constant], [term.tensor], builder.nodes
        )
        (plain,) = run_graph(graph, inputs, context)
    except (CannotLiftError, UnpredictableError):
        return False
    on_kernels = Context()
    (tuned,) = BatchRunner(graph, instruction_set=FASTEST).run([each[None] for each in inputs], on_kernels)
    assert on_kernels.hazards == context.hazards
    if context.hazards:
        return False
    expected = np.broadcast_to(operation.execute(context, operands, shape), shape)
    assert not context.hazards, f"seed {seed}"
    assert term.low <= expected.min() <= expected.max() <= term.high, f"seed {seed}"
    for found in (plain, tuned[0]):
        np.testing.assert_array_equal(found, expected, f"seed {seed}: {operation}", strict=True)
    return True


@pytest.mark.parametrize("make", [elementwise, pool])
@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 4000), marks=pytest.mark.long)])
def test_random_operations_on_extreme_values(make, seeds):
    assert sum(agrees(make, seed) for seed in seeds) > 0.8 * len(seeds)
