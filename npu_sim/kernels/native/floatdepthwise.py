"""Float depthwise convolution. Products are exact in float64, and are added in the order of the taps."""

from collections.abc import Callable

from llvmlite import ir

from npu_sim.kernels.calls import FloatDepthwiseCall
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    convolve_rows = vector_code(isa, FloatDepthwiseCall, _emit_rows)

    def floatdepthwise(address: int, first: int, samples: int) -> int:
        call = read_call(FloatDepthwiseCall, address)
        return convolve_rows(call, (samples * call.row_count,))

    return floatdepthwise


def _emit_rows(v: VectorEmitter, call: FloatDepthwiseCall, count: Value) -> None:
    """The last vector of a row spills into the next row, which is made later."""
    builder, doubles, size = v.builder, ir.VectorType(ir.DoubleType(), v.lanes), 8 * v.lanes
    with v.summing(count, []) as row, v.summing(v.vectors_for(call.channels), []) as vector:
        source = v.offset(v.offset(call.source, v.entry(call.rows, row)), vector, v.size)
        biases = v.offset(call.weights, builder.mul(vector, v.offset(call.tap_count, 1)), size)
        total = [doubles(None)]
        with v.summing(call.tap_count, total) as tap:
            values = builder.fpext(v.load(v.offset(source, v.entry(call.taps, tap)), v.floats), doubles)
            weights = v.load(v.offset(biases, v.offset(tap, 1), size), doubles)
            total[0] = v.lanewise("fmuladd", values, weights, total[0])
        element = v.offset(builder.mul(row, call.channels), vector, v.lanes)
        v.store(v.offset(call.output, element, 8), builder.fadd(total[0], v.load(biases, doubles)))
