"""Faults of a MAC array or a pooling unit: in its operands, its window, its products and its bias."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from npu_sim.check.computation import Computation
from npu_sim.check.mismatch.evidence import Trial
from npu_sim.check.mismatch.fault import (
    Change,
    Fault,
    as_register,
    channel_mixups,
    in_operation,
    in_sums,
    stuck,
)
from npu_sim.fixedpoint.accumulator import Overflow, bits_needed, narrow, wrap
from npu_sim.ir import ops
from npu_sim.ir.ops.convolution import Convolution
from npu_sim.ir.ops.pooling import Pool
from npu_sim.ir.ops.sums import widen

INPUT, WEIGHTS, BIAS = range(3)
_MOST_VALUES = 1 << 23
"""A fault that needs a larger array than this, of padded inputs or of products, is not tried."""
OperandChange = Callable[[np.ndarray, int, int], np.ndarray]
"""From the codes, their zero point and their width, the codes that the design in effect uses."""


def sum_faults() -> Iterator[Fault]:
    yield from _operand_faults(WEIGHTS, "a weight", "weights", "weight")
    yield from _operand_faults(INPUT, "an input", "inputs", "input")
    yield from _term_faults()
    yield from _window_faults()
    yield from _bias_faults()
    for bits in range(8, 34):
        yield in_sums(f"a product wraps at {bits} bits", partial(_narrow_products, bits, Overflow.WRAP))
        yield in_sums(
            f"a product saturates at {bits} bits", partial(_narrow_products, bits, Overflow.SATURATE)
        )
    yield in_sums("the accumulator is not cleared between outputs", lambda t: _uncleared(t, 1))
    yield in_sums(
        "a channel's accumulator is not cleared between positions", lambda t: _uncleared(t, t.sums.shape[-1])
    )
    yield in_sums("the partial sums of the tile before are lost", _without_carried)


def zero_point_of(computation: Computation, operand: int) -> int:
    names = ("input_zp", "a_zp") if operand == INPUT else ("weight_zp",)
    return next((getattr(computation.operator, n) for n in names if hasattr(computation.operator, n)), 0)


def multiplies(computation: Computation) -> bool:
    is_product = isinstance(computation.operator, ops.Weighted | ops.MatMul)
    is_plain = is_product and not any(computation.operation.before)
    return is_plain and all(each.dtype.is_integer and each.values.size for each in computation.inputs)


def with_operand(computation: Computation, at: int, values: np.ndarray) -> Computation:
    """Unlike `Computation.with_values`, this lets the values leave their type."""
    inputs = list(computation.inputs)
    inputs[at] = replace(inputs[at], values=values)
    return replace(computation, inputs=tuple(inputs))


def _with_attributes(computation: Computation, **attributes: Any) -> Computation:
    operation = computation.operation
    core = replace(operation.core, operator=replace(computation.operator, **attributes))
    return replace(computation, operation=replace(operation, core=core))


def _changed_operand(at: int, change: OperandChange, computation: Computation) -> Computation | None:
    if not multiplies(computation):
        return None
    operand = computation.inputs[at]
    codes = widen(operand.values)
    changed = change(codes, zero_point_of(computation, at), operand.dtype.bits)
    return None if np.array_equal(changed, codes) else with_operand(computation, at, changed)


def _operand_faults(at: int, one: str, several: str, role: str) -> Iterator[Fault]:
    def fault(text: str, change: OperandChange) -> Fault:
        return in_operation(text, partial(_changed_operand, at, change))

    def swapped(width: int, taken: int, codes: np.ndarray, zero: int, bits: int) -> np.ndarray:
        return np.where(codes == -(1 << width - 1), taken, codes) if bits == width else codes

    def wrapped(width: int, codes: np.ndarray, zero: int, bits: int) -> np.ndarray:
        return wrap(codes - zero, width) + zero if bits <= width or bits > 8 else codes

    def with_stuck_bit(bit: int, level: int, codes: np.ndarray, zero: int, bits: int) -> np.ndarray:
        return wrap(stuck(codes, bit, level), bits) if bit < bits else codes

    for width in (8, 16):
        least = -(1 << width - 1)
        for taken in (0, least + 1, -least - 1, -least):
            yield fault(f"{one} of {least} counts as {taken}", partial(swapped, width, taken))
    yield fault(f"{one} of -128 adds nothing", lambda codes, zero, _: np.where(codes == -128, zero, codes))
    for taken in (0, -127, 127, 128):
        yield fault(
            f"{one} that is -128 without its zero point counts as {taken}",
            partial(lambda to, codes, zero, _: np.where(codes - zero == -128, to + zero, codes), taken),
        )
    yield fault(f"{several} are read as unsigned", lambda codes, _, bits: as_register(codes, bits, True))
    yield fault(f"{several} of 4 bits are read as unsigned", lambda c, *_: c & 15 if _fits_nibble(c) else c)
    yield fault(f"unsigned {several} are read as signed", lambda codes, _, bits: wrap(codes, bits))
    yield fault(f"the {role} zero point is ignored", lambda codes, zero, _: codes + zero)
    yield fault(f"the {role} zero point has the wrong sign", lambda codes, zero, _: codes + 2 * zero)
    yield fault(f"the {role} zero point is read as unsigned", lambda codes, zero, _: codes - 256 * (zero < 0))
    for width in range(8, 17):
        yield fault(f"{one} less its zero point wraps at {width} bits", partial(wrapped, width))
    yield fault(
        f"{one} of 8 bits less its zero point wraps at 8 bits",
        lambda codes, zero, bits: wrapped(8, codes, zero, bits) if bits == 8 else codes,
    )
    for width in range(2, 8):
        yield fault(f"{one} wraps at {width} bits", partial(lambda n, codes, *_: wrap(codes, n), width))
    for bit in range(16):
        for level in (0, 1):
            yield fault(f"bit {bit} of {one} is stuck at {level}", partial(with_stuck_bit, bit, level))


def _fits_nibble(codes: np.ndarray) -> bool:
    return bits_needed(int(codes.min()), int(codes.max())) <= 4


def _changed_filters(change: Change, computation: Computation) -> Computation | None:
    """`change` takes weights less their zero point, as [filter, *kernel, input channel]."""
    if not multiplies(computation):
        return None
    zero, operator = zero_point_of(computation, WEIGHTS), computation.operator
    weights = widen(computation.inputs[WEIGHTS].values, zero)
    if isinstance(operator, ops.DepthwiseConv2d):
        filters = np.moveaxis(weights.reshape(*weights.shape[:2], -1, 1), 2, 0)
        changed = np.moveaxis(change(filters.copy()), 0, 2).reshape(weights.shape)
    elif isinstance(operator, ops.MatMul):
        filters = weights.swapaxes(1, 2).reshape(-1, 1, 1, weights.shape[1])
        changed = change(filters.copy()).reshape(weights.swapaxes(1, 2).shape).swapaxes(1, 2)
    else:
        changed = change(weights.copy())
    return None if np.array_equal(changed, weights) else with_operand(computation, WEIGHTS, changed + zero)


def _term_faults() -> Iterator[Fault]:
    def fault(text: str, change: Change) -> Fault:
        return in_operation(text, partial(_changed_filters, change))

    def scaled(part: str, end: int, factor: int, spares_single: bool, filters: np.ndarray) -> np.ndarray:
        count, depth = len(filters), filters.shape[-1]
        shape = {
            "product": (count, -1, 1),
            "input channel": (-1, depth, 1),
            "kernel tap": (count, -1, depth),
            "kernel column": (-1, filters.shape[-2], depth),
            "kernel row": (-1, filters.shape[-3], filters.shape[-2] * depth),
        }[part]
        terms = filters.reshape(shape)
        if terms.shape[1] > 1 or not spares_single:
            terms[:, end] *= factor
        return terms.reshape(filters.shape)

    def whole_groups(size: int, filters: np.ndarray) -> np.ndarray:
        return filters * (np.arange(filters.shape[-1]) < (filters.shape[-1] // size * size or size))

    def first_group(size: int, filters: np.ndarray) -> np.ndarray:
        return filters * (np.arange(filters.shape[-1]) < size)

    for part in ("input channel", "kernel tap", "kernel row", "kernel column", "product"):
        for which, end in (("last", -1), ("first", 0)):
            for outcome, factor in (("is left out", 0), ("is added twice", 2)):
                text = f"the {which} {part} {outcome}"
                yield fault(text, partial(scaled, part, end, factor, False))
                yield fault(f"{text}, unless it is the only one", partial(scaled, part, end, factor, True))
    for size in (2, 4, 8, 16, 32, 64):
        yield fault(
            f"input channels after the last whole group of {size} are left out", partial(whole_groups, size)
        )
        yield fault(f"input channels after the first {size} are left out", partial(first_group, size))
    yield fault("the kernel is mirrored from left to right", lambda filters: np.flip(filters, -2))
    yield fault("the kernel is upside down", lambda filters: np.flip(filters, -3))
    yield fault("the kernel is turned by half a turn", lambda filters: np.flip(filters, (-2, -3)))
    yield fault("the kernel is read column by column", lambda f: f.swapaxes(-2, -3).reshape(f.shape))


def _window_faults() -> Iterator[Fault]:
    def fault(text: str, fill: str = "", **changes: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Fault:
        return in_operation(text, partial(_other_window, fill, changes))

    yield fault("padding holds 0, and not the zero point or nothing", "zero")
    yield fault("padding counts as an input that equals the zero point", "zero point")
    yield fault("padding repeats the edge", "edge")
    for side in ("left", "right", "left and right"):
        yield fault(f"padding on the {side} reads the neighbouring row", side)
    for name, attribute, neutral in (
        ("stride", "stride", 1),
        ("dilation", "dilation", 1),
        ("padding", "pad", 0),
    ):
        changes: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
            f"the {name} is ignored": lambda pair, n=neutral: (n, n),  # type: ignore[misc]
            f"the {name} of rows is ignored": lambda pair, n=neutral: (n, pair[1]),  # type: ignore[misc]
            f"the {name} of columns is ignored": lambda pair, n=neutral: (pair[0], n),  # type: ignore[misc]
            f"the {name} of rows and that of columns are swapped": lambda pair: pair[::-1],
            f"the {name} of rows serves for columns too": lambda pair: (pair[0], pair[0]),
            f"the {name} of columns serves for rows too": lambda pair: (pair[1], pair[1]),
        }
        yield from (fault(text, "", **{attribute: change}) for text, change in changes.items())


def _other_window(
    fill: str, changes: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]], computation: Computation
) -> Computation | None:
    """Builds the padded input that a design with this window reads, and slides the window over that."""
    operator = computation.operator
    if not isinstance(operator, Convolution | Pool) or any(computation.operation.before):
        return None
    data = computation.inputs[INPUT].values
    if data.ndim != 4 or not data.size or (fill and not any(operator.pad)):
        return None
    is_pool = isinstance(operator, Pool)
    window = (
        operator.window if isinstance(operator, Pool) else operator.window(computation.inputs[1].values.shape)
    )
    own = {"stride": tuple(window.stride), "dilation": tuple(window.dilation), "pad": tuple(window.pad[::2])}
    used = own | {name: change(own[name]) for name, change in changes.items()}
    if not fill and (used == own or isinstance(operator, ops.AvgPool2d)):
        return None
    extents = [
        (computation.shape[1 + axis] - 1) * used["stride"][axis]
        + (window.kernel[axis] - 1) * used["dilation"][axis]
        + 1
        for axis in range(2)
    ]
    batch, height, width, depth = data.shape
    if batch * extents[0] * extents[1] * depth > _MOST_VALUES:
        return None
    rows, columns = np.ix_(*(np.arange(n) - before for n, before in zip(extents, used["pad"], strict=True)))
    reads = (
        (rows >= 0)
        & (rows < height)
        & ((columns >= 0) | ("left" in fill))
        & ((columns < width) | ("right" in fill))
    )
    if fill == "edge":
        rows, columns, reads = rows.clip(0, height - 1), columns.clip(0, width - 1), np.array(True)
    pixels = np.arange(batch)[:, None, None] * height * width + rows * width + columns
    reads = reads & (pixels >= 0) & (pixels < batch * height * width)
    nothing = getattr(operator, "pad_value", zero_point_of(computation, INPUT))
    if isinstance(operator, ops.MaxPool2d) and fill != "zero point":
        nothing = computation.inputs[INPUT].dtype.range[0]
    read = data.reshape(-1, depth).take(pixels, 0, mode="clip")
    padded = np.where(reads[..., None], read, np.array(0 if fill == "zero" else nothing, data.dtype))
    attributes = {"stride": used["stride"], "pad": (0,) * 4} | (
        {} if is_pool else {"dilation": used["dilation"]}
    )
    return _with_attributes(with_operand(computation, INPUT, padded), **attributes)


def _bias_faults() -> Iterator[Fault]:
    def fault(text: str, change: Change) -> Fault:
        def sums(trial: Trial) -> np.ndarray | None:
            computation = trial.computation
            if (
                not multiplies(computation)
                or len(computation.inputs) <= BIAS
                or computation.operation.keeps_sums
            ):
                return None
            bias = widen(computation.inputs[BIAS].values)
            return np.asarray(widen(trial.sums) + (change(bias) - bias))

        return in_sums(text, sums)

    yield fault("the bias is left out", np.zeros_like)
    yield fault("the bias is added twice", lambda bias: 2 * bias)
    yield fault("the bias is subtracted", np.negative)
    for which, change in channel_mixups().items():
        yield fault(f"a channel takes the bias of {which}", change)
    for bits in range(4, 48):
        yield fault(f"the bias wraps at {bits} bits", partial(wrap, bits=bits))
        yield fault(
            f"the bias is zero-extended from {bits} bits", partial(as_register, bits=bits, is_unsigned=True)
        )


def _narrow_products(bits: int, overflow: Overflow, trial: Trial) -> np.ndarray | None:
    computation = trial.computation
    operator = computation.operator
    if not multiplies(computation) or not isinstance(operator, Convolution):
        return None
    data, weights = (widen(computation.inputs[at].values, zero_point_of(computation, at)) for at in range(2))
    is_depthwise = isinstance(operator, ops.DepthwiseConv2d)
    products = weights.size * trial.sums.size // trial.sums.shape[-1]
    if int(np.abs(data).max()) * int(np.abs(weights).max()) < 1 << bits - 1 or products > _MOST_VALUES:
        return None
    sums = widen(trial.sums)
    for tap in operator.window(weights.shape).taps(data.shape[1:-1]):
        read = data[tap.source]
        exact = (
            read[..., None] * weights[tap.position]
            if is_depthwise
            else read[..., None, :] * weights[:, *tap.position]
        )
        lost = narrow(exact, bits, overflow)[0] - exact
        sums[tap.result] += lost.reshape(sums[tap.result].shape) if is_depthwise else lost.sum(-1)
    return sums


def _uncleared(trial: Trial, lanes: int) -> np.ndarray | None:
    if not multiplies(trial.computation):
        return None
    return widen(trial.sums).reshape(-1, lanes).cumsum(0).reshape(trial.sums.shape)


def _without_carried(trial: Trial) -> np.ndarray | None:
    carried = trial.computation.partial_sums
    return None if carried is None else np.asarray(widen(trial.sums) - carried)
