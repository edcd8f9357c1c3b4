"""Advice on what would make a model faster. Each saving comes from a second estimate with one change."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from npu_sim.emulator import AMPLE_SRAM, Emulator
from npu_sim.errors import DoesNotFitError
from npu_sim.ir import GraphBuilder, Layer, Node
from npu_sim.ir.ops import DepthwiseConv2d, Rescale, Weighted
from npu_sim.machine.timing.estimate import Estimate, LayerEstimate, estimate_program
from npu_sim.machine.timing.pipeline import Cause
from npu_sim.model import Model
from npu_sim.serialization import Serializable
from npu_sim.target.loader import load_target
from npu_sim.target.placement import holding
from npu_sim.target.schema import Target
from npu_sim.target.support import Support, TypeName

_LEAST_SHARE = 0.01
"""A saving is reported only if it is at least this fraction of the whole latency."""
_CURVE_FIELDS = ("sram_bytes", "npu_cycles", "latency_ms")
_CHANNEL_GROUPS = (4, 8, 16, 32)
_MOST_DROPPED = 1 / 8
_SLOWEST_NAMED = 3


@dataclass(frozen=True)
class Advice(Serializable):
    kind: Literal["host", "channels", "external memory", "sram", "memory", "engine"]
    layer: Layer | None
    message: str
    saving_ms: float


@dataclass(frozen=True)
class Study:
    """An estimate with its advice, its latency against SRAM size, and the latency budget."""

    model: str
    target: Target
    estimate: Estimate
    advice: list[Advice]
    sram_curve: list[Estimate]
    max_latency_ms: float | None

    @property
    def is_late(self) -> bool:
        """A latency that is only a lower bound passes no budget."""
        if self.max_latency_ms is None:
            return False
        return self.estimate.latency_ms > self.max_latency_ms or self.estimate.is_lower_bound

    def to_dict(self) -> dict[str, Any]:
        curve = [{name: getattr(point, name) for name in _CURVE_FIELDS} for point in self.sram_curve]
        advice = [each.to_dict() for each in self.advice]
        extras = {"advice": advice, "sram_curve": curve, "is_late": self.is_late}
        return {"model": self.model, **self.estimate.to_dict(), **extras}


def on_chip_bytes(estimate: Estimate) -> int:
    return sum(size for name, size in estimate.memory_bytes.items() if name != "external")


def study(
    emulator: Emulator,
    *,
    with_curve: bool = False,
    max_latency_ms: float | None = None,
    loop_count: int | None = None,
) -> Study:
    curve = emulator.sram_curve(loop_count=loop_count) if with_curve else []
    estimate, advice = emulator.estimate(loop_count), advise(emulator, loop_count)
    return Study(emulator.model.name, emulator.target, estimate, advice, curve, max_latency_ms)


def advise(emulator: Emulator, loop_count: int | None = None) -> list[Advice]:
    """The largest saving first. Every layer on the host is listed, however small."""
    if emulator.compiler == "cpu":
        return []
    estimate = emulator.estimate(loop_count)
    found = [
        *_padded_channels(emulator, estimate),
        *_slow_memory(emulator, estimate, loop_count),
        *_more_sram(emulator, estimate, loop_count),
        *_other_memories(emulator, estimate, loop_count),
        *_slow_engines(emulator, estimate, loop_count),
    ]
    worthwhile = [advice for advice in found if advice.saving_ms >= _LEAST_SHARE * estimate.latency_ms > 0]
    return sorted(
        [*_host_layers(emulator, estimate, loop_count), *worthwhile], key=lambda advice: -advice.saving_ms
    )


def _host_layers(emulator: Emulator, estimate: Estimate, loop_count: int | None) -> Iterator[Advice]:
    on_host = [row for row in estimate.layers if row.reason]
    unlimited: dict[Layer, LayerEstimate] = {}
    if on_host and emulator.compiler == "npu-sim":
        support = Support(
            types=get_args(TypeName), compressed_weights=emulator.target.support.compressed_weights
        )
        target = load_target(emulator.target.model_copy(update={"support": support}))
        with suppress(DoesNotFitError):
            lifted = Emulator(emulator.model, target, "npu-sim").estimate(loop_count)
            unlimited = {row.layer: row for row in lifted.layers if row.runs_on == "npu"}
    for row in on_host:
        message = f"It runs on the host for roughly {_ms(row.host_ms)}, because {row.reason}."
        moved = unlimited.get(row.layer)
        saving = max(row.latency_ms - moved.latency_ms, 0) if moved else row.host_ms
        if moved and saving:
            message += f" Without that limit the NPU would take {_ms(moved.latency_ms)}."
        elif moved:
            message += " Without that limit the NPU would be no faster."
        yield Advice("host", row.layer, message, saving)


def _padded_channels(emulator: Emulator, estimate: Estimate) -> Iterator[Advice]:
    """The array works on whole groups of output channels, so a few beyond a group cost a whole one."""
    least_ms = _LEAST_SHARE * estimate.latency_ms
    rows = {row.layer: row for row in estimate.layers if row.runs_on == "npu" and row.latency_ms >= least_ms}
    target = load_target(emulator.target, {"memory.sram.size_bytes": AMPLE_SRAM})
    for node in emulator.model.graph.nodes:
        if not (isinstance(node.operator, Weighted) and node.layer in rows):
            continue
        channels = node.output.shape[-1]
        remainders = (channels % group for group in _CHANNEL_GROUPS)
        spare = max((count for count in remainders if count <= channels * _MOST_DROPPED), default=0)
        if not spare or (isinstance(node.operator, DepthwiseConv2d) and node.inputs[1].shape[3] > 1):
            continue
        now, then = (
            Emulator(
                _single_layer_model(node, count), target, emulator.compiler, vela=emulator.vela
            ).estimate()
            for count in (channels, channels - spare)
        )
        if now.host_ms or then.host_ms:
            continue
        # Dropping channels always saves time; report padding only if the saving is out of proportion.
        if (share := 1 - then.latency_ms / now.latency_ms) > 1.5 * spare / channels:
            saving = share * rows[node.layer].latency_ms
            message = (
                f"It has {channels} output channels, which the NPU pads. With {channels - spare} it would "
                f"take {share:.0%} less time, saving {_ms(saving)}."
            )
            yield Advice("channels", node.layer, message, saving)


def _single_layer_model(node: Node, channels: int) -> Model:
    """A convolution and a rescale as a model of their own, with only the first output channels."""
    assert isinstance(node.operator, Weighted)
    (data, weights, bias), builder = node.inputs, GraphBuilder()
    values = np.ones(weights.shape) if weights.data is None else weights.data
    is_depthwise = isinstance(node.operator, DepthwiseConv2d)
    x = builder.input("x", (*data.shape[:-1], channels) if is_depthwise else data.shape, data.dtype)
    kept = builder.constant(values[:, :, :channels] if is_depthwise else values[:channels], weights.dtype)
    result = builder.add(node.operator, x, kept, builder.constant(np.zeros(channels), bias.dtype))
    if data.dtype.is_integer:
        result = builder.add(Rescale(dtype=data.dtype, multiplier=(1,), shift=(8,)), result)
    return Model(builder.finish([result]))


def _slow_memory(emulator: Emulator, estimate: Estimate, loop_count: int | None) -> Iterator[Advice]:
    placed = holding(emulator.target, estimate.external_bytes)
    if (external := placed.memory.external) is None:
        return
    twice_as_fast = {
        "bytes_per_cycle": min(2 * external.bytes_per_cycle, 1e6),
        "read_latency_cycles": external.read_latency_cycles / 2,
        "write_latency_cycles": external.write_latency_cycles / 2,
    }
    target = load_target(placed, {"memory.external": twice_as_fast})
    faster = estimate_program(emulator.program, target, loop_count=loop_count)
    name = "DRAM" if external.label == "dram" else external.label
    # A layer's gain can be another's loss, through contention, so none is promised more than the whole gains.
    whole = estimate.latency_ms - faster.latency_ms
    bound = []
    for row, quicker in zip(estimate.layers, faster.layers, strict=True):
        if row.bound in (Cause.EXTERNAL, Cause.DMA):
            bound.append((min(row.latency_ms - quicker.latency_ms, whole), row))
    for saving, row in sorted(bound, key=lambda pair: -pair[0])[:_SLOWEST_NAMED]:
        message = (
            f"It is bound by {name}, moving {row.bytes_moved['external']:,} bytes. "
            f"{name[0].upper()}{name[1:]} twice as fast would save {_ms(saving)} here, and "
            f"{_ms(whole)} in the whole model."
        )
        yield Advice("external memory", row.layer, message, saving)


def _more_sram(emulator: Emulator, estimate: Estimate, loop_count: int | None) -> Iterator[Advice]:
    """A compiled file's schedule is fixed, so for one of those this finds nothing."""
    size = emulator.target.memory.sram.size_bytes
    best = emulator.estimate_with_sram(max(AMPLE_SRAM, size), loop_count)
    saving = estimate.latency_ms - best.latency_ms
    if best.sram_bytes > size:
        message = (
            f"With {best.sram_bytes:,} bytes of SRAM it would be {_ms(saving)} faster; more buys nothing."
        )
        if 2 * size < best.sram_bytes:
            doubled = estimate.latency_ms - emulator.estimate_with_sram(2 * size, loop_count).latency_ms
            message += (
                f" Twice the present {size:,} bytes would save {_ms(doubled) if doubled > 0 else 'nothing'}."
            )
        yield Advice("sram", None, message, saving)


def _other_memories(emulator: Emulator, estimate: Estimate, loop_count: int | None) -> Iterator[Advice]:
    on_chip = emulator.target.memory.on_chip
    sizes = {
        name: each.size_bytes
        for name, each in on_chip.items()
        if name != "sram" and each.size_bytes < AMPLE_SRAM
    }

    @functools.cache
    def saving(*doubled: str) -> float:
        target = load_target(
            emulator.target, {f"memory.{name}.size_bytes": 2 * sizes[name] for name in doubled}
        )
        return (
            estimate.latency_ms
            - Emulator(emulator.model, target, emulator.compiler, vela=emulator.vela)
            .estimate(loop_count)
            .latency_ms
        )

    # Each figure takes a plan of its own, so first see whether doubling them all is worth anything.
    if sizes and not emulator.program_file and saving(*sizes) >= _LEAST_SHARE * estimate.latency_ms:
        for name, size in sizes.items():
            message = f"Twice the present {size:,} bytes of {name} would save {_ms(saving(name))}."
            yield Advice("memory", None, message, saving(name))


def _slow_engines(emulator: Emulator, estimate: Estimate, loop_count: int | None) -> Iterator[Advice]:
    for name, engine in emulator.target.engine.items():
        if rate := engine.elements_per_cycle:
            doubled = min(2 * rate, 1e6)
            target = load_target(emulator.target, {f"engine.{name}.elements_per_cycle": doubled})
            faster = estimate_program(emulator.program, target, loop_count=loop_count)
            saving = estimate.latency_ms - faster.latency_ms
            message = (
                f"Engine {name} at {doubled:g} elements a cycle, not {rate:g}, would save {_ms(saving)}."
            )
            yield Advice("engine", None, message, saving)


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
