"""The two formats in which weights are compressed.

The standard format is a run of slices. Each has a header, perhaps a palette, and then Golomb-Rice
codes for palette indices and for the runs of zeros between them. The codes come in rounds of up to
12 symbols: a round's unary quotients are followed by the remainders of the round before.
"""

import numba
import numpy as np

from npu_sim.ir import require

_NO_ZERO_RUNS, _END, _UNCOMPRESSED = 6, 7, 7
_LONGEST_SLICE = 1 << 15
_ROUND = 12
_FAST_HEADER_BYTES = 32


def decode_standard(data: bytes, count: int) -> np.ndarray:
    """The first `count` weights of a stream."""
    weights = np.zeros(count, np.int16)
    # Two more bytes let the last field be read like any other.
    made, position, problem = _decode_slices(np.frombuffer(data + bytes(2), np.uint8), weights)
    require(not problem, f"the weights are damaged at byte {min(position // 8, len(data))} of {len(data)}")
    require(made >= count, f"the weight stream holds {made} weights, but {count} are needed")
    return weights


def decode_fast(data: bytes, count: int) -> np.ndarray:
    """The U85's fast format: a header, then bytes or else indices of 2 or 4 bits into 16 values."""
    header = int.from_bytes(data[:_FAST_HEADER_BYTES], "little")
    bits = 2 if header & 2 else 8 if header & 1 else 4
    held = max(len(data) - _FAST_HEADER_BYTES, 0) * 8 // bits
    require(held >= count, f"the weight stream holds {held} weights, but {count} are needed")
    codes = np.frombuffer(data, np.uint8, offset=_FAST_HEADER_BYTES)
    if bits == 8:
        offset = np.uint8(header >> 104 & 0xFF).view(np.int8)
        return codes[:count].view(np.int8).astype(np.int16) - offset
    values = np.array([_unfold(header >> 112 + 9 * entry & 0x1FF) for entry in range(16)], np.int16)
    return values[(codes[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1).ravel()[:count]]


@numba.extending.register_jitable
def _unfold(code: int) -> int:
    """The sign is the lowest bit."""
    return -(code >> 1) if code & 1 else code >> 1


@numba.extending.register_jitable
def _take(data: np.ndarray, position: int, bits: int) -> tuple[int, int]:
    """A field of up to 16 bits, and the position after it. Beyond the end there are zeros."""
    at = position >> 3
    if at + 2 >= len(data):
        return 0, position + bits
    window = np.int64(data[at]) | np.int64(data[at + 1]) << 8 | np.int64(data[at + 2]) << 16
    return window >> (position & 7) & (1 << bits) - 1, position + bits  # type: ignore[return-value]


@numba.njit(cache=True, nogil=True)
def _decode_slices(data: np.ndarray, weights: np.ndarray) -> tuple[int, int, bool]:
    """Fills the zeroed `weights`. Gives how many there were, the bit reached, and whether it is damaged."""
    end = 8 * (len(data) - 2)
    indices = np.zeros(_LONGEST_SLICE + 2 * _ROUND, np.int64)
    runs = np.zeros(_LONGEST_SLICE + 2 * _ROUND, np.int64)
    palette = np.zeros(32, np.int64)
    made = position = direct_offset = palette_size = palette_bits = 0
    while position < end and made < len(weights):
        run_bits, position = _take(data, position, 3)
        if run_bits == _END:
            position, palette_bits = (position + 7) & ~7, 0
            continue
        count, position = _take(data, position, 15)
        index_bits, position = _take(data, position, 3)
        truncated, position = _take(data, position, 1)
        new_palette, position = _take(data, position, 1)
        if new_palette:
            direct_offset, position = _take(data, position, 5)
            palette_size, position = _take(data, position, 5)
            palette_bits, position = _take(data, position, 3)
            palette_size += palette_size > 0
            palette_bits += 2
            for entry in range(palette_size):
                palette[entry], position = _take(data, position, palette_bits)
        if palette_bits == 0 or 3 < run_bits < _NO_ZERO_RUNS or index_bits == 6:
            return made, position, True
        plain = index_bits == _UNCOMPRESSED
        if plain:
            index_bits = int(np.ceil(np.log2(palette_size))) if palette_size else palette_bits
        count += 1
        # A slice with a new palette also says how many zeros come before its first weight.
        run_count = 0 if run_bits == _NO_ZERO_RUNS else count + new_palette
        position = _read_codes(
            data, position, indices, count, index_bits, plain, truncated, runs, run_count, run_bits
        )
        if position > end:
            return made, position, True
        if run_count > count:
            made += runs[0]
        for symbol in range(count):
            index = indices[symbol]
            if index >= 512:
                return made, position, True
            if made < len(weights):
                code = palette[index] if index < palette_size else index - palette_size + direct_offset
                weights[made] = _unfold(code)
            made += 1 + (runs[symbol + new_palette] if run_count else 0)
    return made, position, False


@numba.extending.register_jitable
def _read_codes(
    data: np.ndarray,
    position: int,
    indices: np.ndarray,
    count: int,
    index_bits: int,
    plain: bool,
    truncated: int,
    runs: np.ndarray,
    run_count: int,
    run_bits: int,
) -> int:
    """Fills `indices` and `runs` for one slice, and gives the position after it."""
    slots = 8 if plain and index_bits > 5 else _ROUND
    run_slots = _ROUND if run_bits < 3 else 8
    # How many symbols have their quotient, and how many their remainder too.
    begun = done = runs_begun = runs_done = 0
    quotient = run_quotient = 0
    while (done < count or runs_done < run_count) and position <= 8 * len(data):
        due, runs_due = min(begun, count), min(runs_begun, run_count)
        # Neither kind of symbol may run far ahead of the other.
        more_indices = begun < count and (run_count == 0 or begun - runs_begun < 8)
        more_runs = runs_begun < run_count and begun >= runs_begun
        first_bits = 0
        if more_indices and not plain:
            first_bits, position = _take(data, position, _ROUND)
        if more_runs:
            unary, position = _take(data, position, run_slots)
            for slot in range(run_slots):
                if unary >> slot & 1:
                    run_quotient += 1
                else:
                    runs[runs_begun], run_quotient = run_quotient, 0
                    runs_begun += 1
        if more_indices:
            # A slot adds 0, 1 or 2 to the quotient; only after a 2 does the symbol go on.
            for slot in range(slots):
                second, position = _take(data, position, first_bits >> slot & 1)
                quotient += (first_bits >> slot & 1) + second
                if truncated or not second:
                    indices[begun], quotient = quotient, 0
                    begun += 1
        position = _add_remainders(data, position, indices, done, due, index_bits)
        position = _add_remainders(data, position, runs, runs_done, runs_due, run_bits)
        done, runs_done = due, runs_due
    return position


@numba.extending.register_jitable
def _add_remainders(
    data: np.ndarray, position: int, codes: np.ndarray, first: int, end: int, bits: int
) -> int:
    for symbol in range(first, end):
        remainder, position = _take(data, position, bits)
        codes[symbol] = codes[symbol] << bits | remainder
    return position
