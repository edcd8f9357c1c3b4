"""Draws layers one at a time, each aimed at bins that are still empty."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from npu_sim.emulator import Emulator
from npu_sim.errors import DoesNotFitError, InputError, ModelError
from npu_sim.fixedpoint.accumulator import Overflow
from npu_sim.ir import Context, DType, Graph, Node
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.ir.ops.pooling import Pool
from npu_sim.machine.program import Compute, HostCall
from npu_sim.model import Model
from npu_sim.target.schema import Target
from npu_sim.vectors.coverage.bins import Bin, Collector, array_has_stages, kinds_of
from npu_sim.vectors.coverage.points import tile_points
from npu_sim.vectors.coverage.step_points import stage_prefix
from npu_sim.vectors.random_layers.constraints import LayerConstraints
from npu_sim.vectors.random_layers.cores import draw_core
from npu_sim.vectors.random_layers.dice import Dice, RejectedDrawError
from npu_sim.vectors.random_layers.spec import POOLS, Kind, LayerSpec, dtype_named, planned_in
from npu_sim.vectors.random_layers.stages import StageDrawer, streams_of
from npu_sim.vectors.random_layers.steps import StepDrawer

_DRAWS, _AIMED_DRAWS, _BINS_AT_ONCE = 400, 6, 10
_LIKELIHOODS: dict[Kind, int] = {"conv": 8, "depthwise": 3, "steps": 2}
_TILE_POINTS = ("cut", "tile_of_", "partial_sums")
_NEEDS_INT8 = ("input_zp", "weight_zp", "weight_type", "rescale.input_zp", "rescale.rounds_twice")
_SRAM_STEP = 0.78


class LayerGenerator:
    """The caller counts each layer's cases into `collector` before it asks for the next.

    `earlier` has the hits of other runs, by the bin's name.
    """

    def __init__(
        self, collector: Collector, limits: LayerConstraints, seed: int, earlier: Mapping[str, int]
    ) -> None:
        self._collector, self._target, self._limits, self._seed = collector, collector.target, limits, seed
        self._earlier = [earlier.get(each.name, 0) for each in collector.bins]
        self._tried = Counter[int]()
        self._types = _types_by_kind(self._target, limits)
        self._able = [self._kinds_for(each) for each in collector.bins]

    def draw(self, number: int) -> tuple[LayerSpec, Emulator]:
        dice = Dice(f"{self._seed} {number}")
        dice.aim, kinds = self._aim(dice, number)
        causes = Counter[str]()
        for attempt in range(_DRAWS):
            if attempt == _AIMED_DRAWS:
                dice.aim, kinds = {}, list(self._types)
            try:
                return self._planned(dice, self._described(dice, kinds), number)
            except (RejectedDrawError, ModelError, DoesNotFitError) as cause:
                causes[str(cause)] += 1
        raise InputError(
            f"found no layer for {self._target.name} within the constraints in {_DRAWS} draws; "
            f"most often, {causes.most_common(1)[0][0]}"
        )

    def _kinds_for(self, wanted: Bin) -> set[Kind]:
        """The kinds of layer that might hit the bin."""
        points, kinds = dict(wanted.points), set(wanted.kinds or self._types) & set(self._types)
        if wanted.unreachable:
            return set()
        if "type" in points:
            kinds = {kind for kind in kinds if points["type"] in self._types[kind]}
        if wanted.group.startswith("stage "):
            kinds &= {"steps", *(("conv", "sum") if array_has_stages(self._target) else ())}
            prefixes = {
                kind: tuple(
                    stage_prefix(e, s.name) for each in streams_of(self._target, kind) for e, s in each
                )
                for kind in kinds
            }
            return {kind for kind in kinds if wanted.points[0][0].startswith(prefixes[kind])}
        if "rescale.input_zp" in points or points.get("rescale.type") == "uint8":
            return kinds & {"steps", *POOLS}
        if array_has_stages(self._target) and "sum" in points and "over 16" not in points["sum"]:
            return kinds & {"sum"} or kinds
        return kinds

    def _aim(self, dice: Dice, number: int) -> tuple[dict[str, str], list[Kind]]:
        """The points of the emptiest bin, and of other empty ones that agree with it.

        A bin loses its turn each time that it is missed. With none empty, every other layer has no aim.
        """
        bins = self._collector.bins
        hits = [now + before for now, before in zip(self._collector.hits, self._earlier, strict=True)]
        order = [at for at, able in enumerate(self._able) if able]
        order.sort(key=lambda at: 4 * hits[at] + self._tried[at] + dice.random())
        aim, kinds, taken = dict[str, str](), set(self._types), 0
        if order and (not hits[order[0]] or number % 2):
            # A bin that was missed in company is tried with less.
            most = max(_BINS_AT_ONCE >> 2 * self._tried[order[0]], 1) if not hits[order[0]] else 1
            for at in order:
                agrees = all(aim.get(point, value) == value for point, value in bins[at].points)
                if taken < most and agrees and kinds & self._able[at] and not (taken and hits[at]):
                    aim |= bins[at].points
                    kinds &= self._able[at]
                    taken += 1
            self._tried[order[0]] += 1
        return aim, [kind for kind in self._types if kind in kinds]

    def _described(self, dice: Dice, kinds: Sequence[Kind]) -> LayerSpec:
        target, limits = self._target, self._limits
        kind = dice.choices(kinds, [_LIKELIHOODS.get(each, 1) for each in kinds])[0]
        types = self._types[kind]
        needs_int8 = dice.wants(*_NEEDS_INT8) or "double" in dice.aim.get("rescale.rounding", "")
        if "int8" in types and "type" not in dice.aim and (needs_int8 or dice.chance(0.4)):
            types = ["int8"]
        core = draw_core(dice, kind, dtype_named(dice.pick("type", types)), target, limits)
        is_staged = kind in ("conv", "sum") and array_has_stages(target)
        if kind == "steps" and target.datapath.has_stages:
            is_staged = array_has_stages(target) or not dice.wants("rescale", "clamp", "table")
        if is_staged:
            return core.changed(steps=StageDrawer(dice, target, limits, core).draw())
        values, dtype = core.inputs()["x"], dtype_named(core.dtype)
        if kind != "steps":
            graph, context = core.model(target).graph, Context(target.datapath)
            (values,), dtype = run_graph(graph, list(core.inputs().values()), context), graph.outputs[0].dtype
            if context.hazards and not _is_defined_overflow(target, dtype):
                raise RejectedDrawError(context.hazards[0].rule)
        return core.changed(steps=StepDrawer(dice, target, limits, values, dtype).draw(kind))

    def _planned(self, dice: Dice, spec: LayerSpec, number: int) -> tuple[LayerSpec, Emulator]:
        """The layer on the NPU. To be cut into tiles, it is planned for ever less SRAM."""
        target, model = self._target, spec.model(self._target, number)
        if _products(model.graph) > self._limits.max_products:
            raise RejectedDrawError("no layer is within max_products")
        best = whole = planned_in(None, model, target)
        if on_host := [each for each in whole.program.all_commands() if isinstance(each, HostCall)]:
            raise RejectedDrawError(f"the layer ran on the host: {on_host[0].reason}")
        if not 0 < len(_tiles(whole)) <= self._limits.max_tiles:
            raise RejectedDrawError("the layer had no operation, or more than max_tiles")
        wanted = {each for each in dice.aim.items() if each[0].startswith(_TILE_POINTS)}

        def score(emulator: Emulator) -> tuple[int, bool]:
            tiles = _tiles(emulator)
            return len(wanted & {each for tile in tiles for each in tile_points(tile)}), len(tiles) > 1

        size, chosen = _bytes_of(model) * dice.uniform(0.8, 1.3), None
        while (wanted or dice.chance(0.2 if chosen is None else 0.8)) and score(best) < (len(wanted), True):
            size *= _SRAM_STEP
            asked = 32 * math.ceil(size / 32)
            smaller = planned_in(asked, model, target)
            if len(_tiles(smaller)) > self._limits.max_tiles:
                break
            if score(smaller) > score(best):
                best, chosen = smaller, asked
            if asked == 32 or smaller.target.memory.sram.size_bytes > asked:
                break
        return spec.changed(sram_bytes=chosen), best


def _types_by_kind(target: Target, limits: LayerConstraints) -> dict[Kind, list[str]]:
    """What the target and the constraints leave. A constraint may name only what the target has."""
    offered: list[str] = [name for name in ("int8", "int16", "fp16", "fp32") if name in target.support.types]
    kinds = kinds_of(target)
    steps = [
        "clamp",
        "table",
        *(stage.name for e in target.engines for stage in target.datapath.of_engine(e).stages),
    ]
    present: dict[str, Sequence[str]] = {
        "kinds": [kind for kind, reason in kinds.items() if not reason],
        "types": offered,
        "steps": steps,
    }
    for field, known in present.items():
        if unknown := [each for each in getattr(limits, field) or () if each not in known]:
            listed = ", ".join(dict.fromkeys(known))
            raise InputError(
                f"constraint '{field}' names '{unknown[0]}', but {target.name} has only: {listed}"
            )
    found: dict[Kind, list[str]] = {}
    for kind, reason in kinds.items():
        takes_floats = kind != "steps" and not (kind in ("conv", "sum") and array_has_stages(target))
        types = [n for n in offered if n in (limits.types or offered) and (takes_floats or "int" in n)]
        # The accumulator's own addends have a type that a constraint cannot name.
        is_excluded = kind not in limits.kinds if limits.kinds else kind == "sum" and limits.types
        if types and not reason and not is_excluded:
            found[kind] = types
    if not found:
        raise InputError(
            f"{target.name} runs no kind of layer, in int8, int16, fp16 or fp32, that is allowed"
        )
    return found


def _is_defined_overflow(target: Target, sums: DType) -> bool:
    """TOSA leaves open a sum that exceeds its type, but a datapath says what its own accumulator does."""
    datapath = target.datapath
    return sums.is_integer and (
        datapath.accumulator_bits < sums.bits or datapath.overflow == Overflow.SATURATE
    )


def _tiles(emulator: Emulator) -> list[Compute]:
    return [c for c in emulator.program.all_commands() if isinstance(c, Compute) and not c.work.chained]


def _products(graph: Graph) -> int:
    def of(node: Node) -> int:
        taps = node.operator.window.size if isinstance(node.operator, Pool) else 1
        return max(macs_of(node), node.output.type.size * taps, node.inputs[0].type.size)

    return max(map(of, graph.nodes))


def _bytes_of(model: Model) -> int:
    """About what the layer needs in SRAM to run whole. A scale record has about 12 bytes."""
    graph = model.graph
    constants = [each for node in graph.nodes for each in node.inputs if each.data is not None]
    tensors = [*graph.inputs, *graph.outputs, *constants]
    return sum(each.type.nbytes for each in tensors) + 12 * graph.outputs[0].shape[-1] + 64
