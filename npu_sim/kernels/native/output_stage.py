"""Emits the code that turns int32 sums into bytes while they are still in registers."""

from collections.abc import Callable, Sequence
from functools import partial

from npu_sim.kernels.calls import Requantize, ScaleMode, ScaleVector
from npu_sim.kernels.native.vectors import Value, VectorEmitter

Factors = Callable[[ScaleVector], Value]


def finish(
    v: VectorEmitter,
    stage: Requantize,
    sums: Sequence[Value],
    columns: int,
    factors: Value,
    store_sums: Callable[[], None],
    store_bytes: Callable[[int, Value], None],
) -> None:
    """Finish a tile, whose `sums` are rows of `columns` vectors. `factors` is the columns' address.

    `store_bytes` gets the position of four sums and their bytes, in the order that `pack` leaves.
    """

    def scale_and_store(scale: Callable[[VectorEmitter, Value, Factors], Value]) -> None:
        loaded: dict[int, Value] = {}

        def factor(column: int, which: ScaleVector) -> Value:
            # Loaded only once: LLVM cannot know that the stores in between leave it alone.
            index = column * len(ScaleVector) + which
            if index not in loaded:
                loaded[index] = v.load(v.offset(factors, index, v.size), v.ints)
            return loaded[index]

        for first in range(0, len(sums), 4):
            four = [scale(v, sums[at], partial(factor, at % columns)) for at in range(first, first + 4)]
            store_bytes(first, to_bytes(v, stage, four))

    cases = {scaling: partial(scale_and_store, scale) for scaling, scale in _SCALINGS.items()}
    v.switch(stage.scaling, {ScaleMode.NONE: store_sums, **cases})


def to_bytes(v: VectorEmitter, stage: Requantize, four: Sequence[Value]) -> Value:
    zero_point = v.splat(stage.zero_point, v.shorts)
    first, second = (v.lanewise("sadd.sat", v.pack(*four[at : at + 2]), zero_point) for at in (0, 2))
    raised = v.lanewise("umax", v.pack(first, second), v.splat(stage.low, v.bytes))
    return v.lanewise("umin", raised, v.splat(stage.high, v.bytes))


def _scale_in_integers(v: VectorEmitter, sums: Value, factor: Factors, *, signed: bool) -> Value:
    builder = v.builder
    if signed:
        sums = builder.shl(sums, factor(ScaleVector.LEFT_SHIFT))
    totals = []
    for parity, half in enumerate(v.halves(sums, v.longs, signed=True)):
        multiplier, _ = v.halves(
            factor(ScaleVector(ScaleVector.EVEN_MULTIPLIER + parity)), v.longs, signed=True
        )
        product = builder.mul(half, multiplier)
        addend = builder.bitcast(factor(ScaleVector(ScaleVector.EVEN_ADDEND + parity)), v.longs)
        if signed:
            other = builder.bitcast(factor(ScaleVector(ScaleVector.EVEN_NEGATIVE_ADDEND + parity)), v.longs)
            addend = builder.select(builder.icmp_signed("<", product, v.longs(None)), other, addend)
        totals.append(builder.bitcast(builder.add(product, addend), v.ints))
    upper_words = [word + side for word in range(1, v.lanes, 2) for side in (0, v.lanes)]
    return builder.ashr(v.shuffle(totals[0], totals[1], upper_words), factor(ScaleVector.SHIFT))


def _scale_in_floats(v: VectorEmitter, sums: Value, factor: Factors) -> Value:
    """The multiplier is small enough for the result to fit int32."""
    multiplier = v.builder.bitcast(factor(ScaleVector.EVEN_MULTIPLIER), v.floats)
    product = v.builder.fmul(v.builder.sitofp(sums, v.floats), multiplier)
    return v.builder.fptosi(v.lanewise("rint", product), v.ints)


_SCALINGS: dict[int, Callable[[VectorEmitter, Value, Factors], Value]] = {
    ScaleMode.UNIFORM: partial(_scale_in_integers, signed=False),
    ScaleMode.SIGNED: partial(_scale_in_integers, signed=True),
    ScaleMode.FLOAT: _scale_in_floats,
}
