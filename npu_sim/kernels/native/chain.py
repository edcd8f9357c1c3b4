"""Interprets a chain of operations. Each instruction is one vectorised loop over a block."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from npu_sim.kernels.calls import ChainCall
from npu_sim.kernels.instructions import BLOCK, Combine, Load, Operation, Scale, ScaleChannels, Store
from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.lanes import COMBINATIONS, Lanes, is_negative, outside
from npu_sim.kernels.native.memory import read_call
from npu_sim.kernels.native.vectors import I32, I64, Value, VectorEmitter, vector_code


def build(isa: InstructionSet) -> Callable[[int, int, int], int]:
    execute = vector_code(isa, ChainCall, _emit_instruction)

    def chain(address: int, first: int, samples: int) -> int:
        call = read_call(ChainCall, address)
        at, total = 0, samples * call.length
        while at < total:
            position, left = address + 16, call.instruction_count
            while left:
                position = execute(call, (position, at, min(BLOCK, total - at)))
                if not position:
                    return 1
                left -= 1
            at += BLOCK
        return 0

    return chain


def _emit_instruction(v: VectorEmitter, call: ChainCall, position: Value, at: Value, count: Value) -> Value:
    """Gives the address of the next instruction, or 0 to give up."""
    block, following = _Block(v, at, count), cgutils.alloca_once_value(v.builder, I64(0))

    def case(kind: Any, emit: Callable[[Any], Value | None]) -> None:
        failed, after = emit(v.fields(kind, position)), v.offset(position, 8 * len(kind._fields))
        v.builder.store(after if failed is None else v.builder.select(failed, I64(0), after), following)

    cases: dict[int, Callable[[], None]] = {
        Operation.LOAD: partial(case, Load, block.load),
        Operation.STORE: partial(case, Store, block.store),
        Operation.SCALE: partial(case, Scale, partial(block.scale, True)),
        Operation.SCALE_ALIKE: partial(case, Scale, partial(block.scale, False)),
        Operation.SCALE_NARROW: partial(case, Scale, block.scale_narrow),
        Operation.SCALE_CHANNELS: partial(case, ScaleChannels, block.scale_channels),
    }
    for operation, (arity, function) in COMBINATIONS.items():
        cases[operation] = partial(case, Combine, partial(block.combine, arity, function))
    v.switch(v.load(position, I64), cases)
    return v.builder.load(following)


class _Block:
    """Emits the loops over the `count` elements from `at` on."""

    def __init__(self, v: VectorEmitter, at: Value, count: Value) -> None:
        self._v, self._at, self._count, self._vectors = v, at, count, v.vectors_for(count)

    def load(self, load: Load) -> None:
        v = self._v

        def for_kind(repeats: bool) -> None:
            v.for_itemsize(load.itemsize, partial(self._load_runs, load, repeats))

        v.switch(load.repeats, {repeats: partial(for_kind, repeats) for repeats in (False, True)})

    def _load_runs(self, load: Load, repeats: bool, element: ir.IntType) -> None:
        """The last vector of a run spills into the next, which is written later."""
        v, builder, size = self._v, self._v.builder, element.width // 8
        bias = v.splat(load.bias, v.ints)
        run, within = builder.udiv(self._at, load.run_length), builder.urem(self._at, load.run_length)
        sample = v.offset(load.source, builder.udiv(run, load.run_count), load.sample_stride)
        runs = v.offset(builder.udiv(v.offset(builder.add(within, self._count), -1), load.run_length), 1)
        state = [I64(0), within, builder.urem(run, load.run_count), sample]
        with v.summing(runs, state):
            done, within, run, sample = state
            length, left = builder.sub(load.run_length, within), builder.sub(self._count, done)
            length = builder.select(builder.icmp_signed("<", length, left), length, left)
            source, output = v.offset(sample, v.entry(load.offsets, run)), v.offset(load.output, done, 4)
            if repeats:
                single = v.load(source, element)
                values = v.splat(single if element == I32 else builder.zext(single, I32), v.ints)
            with v.summing(v.vectors_for(length), []) as index:
                if not repeats:
                    values = v.load_held(v.offset(source, v.offset(within, index, v.lanes), size), element)
                v.store(v.offset(output, index, v.size), builder.sub(values, bias))
            run = v.offset(run, 1)
            wraps = builder.icmp_signed("==", run, load.run_count)
            sample = builder.select(wraps, v.offset(sample, load.sample_stride), sample)
            state[:] = builder.add(done, length), I64(0), builder.select(wraps, I64(0), run), sample

    def store(self, store: Store) -> None:
        v = self._v

        def narrow(element: ir.IntType) -> None:
            bias, size = v.splat(store.bias, v.ints), element.width // 8
            with v.summing(self._vectors, []) as index:
                held = v.builder.add(self._read(store.first, index), bias)
                address = v.offset(store.destination, v.offset(self._at, index, v.lanes), size)
                v.store(address, v.builder.trunc(held, ir.VectorType(element, v.lanes)))

        v.for_itemsize(store.itemsize, narrow)

    def combine(self, arity: int, function: Callable[..., Lanes], combine: Combine) -> Value | None:
        registers = (combine.first, combine.second, combine.third)[:arity]
        return self._each_vector(
            combine.output,
            lambda index: function(self._v, combine.parameter, *(self._read(r, index) for r in registers)),
        )

    def scale(self, by_sign: bool, scale: Scale) -> Value | None:
        """The result fits int32, so a logical shift of the product by up to 32 leaves its low word right."""
        v, builder = self._v, self._v.builder
        early = builder.select(builder.icmp_signed("<", scale.shift, I64(32)), scale.shift, I64(32))
        multiplier = v.splat(builder.trunc(scale.multiplier, I32), v.ints)
        multiplier, _ = v.halves(multiplier, v.longs, signed=True)
        low_words = [word + side for word in range(0, v.lanes, 2) for side in (0, v.lanes)]

        def lanes(index: Value) -> Lanes:
            values = builder.sub(self._read(scale.first, index), v.splat(scale.input_zero_point, v.ints))
            totals = []
            for half in v.halves(values, v.longs, signed=True):
                product, addend = builder.mul(half, multiplier), v.splat(scale.addend, v.longs)
                if by_sign:
                    other = v.splat(scale.negative_addend, v.longs)
                    addend = builder.select(is_negative(v, product), other, addend)
                total = builder.add(product, addend)
                totals.append(builder.bitcast(builder.lshr(total, v.splat(early, v.longs)), v.ints))
            late = v.splat(builder.sub(scale.shift, early), v.ints)
            scaled = builder.ashr(v.shuffle(totals[0], totals[1], low_words), late)
            bounds = (v.splat(each, v.ints) for each in (scale.lowest, scale.highest))
            return self._finished(scale, scaled), outside(v, values, *bounds)

        return self._each_vector(scale.output, lanes)

    def scale_narrow(self, scale: Scale) -> Value | None:
        v, builder = self._v, self._v.builder
        terms = (
            scale.input_zero_point,
            scale.multiplier,
            scale.addend,
            scale.shift,
            scale.lowest,
            scale.highest,
        )
        zero_point, multiplier, addend, shift, *bounds = (v.splat(each, v.ints) for each in terms)

        def lanes(index: Value) -> Lanes:
            values = builder.sub(self._read(scale.first, index), zero_point)
            scaled = builder.ashr(builder.add(builder.mul(values, multiplier), addend), shift)
            return self._finished(scale, scaled), outside(v, values, *bounds)

        return self._each_vector(scale.output, lanes)

    def scale_channels(self, scale: ScaleChannels) -> Value:
        v, builder = self._v, self._v.builder
        factors = v.offset(scale.factors, builder.urem(self._at, scale.period), 8)
        pitch = builder.mul(v.offset(scale.period, BLOCK), I64(8))
        failed = cgutils.alloca_once(builder, ir.IntType(1))

        def lanes(is_wide: bool, index: Value) -> Lanes:
            if is_wide:
                values = v.load(v.offset(scale.first, v.offset(self._at, index, v.lanes), 8), v.wide)
            else:
                values = builder.sext(self._read(scale.first, index), v.wide)
            values = builder.sub(values, v.splat(scale.input_zero_point, v.wide))
            start = v.offset(factors, index, 2 * v.size)
            multiplier, shift, addend, negative_addend, lowest, highest = (
                v.load(v.offset(start, row, pitch), v.wide) for row in range(6)
            )
            addend = builder.select(is_negative(v, values), negative_addend, addend)
            scaled = builder.ashr(builder.add(builder.mul(values, multiplier), addend), shift)
            return self._finished(scale, builder.trunc(scaled, v.ints)), outside(v, values, lowest, highest)

        def emit(is_wide: bool) -> None:
            builder.store(self._each_vector(scale.output, partial(lanes, is_wide)), failed)

        v.switch(scale.is_wide, {is_wide: partial(emit, is_wide) for is_wide in (False, True)})
        return builder.load(failed)

    def _finished(self, scale: Scale | ScaleChannels, scaled: Value) -> Value:
        v = self._v
        raised = v.lanewise("smax", scaled, v.splat(scale.low, v.ints))
        clipped = v.lanewise("smin", raised, v.splat(scale.high, v.ints))
        return v.builder.add(clipped, v.splat(scale.zero_point, v.ints))

    def _read(self, register: Value, index: Value) -> Value:
        return self._v.load(self._v.offset(register, index, self._v.size), self._v.ints)

    def _each_vector(self, output: Value, lanes: Callable[[Value], Lanes]) -> Value | None:
        """Says whether a lane failed. Those of the last vector that lie beyond the count do not matter."""
        v, builder = self._v, self._v.builder
        failures = [v.ints(None), v.ints(None)]
        with v.summing(self._vectors, failures) as index:
            values, failed = lanes(index)
            v.store(v.offset(output, index, v.size), values)
            if failed is not None:
                failures[:] = builder.or_(*failures), failed
        if failed is None:
            return None
        counted = v.first_lanes(v.offset(self._count, v.offset(self._vectors, -1), -v.lanes))
        every = builder.or_(failures[0], builder.select(counted, failures[1], v.ints(None)))
        return v.reduced("or", is_negative(v, every))
