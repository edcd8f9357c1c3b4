"""What would make a model faster. Each figure is a second estimate, with that one thing changed."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

from npu_sim.emulator import AMPLE_SRAM, Emulator
from npu_sim.errors import DoesNotFitError
from npu_sim.ir import Layer, Node
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.memory import View
from npu_sim.machine.program import Compute
from npu_sim.machine.work import WorkKind
from npu_sim.ops import MatMul, Weighted
from npu_sim.target.loader import load_target
from npu_sim.target.schema import Target
from npu_sim.target.support import Support, TypeName
from npu_sim.timing.blocks import with_best_block
from npu_sim.timing.estimate import Estimate, LayerEstimate, estimate_program
from npu_sim.timing.pipeline import Cause
from npu_sim.timing.schedule import count_cycles

_LEAST_SHARE = 0.01
"""Of the whole latency, for a saving to be worth a mention."""
_CURVE_FIELDS = ("sram_bytes", "npu_cycles", "latency_ms")
_CHANNEL_GROUPS = (4, 8, 16, 32)
_MOST_CHANNELS_DROPPED = 1 / 8


@dataclass(frozen=True)
class Advice:
    kind: Literal["host", "channels", "external memory", "sram"]
    layer: Layer | None
    message: str
    saving_ms: float

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Study:
    """An estimate with everything that a report says about it."""

    model: str
    target: Target
    estimate: Estimate
    advice: list[Advice]
    sram_curve: list[Estimate]
    max_latency_ms: float | None

    @property
    def is_late(self) -> bool:
        return self.max_latency_ms is not None and self.estimate.latency_ms > self.max_latency_ms

    def to_dict(self) -> dict[str, Any]:
        curve = [{name: getattr(point, name) for name in _CURVE_FIELDS} for point in self.sram_curve]
        extras = {
            "advice": [each.to_dict() for each in self.advice],
            "sram_curve": curve,
            "is_late": self.is_late,
        }
        return {"model": self.model, **self.estimate.to_dict(), **extras}


def study(emulator: Emulator, *, with_curve: bool = False, max_latency_ms: float | None = None) -> Study:
    curve = emulator.sram_curve() if with_curve else []
    return Study(
        emulator.model.name, emulator.target, emulator.estimate(), advise(emulator), curve, max_latency_ms
    )


def advise(emulator: Emulator) -> list[Advice]:
    """The largest saving first. Every layer on the host is listed, however small."""
    estimate = emulator.estimate()
    found = [*_odd_channels(emulator), *_slow_memory(emulator, estimate), *_more_sram(emulator, estimate)]
    worthwhile = [advice for advice in found if advice.saving_ms >= _LEAST_SHARE * estimate.latency_ms > 0]
    return sorted([*_host_layers(emulator, estimate), *worthwhile], key=lambda advice: -advice.saving_ms)


def _host_layers(emulator: Emulator, estimate: Estimate) -> Iterator[Advice]:
    on_host = [row for row in estimate.layers if row.reason]
    unlimited: dict[Layer, LayerEstimate] = {}
    if on_host and emulator.graph is emulator.model.graph:
        support = Support(
            types=get_args(TypeName), compressed_weights=emulator.target.support.compressed_weights
        )
        target = load_target(emulator.target.model_copy(update={"support": support}))
        with suppress(DoesNotFitError):
            unlimited = {_layer(row): row for row in Emulator(emulator.model, target).estimate().layers}
    for row in on_host:
        message = f"It runs on the host for roughly {_ms(row.host_ms)}, because {row.reason}."
        moved = unlimited.get(_layer(row))
        if moved:
            message += f" Without that limit the NPU would take {_ms(moved.latency_ms)}."
        yield Advice(
            "host", _layer(row), message, max(row.latency_ms - moved.latency_ms, 0) if moved else row.host_ms
        )


def _odd_channels(emulator: Emulator) -> Iterator[Advice]:
    """The array works on whole groups of output channels, so a few beyond a group cost a whole one."""
    operations: dict[Layer, list[Compute]] = {}
    for command in emulator.program.all_commands():
        if isinstance(command, Compute) and command.work.kind in (WorkKind.CONVOLUTION, WorkKind.DEPTHWISE):
            operations.setdefault(command.layer, []).append(command)
    made = {node.layer: node.outputs[0] for node in reversed(emulator.model.graph.nodes) if _weighted(node)}
    target = emulator.target
    for layer, commands in operations.items():
        channels = made[layer].shape[-1] if layer in made else max(each.work.output[2] for each in commands)
        group = next((group for group in reversed(_CHANNEL_GROUPS) if _is_near(channels, group)), None)
        if group is None:
            continue
        spare, cycles = channels % group, Counter[str]()
        for command in commands:
            cycles["now"] += (own := count_cycles([command], target))
            cycles["saved"] += (
                own - _cycles_without(command, spare, emulator) if _has_last(command, group) else 0
            )
        # Fewer channels are always less work; it is waste only if they cost well above their share.
        if cycles["saved"] > 1.5 * cycles["now"] * spare / channels:
            saving = cycles["saved"] / (1000 * target.npu.clock_mhz)
            message = (
                f"It has {channels} output channels, which the array pads. With {channels - spare} it would "
                f"take {cycles['saved'] / cycles['now']:.0%} fewer cycles, saving {_ms(saving)}."
            )
            yield Advice("channels", layer, message, saving)


def _weighted(node: Node) -> bool:
    return isinstance(node.operator, Weighted | MatMul)


def _is_near(channels: int, group: int) -> bool:
    return 0 < channels % group <= _MOST_CHANNELS_DROPPED * channels


def _has_last(command: Compute, group: int) -> bool:
    """Whether an operation computes the layer's last channels."""
    tile, depth = command.tile_of, command.work.output[2]
    return tile.start[-1] + depth == tile.shape[-1] if tile else depth % min(group, 8) > 0


def _cycles_without(command: Compute, spare: int, emulator: Emulator) -> int:
    height, width, depth = command.work.output
    if depth <= spare:
        return 0

    def shorter(encoded: Encoded[Any] | None) -> Encoded[Any] | None:
        if encoded is None:
            return None
        lengths = [(view.nbytes * (depth - spare) // depth,) for view in encoded.ranges]
        ranges = (dataclasses.replace(v, shape=n) for v, n in zip(encoded.ranges, lengths, strict=True))
        return Encoded(tuple(ranges), encoded.encoding)

    work = with_best_block(
        dataclasses.replace(command.work, output=(height, width, depth - spare)), emulator.target
    )
    old = command.output
    output = View.dense(old.region, 0, (*old.shape[:-1], depth - spare), old.dtype)
    trimmed = dataclasses.replace(
        command, work=work, output=output, weights=shorter(command.weights), records=shorter(command.records)
    )
    return count_cycles([trimmed], emulator.target)


def _slow_memory(emulator: Emulator, estimate: Estimate) -> Iterator[Advice]:
    external = emulator.target.memory.external
    if external is None:
        return
    twice_as_fast = {
        "bytes_per_cycle": min(2 * external.bytes_per_cycle, 1e6),
        "read_latency_cycles": external.read_latency_cycles / 2,
        "write_latency_cycles": external.write_latency_cycles / 2,
    }
    faster = estimate_program(
        emulator.program, load_target(emulator.target, {"memory.external": twice_as_fast})
    )
    name, bound = "DRAM" if external.writable else "flash", []
    for row, quicker in zip(estimate.layers, faster.layers, strict=True):
        if row.bound in (Cause.EXTERNAL, Cause.DMA):
            bound.append((row.latency_ms - quicker.latency_ms, row))
    for saving, row in sorted(bound, key=lambda pair: -pair[0])[:3]:
        message = (
            f"It is bound by {name}, moving {row.bytes_moved['external']:,} bytes. "
            f"{name[0].upper()}{name[1:]} twice as fast would save {_ms(saving)} here, and "
            f"{_ms(estimate.latency_ms - faster.latency_ms)} in the whole model."
        )
        yield Advice("external memory", _layer(row), message, saving)


def _more_sram(emulator: Emulator, estimate: Estimate) -> Iterator[Advice]:
    """A compiled file's schedule is fixed, so for one of those this finds nothing."""
    size = emulator.target.memory.sram.size_bytes
    best = emulator.estimate_with_sram(max(AMPLE_SRAM, size))
    saving = estimate.latency_ms - best.latency_ms
    if best.sram_bytes > size:
        message = (
            f"With {best.sram_bytes:,} bytes of SRAM it would be {_ms(saving)} faster; more buys nothing."
        )
        if 2 * size < best.sram_bytes:
            doubled = estimate.latency_ms - emulator.estimate_with_sram(2 * size).latency_ms
            message += f" Twice the present {size:,} bytes would save {_ms(doubled)}."
        yield Advice("sram", None, message, saving)


def _layer(row: LayerEstimate) -> Layer:
    return Layer(row.index, row.name, row.kind)


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms"
