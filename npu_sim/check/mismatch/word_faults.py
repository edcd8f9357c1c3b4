"""Faults on the way out: right values whose bits, bytes or places are damaged. They need no operation."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from npu_sim.check.mismatch.evidence import Observation
from npu_sim.check.mismatch.fault import Fault, as_register, in_sums, stuck
from npu_sim.ir.ops.sums import widen

WordChange = Callable[[Observation], np.ndarray | None]


def word_faults(wrong: list[Observation]) -> Iterator[Fault]:
    """Each is of one of the tensors that are wrong or, where a design has steps, of the sums before them."""
    for name in dict.fromkeys(each.name for each in wrong):
        same = [each for each in wrong if each.name == name]
        for text, change, fitted in _changes(max(each.dtype.bits for each in same), same[0]):
            yield Fault(text.replace("{}", f"'{name}'"), partial(_replay, name, change), fitted=fitted)
    if all(each.name != "accumulator" for each in wrong):
        for bit, level in itertools.product(range(48), (0, 1)):
            yield in_sums(
                f"bit {bit} of the accumulator is stuck at {level}",
                partial(lambda at, to, trial: stuck(widen(trial.sums), at, to), bit, level),
            )


def _replay(name: str, change: WordChange, seen: Observation) -> np.ndarray | None:
    if seen.name != name or (changed := change(seen)) is None:
        return None
    return as_register(changed, seen.dtype.bits, seen.dtype.is_unsigned)


def _changes(bits: int, first: Observation) -> Iterator[tuple[str, WordChange, int]]:
    for bit in range(min(bits, 63)):
        for level in (0, 1):
            yield f"bit {bit} of {{}} is stuck at {level}", partial(_stuck, bit, level), 0
        yield f"bit {bit} of {{}} is inverted", partial(lambda at, seen: seen.expected ^ 1 << at, bit), 0
    for low, high in itertools.combinations(range(min(bits, 63)), 2):
        if high < 16 or high == low + 1:
            yield f"bits {low} and {high} of {{}} are swapped", partial(_swapped_bits, low, high), 0
    yield "the bytes of each word of {} are in reverse order", partial(_reversed_fields, 8, None), 0
    yield "the bits of each word of {} are in reverse order", partial(_reversed_fields, 1, None), 0
    yield "the halves of each byte of {} are swapped", partial(_reversed_fields, 4, 8), 0
    if bits > 16:
        yield "the two low bytes of each word of {} are swapped", _low_bytes_swapped, 0
        yield "the bytes of each 16 bits of {} are swapped", partial(_reversed_fields, 8, 16), 0
        yield (
            "the 16-bit parts of each word of {} are in reverse order",
            partial(_reversed_fields, 16, None),
            0,
        )
    for count in (2, 4, 8, 16):
        unit = "bytes" if bits == 8 else "values"
        yield (
            f"each {count} {unit} of {{}} are swapped end for end",
            partial(_reversed_groups, count, False),
            0,
        )
        yield (
            f"each {count} channels of {{}} are swapped end for end",
            partial(_reversed_groups, count, True),
            0,
        )
    for lag in range(1, 5):
        places = f"{lag} place{'s' * (lag > 1)}"
        yield f"the values of {{}} come {places} late, so each is stale", partial(_moved, lag), lag
        yield f"the values of {{}} come {places} early", partial(_moved, -lag), lag
    yield "{} is written with its channels first", partial(_transposed, -1, 1), 0
    yield "{} is written with rows and columns swapped", partial(_transposed, 2, 1), 0
    yield "{} is negated", lambda seen: -seen.expected, 0
    error = int(as_register((first.found - first.expected)[first.wrong], first.dtype.bits)[0])
    yield f"every value of {{}} is off by {error:+}", lambda seen: seen.expected + error, 1


def _stuck(bit: int, level: int, seen: Observation) -> np.ndarray:
    return stuck(seen.expected, bit, level)


def _swapped_bits(low: int, high: int, seen: Observation) -> np.ndarray:
    differ = (seen.expected >> low ^ seen.expected >> high) & 1
    return np.asarray(seen.expected ^ (differ << low | differ << high))


def _reversed_fields(size: int, group: int | None, seen: Observation) -> np.ndarray | None:
    group = group or seen.dtype.bits
    if seen.dtype.bits % group or group % size:
        return None
    result = np.zeros_like(seen.expected)
    for start in range(0, seen.dtype.bits, size):
        to = start // group * group + group - size - start % group
        result |= (seen.expected >> start & (1 << size) - 1) << to
    return result


def _low_bytes_swapped(seen: Observation) -> np.ndarray | None:
    values = seen.expected
    return values & ~0xFFFF | (values & 255) << 8 | values >> 8 & 255 if seen.dtype.bits >= 16 else None


def _reversed_groups(count: int, by_channel: bool, seen: Observation) -> np.ndarray:
    """A last, partial group stays as it is."""
    rows = seen.expected.reshape(-1, seen.expected.shape[-1] if by_channel else seen.expected.size)
    whole = rows.shape[1] // count * count
    result = rows.copy()
    result[:, :whole] = rows[:, np.arange(whole) ^ count - 1]
    return result


def _moved(lag: int, seen: Observation) -> np.ndarray:
    """Nothing says what fills the gap, so it is taken from the dump."""
    ours, result = seen.expected.ravel(), seen.found.flatten()
    if lag > 0:
        result[lag:] = ours[:-lag]
    else:
        result[:lag] = ours[-lag:]
    return result


def _transposed(axis: int, to: int, seen: Observation) -> np.ndarray | None:
    return np.moveaxis(seen.expected, axis, to).ravel() if seen.expected.ndim > 2 else None
