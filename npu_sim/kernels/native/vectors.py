"""Emits vector instructions. All that differs between instruction sets is in this file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from npu_sim.kernels.isa import AVX2, AVX_VNNI, PORTABLE, VNNI, InstructionSet
from npu_sim.kernels.native.memory import named_values

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
Value = Any


class VectorEmitter:
    """Plain LLVM vector code, which any processor can run. Addresses are int64 values."""

    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet) -> None:
        self.builder, self.isa, self.lanes, self.size = builder, isa, isa.lanes, isa.vector_bytes
        self.bytes, self.shorts, self.ints, self.longs = (
            ir.VectorType(element, 8 * self.size // element.width) for element in (I8, I16, I32, I64)
        )
        self.floats = ir.VectorType(ir.FloatType(), self.lanes)
        self.wide = ir.VectorType(I64, self.lanes)
        """An int64 for each int32 lane, in two registers."""

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (I64(term) if isinstance(term, int) else term for term in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def load(self, address: Value, kind: ir.Type) -> Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def entry(self, table: Value, index: Value | int) -> Value:
        """An entry of a table of int32 offsets."""
        return self.builder.sext(self.load(self.offset(table, index, 4), I32), I64)

    def fields(self, kind: Any, address: Value) -> Any:
        """The named tuple of class `kind` whose int64 values lie at an address."""
        return kind(*(self.load(self.offset(address, 8 * at), I64) for at in range(len(kind._fields))))

    def load_held(self, address: Value, element: ir.IntType) -> Value:
        """A value for each int32 lane, from elements as buffers hold them: the narrow ones are unsigned."""
        values = self.load(address, ir.VectorType(element, self.lanes))
        return values if element == I32 else self.builder.zext(values, self.ints)

    def for_itemsize(self, itemsize: Value, emit: Callable[[ir.IntType], None]) -> None:
        self.switch(itemsize, {element.width // 8: partial(emit, element) for element in (I8, I16, I32)})

    def vectors_for(self, count: Value) -> Value:
        """How many vectors of int32 hold so many values."""
        return self.builder.udiv(self.offset(count, self.lanes - 1), I64(self.lanes))

    def first_lanes(self, count: Value) -> Value:
        """A mask that is true in the first `count` lanes."""
        return self.builder.icmp_signed("<", self.ints(list(range(self.lanes))), self.splat(count, self.ints))

    def reduced(self, name: str, values: Value) -> Value:
        """One of LLVM's reductions over all lanes, such as add."""
        kind = values.type
        return self.call(f"vector.reduce.{name}.v{kind.count}{kind.element}", kind.element, values)

    def row_addresses(self, source: Value, table: Value, first: Value, count: int) -> list[Value]:
        return [self.offset(source, self.entry(self.offset(table, first, 4), row)) for row in range(count)]

    def load_ints(self, address: Value, count: int) -> list[Value]:
        """Vectors that lie end to end."""
        return [self.load(self.offset(address, at, self.size), self.ints) for at in range(count)]

    def splat(self, scalar: Value, kind: ir.VectorType) -> Value:
        if isinstance(scalar, int | float):
            return kind([scalar] * kind.count)
        if scalar.type != kind.element:
            scalar = self.builder.trunc(scalar, kind.element)
        single = self.builder.insert_element(kind(None), scalar, I32(0))
        return self.shuffle(single, single, [0] * kind.count)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def lanewise(self, name: str, *arguments: Value) -> Value:
        """One of LLVM's own intrinsics, such as smax, whose operands and result have one type."""
        kind = arguments[0].type
        return self.call(f"{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *arguments)

    @contextmanager
    def summing(self, count: Value, sums: list[Value]) -> Iterator[Value]:
        """A loop of at least one pass, whose body replaces the items of `sums`. Gives the pass's number."""
        builder, before = self.builder, self.builder.block
        body, after = builder.append_basic_block("sum"), builder.append_basic_block("summed")
        builder.branch(body)
        builder.position_at_end(body)
        index, *carried = (builder.phi(value.type) for value in (count, *sums))
        initial, sums[:] = list(sums), carried
        yield index
        following = builder.add(index, I64(1))
        for phi, first, later in zip((index, *carried), (I64(0), *initial), (following, *sums), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, count), body, after)
        builder.position_at_end(after)

    def switch(self, selector: Value, cases: Mapping[int, Callable[[], None]]) -> None:
        after = self.builder.append_basic_block("switched")
        switch = self.builder.switch(selector, after)
        for key, emit in cases.items():
            block = self.builder.append_basic_block("case")
            switch.add_case(I64(int(key)), block)
            self.builder.position_at_end(block)
            emit()
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def halves(self, value: Value, wide: ir.VectorType, *, signed: bool) -> tuple[Value, Value]:
        """The even and the odd lanes of a vector, each extended to the lanes of `wide`."""
        value, bits = self.builder.bitcast(value, wide), self.splat(wide.element.width // 2, wide)
        extend = self.builder.ashr if signed else self.builder.lshr
        return extend(self.builder.shl(value, bits), bits), extend(value, bits)

    def dot(self, sums: Value, activations: Value, weights: Value) -> Value:
        """Add to each int32 lane its `lane_taps` products of unsigned activations and signed weights."""
        unsigned = self.halves(activations, self.shorts, signed=False)
        signed = self.halves(weights, self.shorts, signed=True)
        for left, right in zip(
            unsigned, signed, strict=True
        ):  # A product fits int16: it is at most 255 * 128.
            products = self.builder.sext(self.builder.mul(left, right), ir.VectorType(I32, 2 * self.lanes))
            sums = self.builder.add(sums, self._sum_of_neighbours(products))
        return sums

    def dot_words(self, sums: Value, activations: Value, weights: Value) -> Value:
        """Add to each int32 lane the products of its two pairs of int16."""
        both = ir.VectorType(I32, 2 * self.lanes)
        left, right = (
            self.builder.sext(self.builder.bitcast(each, self.shorts), both)
            for each in (activations, weights)
        )
        return self.builder.add(sums, self._sum_of_neighbours(self.builder.mul(left, right)))

    def _sum_of_neighbours(self, products: Value) -> Value:
        even, odd = (self.shuffle(products, products, range(at, 2 * self.lanes, 2)) for at in (0, 1))
        return self.builder.add(even, odd)

    def gather(self, table: Value, indices: Value) -> Value:
        """table[index] for each lane, from a table of 512 int32 values."""
        found = self.ints(None)
        for lane in map(I32, range(self.lanes)):
            index = self.builder.zext(self.builder.extract_element(indices, lane), I64)
            found = self.builder.insert_element(found, self.load(self.offset(table, index, 4), I32), lane)
        return found

    def pack(self, first: Value, second: Value) -> Value:
        """Saturate int32 to int16, or int16 to uint8. Each 16 bytes hold 8 of `first`, then 8 of `second`."""
        narrow, low, high = (self.shorts, -32768, 32767) if first.type == self.ints else (self.bytes, 0, 255)
        both = self.shuffle(first, second, range(narrow.count))
        both = self.lanewise("smax", both, self.splat(low, both.type))
        return self.builder.trunc(self.lanewise("smin", both, self.splat(high, both.type)), narrow)

    def interleave(self, first: Value, second: Value, kind: ir.VectorType) -> tuple[Value, Value]:
        """Alternate the lanes of two vectors, within each 16 bytes: first their low halves, then the high."""
        first, second = self.builder.bitcast(first, kind), self.builder.bitcast(second, kind)
        half = 64 // kind.element.width
        low = [
            block + lane + side
            for block in range(0, kind.count, 2 * half)
            for lane in range(half)
            for side in (0, kind.count)
        ]
        return self.shuffle(first, second, low), self.shuffle(first, second, [at + half for at in low])


class Avx2Vectors(VectorEmitter):
    """`vpmaddwd` on bytes widened to 16 bits. `vpmaddubsw` would take them as they are, but it saturates."""

    def dot_words(self, sums: Value, activations: Value, weights: Value) -> Value:
        operands = (self.builder.bitcast(value, self.shorts) for value in (activations, weights))
        return self.builder.add(sums, self.call("x86.avx2.pmadd.wd", self.ints, *operands))

    def dot(self, sums: Value, activations: Value, weights: Value) -> Value:
        return self.dot_words(sums, activations, weights)

    def pack(self, first: Value, second: Value) -> Value:
        if first.type == self.ints:
            return self.call("x86.avx2.packssdw", self.shorts, first, second)
        return self.call("x86.avx2.packuswb", self.bytes, first, second)


class AvxVnniVectors(Avx2Vectors):
    """LLVM gives AVX-512's intrinsics the VEX encoding, where that is all that the processor has."""

    def dot(self, sums: Value, activations: Value, weights: Value) -> Value:
        operands = (self.builder.bitcast(value, self.ints) for value in (activations, weights))
        return self.call("x86.avx512.vpdpbusd.256", self.ints, sums, *operands)

    def dot_words(self, sums: Value, activations: Value, weights: Value) -> Value:
        operands = (self.builder.bitcast(value, self.ints) for value in (activations, weights))
        return self.call("x86.avx512.vpdpwssd.256", self.ints, sums, *operands)


class VnniVectors(VectorEmitter):
    def dot(self, sums: Value, activations: Value, weights: Value) -> Value:
        operands = (self.builder.bitcast(value, self.ints) for value in (activations, weights))
        return self.call("x86.avx512.vpdpbusd.512", self.ints, sums, *operands)

    def dot_words(self, sums: Value, activations: Value, weights: Value) -> Value:
        operands = (self.builder.bitcast(value, self.ints) for value in (activations, weights))
        return self.call("x86.avx512.vpdpwssd.512", self.ints, sums, *operands)

    def gather(self, table: Value, indices: Value) -> Value:
        """Permutes of 32 entries each, and a tree of selects, outrun `vpgatherdd`."""
        parts = self.load_ints(table, 32)
        found = [
            self.call("x86.avx512.vpermi2var.d.512", self.ints, parts[at], indices, parts[at + 1])
            for at in range(0, 32, 2)
        ]
        for bit in (32, 64, 128, 256):
            masked = self.builder.and_(indices, self.splat(bit, self.ints))
            is_set = self.builder.icmp_unsigned("!=", masked, self.ints(None))
            found = [self.builder.select(is_set, found[at + 1], found[at]) for at in range(0, len(found), 2)]
        return found[0]

    def pack(self, first: Value, second: Value) -> Value:
        if first.type == self.ints:
            return self.call("x86.avx512.packssdw.512", self.shorts, first, second)
        return self.call("x86.avx512.packuswb.512", self.bytes, first, second)

    def look_up(self, table: Value, indices: Value) -> Value:
        """table[index] for each byte. Only words can be permuted, so each index fetches two entries."""
        builder, quarters = (
            self.builder,
            [self.load(self.offset(table, 64 * at), self.shorts) for at in range(4)],
        )

        def where_bit(bit: int, index: Value, if_clear: Value, if_set: Value) -> Value:
            is_set = builder.icmp_unsigned(
                "!=", builder.and_(index, self.splat(bit, self.shorts)), self.shorts(None)
            )
            return builder.select(is_set, if_set, if_clear)

        found = []
        for index in self.halves(indices, self.shorts, signed=False):
            word = builder.lshr(index, self.splat(1, self.shorts))
            lower, upper = (
                self.call("x86.avx512.vpermi2var.hi.512", self.shorts, quarters[at], word, quarters[at + 1])
                for at in (0, 2)
            )
            pair = where_bit(128, index, lower, upper)
            found.append(where_bit(1, index, *self.halves(pair, self.shorts, signed=False)))
        return builder.or_(found[0], builder.shl(found[1], self.splat(8, self.shorts)))


_BY_INSTRUCTION_SET = {
    VNNI: VnniVectors,
    AVX_VNNI: AvxVnniVectors,
    AVX2: Avx2Vectors,
    PORTABLE: VectorEmitter,
}


def vector_code(isa: InstructionSet, fields: type, emit: Callable[..., Value | None]) -> Any:
    """A function for Numba code, of a call of class `fields` and a tuple of int64 values.

    Where it is called, `emit` writes the instructions. It gets `VectorEmitter`, the call, and those values.
    The function returns the int64 that `emit` does, if any.
    """

    @intrinsic
    def function(typing: Any, call: Any, numbers: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Value:
            vectors = _BY_INSTRUCTION_SET[isa](builder, isa)
            result = emit(
                vectors,
                named_values(builder, fields, arguments[0]),
                *cgutils.unpack_tuple(builder, arguments[1]),
            )
            return I64(0) if result is None else result

        return types.int64(call, types.UniTuple(types.int64, len(numbers))), generate

    return function
