"""Finds what all the wrong values have in common, where chance is an unlikely reason for that."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npu_sim.check.mismatch.evidence import Evidence, Observation, log2_choose, mask_of
from npu_sim.check.mismatch.regions import Locus, regions, tile_regions, traits_of

_SIGNIFICANT_BITS = 18
"""Some 2**8 patterns are tried, so one with a chance of 2**-18 is false once in 1,000."""
_MOST_REGIONS = 2
_UNWRITTEN = 0xA5


@dataclass(frozen=True)
class Pattern:
    """A statement that is true of every wrong value."""

    text: str
    log10_chance: float
    """Of errors that fall at random doing the same."""


def find_patterns(evidence: Evidence) -> list[Pattern]:
    found = [*_in_regions(evidence), *_best(_of_values(evidence)), *_best(_of_layers(evidence))]
    return [replace(each, log10_chance=round(float(each.log10_chance), 1)) for each in found]


def _best(scored: Iterator[tuple[str, float]]) -> list[Pattern]:
    text, bits = max(scored, key=lambda pair: pair[1], default=("", 0))
    return [Pattern(text, -bits * math.log10(2))] if bits >= _SIGNIFICANT_BITS else []


def _in_regions(evidence: Evidence) -> Iterator[Pattern]:
    """The region that tells most, and then one that is still significant within it.

    The chance is that of scattering each tensor's errors over it, or for tiles each layer's.
    """
    wrong, layers = evidence.wrong, dict[Hashable, list[Observation]]()
    for each in evidence.observations:
        layers.setdefault((each.layer, each.name), []).append(each)
    alone, tiled = (
        [[each] for each in wrong],
        [same for same in layers.values() if any(e.count for e in same)],
    )
    tried = [(each, alone) for each in regions(wrong)] + [
        (each, tiled) for each in tile_regions(wrong, tiled)
    ]
    holding = {region.text: (region, groups) for region, groups in tried if all(map(region.holds, wrong))}
    chosen: list[Locus] = []
    while len(chosen) < _MOST_REGIONS:
        scored = ((text, _surprise(region, groups, chosen)) for text, (region, groups) in holding.items())
        if not (best := _best(scored)):
            return
        chosen.append(holding.pop(best[0].text)[0])
        yield replace(best[0], text=f"only {best[0].text}")


def _surprise(region: Locus, groups: Sequence[Sequence[Observation]], known: Sequence[Locus]) -> float:
    bits = 0.0
    for group in groups:
        places = inside = 0
        for seen in group:
            possible = np.ones(seen.wrong.shape, bool)
            for each in known:
                possible &= each.of(seen)
            places += np.count_nonzero(possible)
            inside += np.count_nonzero(possible & region.of(seen))
        count = sum(each.count for each in group)
        bits += log2_choose(places, count) - log2_choose(inside, count)
    return bits


def _of_layers(evidence: Evidence) -> Iterator[tuple[str, float]]:
    """Noise may pick layers evenly or by their size, so the likelier of the two counts."""
    traits, sizes = dict[Hashable, set[str]](), dict[Hashable, int]()
    for each in evidence.observations:
        if each.trial:
            traits.setdefault(each.layer, set()).update(traits_of(each.trial))
            sizes[each.layer] = sizes.get(each.layer, 0) + each.expected.size
    wrong = {each.layer for each in evidence.wrong}
    for trait in sorted(set.intersection(*(traits.get(each, set()) for each in wrong))):
        having = [layer for layer in traits if trait in traits[layer]]
        share = max(len(having) / len(traits), sum(map(sizes.__getitem__, having)) / sum(sizes.values()))
        yield f"only layers {trait} ({len(wrong):,} of the {len(having):,})", -len(wrong) * math.log2(share)


def _of_values(evidence: Evidence) -> Iterator[tuple[str, float]]:
    wrong = evidence.wrong
    if any(each.has_unknowns for each in wrong):
        return
    surprise = np.concatenate([each.value_surprise for each in wrong])
    # The first wrong value only chooses the bit or the constant.
    repeated = float(surprise.sum() - surprise.max())
    found = np.concatenate([each.found[each.wrong] for each in wrong])
    flips = np.concatenate([(e.found ^ e.expected)[e.wrong] & mask_of(e.dtype.bits) for e in wrong])
    if (flips == flips[0]).all() and int(flips[0]).bit_count() == 1:
        bit = int(flips[0]).bit_length() - 1
        levels = np.unique(found >> bit & 1)
        yield f"only bit {bit}" + f", which is stuck at {levels[0]} there" * (len(levels) == 1), repeated
    if (found == found[0]).all():
        remark = ", as in memory that nothing has written" * (int(found[0]) & 255 == _UNWRITTEN)
        yield f"every wrong value is {found[0]}{remark}", repeated
    for text, source in _stale_sources(evidence):
        pairs = [(each, *source(each)) for each in wrong]
        is_stale = all(
            (values == each.found.ravel())[has & each.wrong.ravel()].all() for each, values, has in pairs
        )
        sourced = [(each, has[each.wrong.ravel()]) for each, _, has in pairs]
        if is_stale and 2 * sum(int(has.sum()) for _, has in sourced) > len(found):
            bits = sum(sum(each.distinct_surprise(has)) for each, has in sourced)
            yield f"stale data: every wrong value is {text}", bits


_Source = Callable[[Observation], tuple[np.ndarray, np.ndarray]]
"""For each element, an earlier value that may stand in its place, and whether there is one."""


def _stale_sources(evidence: Evidence) -> Iterator[tuple[str, _Source]]:
    def taken(values: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values.ravel().take(places, mode="clip"), (places >= 0) & (places < values.size)

    def lagging(lag: Callable[[Observation], int], seen: Observation) -> tuple[np.ndarray, np.ndarray]:
        return taken(seen.expected, np.arange(seen.expected.size) - lag(seen))

    def held(seen: Observation) -> tuple[np.ndarray, np.ndarray]:
        places = np.where(seen.wrong.ravel(), -1, np.arange(seen.expected.size))
        return taken(seen.expected, np.maximum.accumulate(places))

    def from_earlier(key: Callable[[Observation], Hashable], back: int) -> _Source:
        series, earlier = dict[Hashable, list[Observation]](), {}
        for each in evidence.observations:
            same = series.setdefault(key(each), [])
            earlier[each] = same[-back] if len(same) >= back else None
            same.append(each)

        def source(seen: Observation) -> tuple[np.ndarray, np.ndarray]:
            places, before = np.arange(seen.expected.size), earlier[seen]
            return taken(before.expected, places) if before else taken(seen.expected, -1 - places)

        return source

    for lag in (1, 2, 3, 4, 8, 16, 32, 64):
        yield f"that of {lag} place{'s' * (lag > 1)} before", partial(lagging, partial(lambda n, _: n, lag))
    yield "the last right one before it", held
    yield "that of the position before", partial(lagging, lambda seen: seen.expected.shape[-1])
    yield "that of the row before", partial(lagging, lambda seen: math.prod(seen.expected.shape[-2:]))
    yield "that of the same place in the dump before", from_earlier(lambda seen: seen.name, 1)
    yield "that of the same place two dumps before", from_earlier(lambda seen: seen.name, 2)
    yield "that of the sample before", from_earlier(lambda e: (e.name, e.source.partition("/")[2]), 1)
