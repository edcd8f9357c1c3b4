"""The bins of a target: crosses of coverpoints, each with what in the target rules it out, if anything.

A bin is unreachable only by an argument from the target's fields. One that is merely hard stays empty.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from npu_sim.compiler.placement import Placement, has_operator
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.fixedpoint.datapath import MAIN_ENGINE
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir.passes.fusion import fuse
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.points import KINDS, SIDES, SUM_WIDTHS, channel_classes, lanes_of, points_of
from npu_sim.vectors.coverage.record import BinCount, Coverage
from npu_sim.vectors.coverage.stage_bins import Values, stage_crosses
from npu_sim.vectors.coverage.step_points import Point
from npu_sim.vectors.random_layers.spec import POOLS, SLIDING, WEIGHTED, Kind, LayerSpec
from npu_sim.vectors.recording import Case

INTEGER_ROUNDINGS = tuple(str(each) for each in Rounding if not each.uses_floats)
_CONVOLUTIONS: tuple[Kind, ...] = ("conv", "depthwise")
_ENDS, _SIGNS = ("least", "greatest"), ("negative", "positive")
_LEAST_REACH = {
    "kernel": {"1x1": (1, 1), "row": (1, 2), "column": (2, 1), "square": (2, 2), "oblong": (2, 3)},
    "dilation": {"none": (1, 1), "rows": (3, 1), "columns": (1, 3), "both": (3, 3)},
}
_LEAST_STRIDE = {"1": 1, "2": 2, "3 or more": 3, "unequal": 2}
_LONGEST_STRIDE_TRIED = 16


@dataclass(frozen=True)
class Bin:
    group: str
    points: tuple[Point, ...]
    kinds: tuple[Kind, ...] | None
    """Only cases of these kinds count; None for any."""
    unreachable: str | None

    @property
    def name(self) -> str:
        return ", ".join(f"{point} = {value}" for point, value in self.points)


class Collector:
    """Counts cases into a target's bins."""

    def __init__(self, target: Target) -> None:
        self.target, self.bins = target, list(_Plan(target).bins())
        self.hits = [0] * len(self.bins)

    def add(self, case: Case) -> None:
        found = points_of(case, self.target)
        kind = dict(found[0]).get("kind")
        for at, each in enumerate(self.bins):
            if each.kinds is None or kind in each.kinds:
                self.hits[at] += any(points.issuperset(each.points) for points in found)

    def coverage(self, run: str) -> Coverage:
        target = self.target
        meaning = repr((target.datapath, target.support.model_dump(), lanes_of(target)))
        return Coverage(
            target=target.name,
            fingerprint=f"{zlib.crc32(meaning.encode()):08x}",
            runs=[run],
            bins=[
                BinCount(group=each.group, name=each.name, hits=hits, unreachable=each.unreachable)
                for each, hits in zip(self.bins, self.hits, strict=True)
            ],
        )


def array_has_stages(target: Target) -> bool:
    """Whether convolutions are bare sums that stream into stages."""
    return any(target.datapath.stream_from(MAIN_ENGINE))


def kinds_of(target: Target) -> dict[Kind, str | None]:
    """The kinds of layer that there are bins for, each with the reason why the target has none, if so."""
    has_stages, kinds = target.datapath.has_stages, dict[Kind, str | None]()
    for kind in get_args(Kind):
        if (kind in ("conv", "sum") and array_has_stages(target)) or kind == "steps":
            kinds[kind] = None
        elif kind != "sum":
            reason = _missing(kind, target)
            # Stages restate such a layer, so it shows as the stages that it uses.
            if not (has_stages and reason):
                kinds[kind] = reason
    return kinds


def _missing(kind: Kind, target: Target) -> str | None:
    name = KINDS[kind].name
    if not has_operator(target.support, name):
        return f"support.operators has no {name}"
    probe = LayerSpec(kind=kind, dtype="int32" if kind == "add" else "int8", shape=(1, 1, 1, 1), input=(0,))
    (unit,) = fuse(probe.model(target).graph)
    return None if Placement(target, {}).engine_of(unit) else f"no engine runs {name}"


class _Plan:
    def __init__(self, target: Target) -> None:
        self._target, self._support, self._kinds = target, target.support, kinds_of(target)
        self._is_staged = array_has_stages(target)
        floats = [name for name in ("fp16", "fp32") if name in target.support.types]
        self._integers = {
            name: None if name in target.support.types else f"support.types has no {name}"
            for name in ("int8", "int16")
        }
        self._types = self._integers | dict.fromkeys(floats)

    def bins(self) -> Iterator[Bin]:
        yield from self._shapes()
        yield from self._operands()
        yield from self._sums()
        yield from self._tiles()
        if not self._is_staged:
            yield from self._output_steps()
        for group, points in stage_crosses(self._target):
            yield from self._cross(group, None, points)

    def _cross(self, group: str, kinds: Sequence[Kind] | None, points: Mapping[str, Values]) -> Iterator[Bin]:
        """A point "kind" makes a bin for each of `kinds`; without it, they share one."""
        known = tuple(kind for kind in kinds or () if kind in self._kinds)
        if kinds is not None and not known:
            return
        points = {name: known if name == "kind" else values for name, values in points.items()}
        reasons = {
            name: each if isinstance(each, Mapping) else dict.fromkeys(each) for name, each in points.items()
        }
        for values in itertools.product(*reasons.values()):
            chosen = dict(zip(points, values, strict=True))
            own = tuple(kind for kind in known if chosen.get("kind", kind) == kind)
            by_kind = [self._kinds[kind] or self._beyond_limits(kind, chosen) for kind in own]
            reason = _first(reasons[name][value] for name, value in chosen.items())
            reason = reason or (by_kind[0] if by_kind and all(by_kind) else None)
            yield Bin(group, tuple(chosen.items()), own or None, reason)

    def _beyond_limits(self, kind: Kind, chosen: Mapping[str, str]) -> str | None:
        """A tile's window and channels are at most its layer's, which `Placement` holds to these limits."""
        if kind not in (*WEIGHTED, *POOLS):
            return None
        needs = {"max_stride": _LEAST_STRIDE.get(chosen.get("stride", ""), 1)}
        sides = zip(("input_channels", "output_channels"), lanes_of(self._target), strict=True)
        needs["max_extent"] = max(channel_classes(lanes).get(chosen.get(at, ""), 1) for at, lanes in sides)
        if kind in WEIGHTED:
            reaches = [least.get(chosen.get(at, ""), (1, 1)) for at, least in _LEAST_REACH.items()]
            rows, columns = map(max, zip(*reaches, strict=True))
            needs |= {"max_kernel_height": rows, "max_kernel_elements": rows * columns}
        for field, least in needs.items():
            if (limit := getattr(self._support, field)) and least > limit:
                return f"support.{field} is {limit}"
        return None

    def _shapes(self) -> Iterator[Bin]:
        windowed, limit = (*WEIGHTED, *POOLS), self._support.max_stride or 0
        strides = [*_LEAST_STRIDE, *["the limit"] * (3 < limit <= _LONGEST_STRIDE_TRIED)]
        dilations, (taken, made) = _LEAST_REACH["dilation"], map(channel_classes, lanes_of(self._target))
        typed = [kind for kind in self._kinds if kind not in ("sum", "steps")]
        yield from self._cross("operators", typed, {"kind": (), "type": self._types})
        yield from self._cross("operators", ["steps"], {"kind": (), "type": self._integers})
        yield from self._cross("operators", windowed, {"kind": (), "batch": ["several"]})
        yield from self._cross("windows", windowed, {"kind": (), "kernel": list(_LEAST_REACH["kernel"])})
        yield from self._cross("windows", windowed, {"kind": (), "stride": strides})
        yield from self._cross("windows", SLIDING, {"kind": (), "padding": ["none", *SIDES]})
        yield from self._cross("windows", _CONVOLUTIONS, {"kind": (), "padding": ["a whole window"]})
        yield from self._cross("windows", _CONVOLUTIONS, {"kind": (), "dilation": list(dilations)})
        yield from self._cross("windows", ["transposed"], {"edges": ["cropped", "extended"]})
        yield from self._cross(
            "windows", _CONVOLUTIONS, {"stride": ["2", "unequal"], "dilation": ["rows", "columns"]}
        )
        yield from self._cross("windows", _CONVOLUTIONS, {"stride": ["2"], "padding": SIDES})
        yield from self._cross("windows", _CONVOLUTIONS, {"dilation": ["both"], "padding": SIDES})
        yield from self._cross(
            "channels", ["conv", "transposed"], {"kind": (), "input_channels": list(taken)}
        )
        yield from self._cross("channels", windowed, {"kind": (), "output_channels": list(made)})
        ragged = [[name for name in each if name.startswith("one")] for each in (taken, made)]
        yield from self._cross(
            "channels", ["conv"], {"input_channels": ragged[0], "output_channels": ragged[1]}
        )
        yield from self._cross("channels", ["depthwise"], {"depth_multiplier": ["1", "several"]})

    def _operands(self) -> Iterator[Bin]:
        zero_points, products = ["0", *_ENDS, "other"], ["least x least", "greatest x least"]
        if self._is_staged or "int8" in self._support.types:
            yield from self._cross("operands", _CONVOLUTIONS, {"input_zp": zero_points[1:], "padding": SIDES})
        if not self._is_staged and "int8" in self._support.types:
            every: list[Kind] = [*WEIGHTED, "matmul"]
            yield from self._cross("operands", every, {"input_zp": zero_points, "input": _ENDS})
            yield from self._cross("operands", every, {"weight_zp": zero_points, "weight": _ENDS})
            yield from self._cross("operands", ["average_pool"], {"kind": (), "input_zp": zero_points})
        for point, values in (("input", _ENDS), ("weight", _ENDS), ("product", products)):
            crossed: dict[str, Values] = {"kind": (), "type": self._integers, point: values}
            yield from self._cross("operands", [*WEIGHTED, "matmul"], crossed)
        if has_int4_weights(self._target):
            yield from self._cross("operands", _CONVOLUTIONS, {"weight_type": ["int4"], "weight": _ENDS})

    def _sums(self) -> Iterator[Bin]:
        whole = self._target.datapath
        engines = [whole.of_engine(whole.engine_for(KINDS[kind].name, "mac_array")) for kind in WEIGHTED]
        datapath = whole if self._is_staged else max(engines, key=lambda each: each.accumulator_bits)
        bits = datapath.accumulator_bits

        def widths(held: int, why: str) -> dict[str, str | None]:
            over = {f"{s}, over {w} bits": why if w >= held else None for w in SUM_WIDTHS for s in _SIGNS}
            return over | {f"{sign}, every bit": None for sign in _SIGNS}

        narrow = f"datapath.accumulator_bits is {bits}"
        overflows: dict[str, str | None] = dict.fromkeys(["overflows down", "overflows up"])
        if self._is_staged:
            on_the_way = dict.fromkeys(["saturates on the way"] * datapath.saturates_each_addition)
            yield from self._cross(
                "sums", ["conv", "sum"], {"sum": widths(bits, narrow) | overflows | on_the_way}
            )
            return
        for name, own in (("int8", 32), ("int16", 48)):
            values = widths(min(bits, own), narrow if bits < own else f"a sum of {name} has {own} bits")
            # A sum that leaves its own type is unpredictable, unless the datapath saturates it.
            values |= overflows if bits < own or datapath.overflow == Overflow.SATURATE else {}
            yield from self._cross("sums", WEIGHTED, {"type": {name: self._integers[name]}, "sum": values})

    def _tiles(self) -> Iterator[Bin]:
        target = self._target
        for axis in ("rows", "columns", "channels"):
            yield from self._cross(
                "tiles", ["conv"], {f"tile_of_{axis}": ["first", "inner", "last", "remainder"]}
            )
        yield from self._cross("tiles", ["depthwise", *POOLS], {"kind": (), "cut": ["rows"]})
        for point, values in (("stride", ["2"]), ("dilation", ["rows"]), ("padding", SIDES)):
            yield from self._cross("tiles", _CONVOLUTIONS, {"cut": ["rows"], point: values})
        reason: str | None = None if target.support.kept_sums else "support.kept_sums is 0"
        sums: Values = dict.fromkeys(["kept", "both", "resumed"], reason)
        yield from self._cross("tiles", ["conv"], {"partial_sums": sums})

    def _output_steps(self) -> Iterator[Bin]:
        datapath, support = self._target.datapath, self._support

        def of(operator: str, values: Values) -> Values:
            reason = f"support.operators has no {operator}"
            return values if has_operator(support, operator) else dict.fromkeys(values, reason)

        def rescale(**points: Values) -> Iterator[Bin]:
            named = {f"rescale.{name}": of("RESCALE", values) for name, values in points.items()}
            return self._cross("rescale", None, named)

        engines = [each.datapath for each in datapath.engines] or [datapath]
        fixed = {str(each.rounding) for each in engines}
        rules = {
            rule: None if fixed & {rule, "model"} else f"datapath.rounding is {datapath.rounding}"
            for rule in dict.fromkeys([*INTEGER_ROUNDINGS, *sorted(fixed - {"model"})])
        }
        narrow = [name for name in ("int8", "int16") if name in support.types]
        yield from rescale(rounding=rules, tie=_SIGNS)
        yield from rescale(rounding={"double": rules["double"]}, rounds_twice=_SIGNS)
        yield from rescale(type=narrow, saturation=["low", "high", "one below", "one above"])
        yield from rescale(type=[name for name in ("uint8", "int32") if name in support.types])
        yield from rescale(factors=["one", "for each channel"])
        yield from rescale(multiplier=["0", "power of two", "odd", "largest"])
        shifts = ["left"] * (datapath.multiplier_bits < 30) + ["under 16", "31", "32", "over 47", "62"]
        yield from rescale(shift=shifts)
        if "int8" in support.types:
            yield from rescale(output_zp=["0", *_ENDS, "other"], saturation=["low", "high"])
            yield from rescale(input_zp=["other"])
        yield from self._cross("activations", None, {"clamp": of("CLAMP", ["low", "high", "passes"])})
        tables = of("TABLE", ["int8", "int16"])
        yield from self._cross("activations", None, {"table.type": tables, "table.index": ["first", "last"]})
        slopes = of("TABLE", ["on an entry", "rising", "falling"])
        yield from self._cross("activations", None, {"table.interpolation": slopes})


def has_int4_weights(target: Target) -> bool:
    types = target.support.types
    return "int8" in types and ("int4" in types or target.npu.array.int4_speedup > 1)


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
