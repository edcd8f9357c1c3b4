"""Integer operations on each element: a block is widened to int64, worked on in place, and narrowed."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from npu_sim.kernels.calls import ElementwiseCall, IntegerArray, Narrowing, Opcode
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import I8, I16, I32, I64, Value, VectorEmitter, vector_code

_BLOCK = 512
_HUGE = 2.0**40
"""A value that overflows every result type but still fits int64."""

_Lanes = tuple[Value, Value | None]
"""A vector of results and, if the operation can fail, a mask of the lanes where it does."""


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    work_on_block = vector_code(isa, ElementwiseCall, lambda *arguments: _Block(*arguments).emit())

    def elementwise(address: int, first: int, samples: int) -> int:
        call = read_call(ElementwiseCall, address)
        at, phase, total = 0, 0, samples * call.length
        while at < total:
            count = min(_BLOCK, call.period - phase, total - at)
            if work_on_block(call, (at, phase, count)):
                return 1
            at += count
            phase = 0 if phase + count == call.period else phase + count
        return 0

    return elementwise


class _Block:
    """Emits the loops over the `count` elements from `at` on, which is `phase` into the period.

    The last vector reads and writes past the count, but its lanes there cannot fail.
    """

    def __init__(
        self, v: VectorEmitter, call: ElementwiseCall, at: Value, phase: Value, count: Value
    ) -> None:
        self._v, self._builder, self._call = v, v.builder, call
        self._at, self._phase, self._count = at, phase, count
        self._operands = [cgutils.alloca_once(v.builder, v.wide, _BLOCK // v.lanes) for _ in range(3)]
        self._failures = cgutils.alloca_once_value(v.builder, I64(0))

    def emit(self) -> Value:
        """Gives nonzero to give up."""
        v, builder, call = self._v, self._builder, self._call
        for stream, operand in zip((call.first, call.second, call.third), self._operands, strict=True):
            self._for_itemsize(stream, partial(self._load, stream, operand))
        loops: dict[int, Callable[[], None]] = {Opcode.ACCUMULATE: self._accumulate}
        loops |= {opcode: partial(self._operate, *each) for opcode, each in self._operations().items()}
        v.switch(call.operation, loops)
        clip = partial(self._operate, 1, lambda a: (self._clipped(a, call.low, call.high), None))
        check = partial(self._operate, 1, lambda a: (a, self._outside(a, call.low, call.high)))
        v.switch(call.narrowing, {Narrowing.SATURATE: clip, Narrowing.GIVE_UP: check})
        self._for_itemsize(call.output, self._store)
        return builder.load(self._failures)

    def _for_itemsize(self, stream: IntegerArray, emit: Callable[[ir.IntType], None]) -> None:
        self._v.switch(
            stream.itemsize, {kind.width // 8: partial(emit, kind) for kind in (I8, I16, I32, I64)}
        )

    def _load(self, stream: IntegerArray, operand: Value, element: ir.IntType) -> None:
        v, builder = self._v, self._builder
        start = builder.select(builder.icmp_signed("!=", stream.repeats, I64(0)), self._phase, self._at)
        with v.summing(v.vectors_for(self._count), []) as index:
            address = v.offset(stream.address, v.offset(start, index, v.lanes), element.width // 8)
            held = v.load(address, ir.VectorType(element, v.lanes))
            values = (builder.zext if element.width < 32 else builder.sext)(held, v.wide)
            builder.store(builder.sub(values, self._all(stream.bias)), builder.gep(operand, [index]))

    def _store(self, element: ir.IntType) -> None:
        v, builder, output = self._v, self._builder, self._call.output
        with v.summing(v.vectors_for(self._count), []) as index:
            held = builder.add(builder.load(builder.gep(self._operands[0], [index])), self._all(output.bias))
            address = v.offset(output.address, v.offset(self._at, index, v.lanes), element.width // 8)
            v.store(address, builder.trunc(held, ir.VectorType(element, v.lanes)))

    def _operate(self, arity: int, lanes: Callable[..., _Lanes], tally: Value | None = None) -> None:
        """Leaves the result in the first operand, and adds the lanes that failed to `tally`."""
        v, builder, tally = self._v, self._builder, tally or self._failures
        counts = [v.ints(None)]
        with v.summing(v.vectors_for(self._count), counts) as self._index:
            places = [builder.gep(operand, [self._index]) for operand in self._operands[:arity]]
            values, failed = lanes(*map(builder.load, places))
            builder.store(values, places[0])
            if failed is not None:
                counted = builder.and_(failed, v.first_lanes(v.offset(self._count, self._index, -v.lanes)))
                counts[0] = builder.add(counts[0], builder.zext(counted, v.ints))
        if failed is not None:
            builder.store(
                builder.add(builder.load(tally), builder.zext(v.reduced("add", counts[0]), I64)), tally
            )

    def _operations(self) -> dict[Opcode, tuple[int, Callable[..., _Lanes]]]:
        """The number of operands of each, and what it does to a vector of each."""
        v, builder, call = self._v, self._builder, self._call

        def comparison(relation: str) -> Callable[..., Value]:
            return lambda a, b: builder.zext(builder.icmp_signed(relation, a, b), v.wide)

        def safe(function: Callable[..., Value]) -> Callable[..., _Lanes]:
            return lambda *operands: (function(*operands), None)

        def shift(function: Callable[..., Value]) -> Callable[..., _Lanes]:
            last = v.offset(call.parameter, -1)
            return lambda a, b: (function(a, builder.and_(b, self._all(63))), self._outside(b, I64(0), last))

        binary = {
            Opcode.ADD: safe(builder.add),
            Opcode.SUBTRACT: safe(builder.sub),
            Opcode.MULTIPLY: safe(self._multiply),
            Opcode.MAXIMUM: safe(partial(v.lanewise, "smax")),
            Opcode.MINIMUM: safe(partial(v.lanewise, "smin")),
            Opcode.AND: safe(builder.and_),
            Opcode.OR: safe(builder.or_),
            Opcode.XOR: safe(builder.xor),
            Opcode.EQUAL: safe(comparison("==")),
            Opcode.GREATER: safe(comparison(">")),
            Opcode.GREATER_EQUAL: safe(comparison(">=")),
            Opcode.JOIN_HALVES: safe(self._join_halves),
            Opcode.SHIFT_LEFT: shift(builder.shl),
            Opcode.SHIFT_RIGHT: shift(builder.ashr),
            Opcode.SHIFT_RIGHT_UNSIGNED: shift(self._shift_unsigned),
            Opcode.SHIFT_RIGHT_ROUNDING: shift(self._shift_rounding),
            Opcode.DIVIDE: self._divide,
        }
        unary = {
            Opcode.COUNT_LEADING_ZEROS: safe(self._count_leading_zeros),
            Opcode.SCALE: self._scale,
            Opcode.SCALE_FLOAT32: safe(self._scale_in_float32),
            Opcode.SCALE_FLOAT64: safe(self._scale_in_float64),
            Opcode.INTERPOLATE: self._interpolate,
        }
        select = safe(lambda a, b, c: builder.select(builder.icmp_signed("!=", a, self._all(0)), b, c))
        by_arity: dict[int, dict] = {1: unary, 2: binary, 3: {Opcode.SELECT: select}}
        return {opcode: (arity, lanes) for arity, each in by_arity.items() for opcode, lanes in each.items()}

    def _all(self, scalar: Value | int) -> Value:
        return self._v.splat(scalar, self._v.wide)

    def _outside(self, values: Value, low: Value, high: Value) -> Value:
        low, high = (each if each.type == values.type else self._all(each) for each in (low, high))
        compare = self._builder.icmp_signed
        return self._builder.or_(compare("<", values, low), compare(">", values, high))

    def _clipped(self, values: Value, low: Value, high: Value) -> Value:
        return self._v.lanewise("smin", self._v.lanewise("smax", values, self._all(low)), self._all(high))

    def _multiply(self, a: Value, b: Value) -> Value:
        builder, shift = self._builder, self._call.parameter
        half = builder.lshr(builder.shl(I64(1), shift), I64(1))
        return builder.ashr(builder.add(builder.mul(a, b), self._all(half)), self._all(shift))

    def _join_halves(self, a: Value, b: Value) -> Value:
        builder, words = self._builder, self._all(32)
        low, high = builder.ashr(builder.shl(a, words), words), builder.ashr(a, words)
        return builder.add(builder.add(low, builder.shl(high, self._all(8))), b)

    def _shift_unsigned(self, a: Value, counts: Value) -> Value:
        builder = self._builder
        low_bits = builder.lshr(I64(-1), builder.sub(I64(64), self._call.parameter))
        return builder.lshr(builder.and_(a, self._all(low_bits)), counts)

    def _shift_rounding(self, a: Value, counts: Value) -> Value:
        builder, one = self._builder, self._all(1)
        return builder.add(
            builder.ashr(a, counts), builder.and_(builder.ashr(builder.shl(a, one), counts), one)
        )

    def _count_leading_zeros(self, a: Value) -> Value:
        v = self._v
        zeros = v.call(f"ctlz.v{v.lanes}i32", v.ints, self._builder.trunc(a, v.ints), ir.IntType(1)(0))
        return self._builder.zext(zeros, v.wide)

    def _divide(self, a: Value, b: Value) -> _Lanes:
        """Towards zero. A float64 quotient of int32 values never rounds across a whole number."""
        builder, doubles = self._builder, ir.VectorType(ir.DoubleType(), self._v.lanes)
        is_zero = builder.icmp_signed("==", b, self._all(0))
        a, b = (builder.sitofp(each, doubles) for each in (a, builder.select(is_zero, self._all(1), b)))
        return builder.fptosi(builder.fdiv(a, b), self._v.wide), is_zero

    def _factors(self, row: int, element: ir.Type) -> Value:
        """The table has a row of `period` values for each field of `IntegerScale`, or one row of floats."""
        v, call = self._v, self._call
        position = v.offset(v.offset(self._phase, self._index, v.lanes), row, call.period)
        return v.load(v.offset(call.table, position, 8), ir.VectorType(element, v.lanes))

    def _scale(self, a: Value) -> _Lanes:
        builder = self._builder
        multiplier, shift, addend, negative_addend, *bounds = (self._factors(row, I64) for row in range(6))
        addend = builder.select(builder.icmp_signed("<", a, self._all(0)), negative_addend, addend)
        total = builder.add(builder.mul(a, multiplier), addend)
        return builder.ashr(total, builder.and_(shift, self._all(63))), self._outside(a, *bounds)

    def _bounded_product(self, a: Value, element: ir.Type) -> Value:
        v, builder, kind = self._v, self._builder, ir.VectorType(element, self._v.lanes)
        factors = builder.fptrunc(self._factors(0, ir.DoubleType()), kind)
        product = builder.fmul(builder.sitofp(a, kind), factors)
        for relation, bound in ((">", v.splat(-_HUGE, kind)), ("<", v.splat(_HUGE, kind))):
            product = builder.select(builder.fcmp_ordered(relation, product, bound), product, bound)
        return product

    def _scale_in_float32(self, a: Value) -> Value:
        return self._builder.fptosi(
            self._v.lanewise("rint", self._bounded_product(a, ir.FloatType())), a.type
        )

    def _scale_in_float64(self, a: Value) -> Value:
        """Conversion truncates, so this takes ties away from zero."""
        builder, product = self._builder, self._bounded_product(a, ir.DoubleType())
        whole = builder.fptosi(product, a.type)
        rest = builder.fsub(product, builder.sitofp(whole, product.type))
        return builder.add(whole, builder.fptosi(builder.fadd(rest, rest), a.type))

    def _interpolate(self, a: Value) -> _Lanes:
        v, builder = self._v, self._builder
        segments = builder.and_(builder.ashr(builder.add(a, self._all(32768)), self._all(7)), self._all(511))
        ends = [v.wide(None), v.wide(None)]
        for lane in map(I32, range(v.lanes)):
            address = v.offset(self._call.table, builder.extract_element(segments, lane), 8)
            for at in (0, 1):
                ends[at] = builder.insert_element(ends[at], v.load(v.offset(address, 8 * at), I64), lane)
        slope = builder.sub(ends[1], ends[0])
        rise = builder.mul(slope, builder.and_(a, self._all(127)))
        return builder.add(builder.shl(ends[0], self._all(7)), rise), self._outside(
            slope, I64(-32768), I64(32767)
        )

    def _accumulate(self) -> None:
        """The table is a count of overflows to add to."""
        builder, call = self._builder, self._call
        spare = self._all(builder.sub(I64(64), call.parameter))

        def lanes(a: Value) -> _Lanes:
            return builder.ashr(builder.shl(a, spare), spare), self._outside(a, call.low, call.high)

        self._operate(1, lanes, builder.inttoptr(call.table, I64.as_pointer()))
