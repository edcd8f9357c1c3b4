"""Counts what one operation does inside the NPU: its arithmetic, and its accesses to the array's buffers.

Traffic to the target's memories is not counted here, since the timing model already has it.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.ir import EngineKind, WorkClass
from npu_sim.ir.ops import Rescale
from npu_sim.ir.ops.staged import StageConvert, StageMultiply
from npu_sim.ir.sizes import ceil_div
from npu_sim.machine.energy.area import adder_units, multiplier_units
from npu_sim.machine.program import Compute, ScaleByRecords
from npu_sim.machine.timing import stripes, traffic
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.timing.block_geometry import BYPASSES_ARRAY, SUMS_CHANNELS, parts
from npu_sim.machine.timing.bus import memory_spec
from npu_sim.machine.timing.mac_array import array_time, micro_blocks
from npu_sim.machine.work import Work, WorkKind
from npu_sim.target.array import Dataflow, Npu
from npu_sim.target.engine import MAIN_ENGINE
from npu_sim.target.fields import Box
from npu_sim.target.schema import Target

_ITERATIVE = (WorkClass.DIVIDE, WorkClass.TRANSCENDENTAL, WorkClass.POWER)


@dataclass
class Arithmetic:
    multiplies: float = 0
    """In units of 8 x 8 bits."""
    additions: float = 0
    """In units of 32 bits."""
    register_bits: float = 0


@dataclass
class Activity:
    windows: Arithmetic = dataclasses.field(default_factory=Arithmetic)
    """The sums over windows and channels: convolutions, pools and reductions."""
    elements: Arithmetic = dataclasses.field(default_factory=Arithmetic)
    """Elementwise operators, and the steps on operands and results."""
    input_bytes_written: float = 0
    input_bytes_read: float = 0
    accumulator_bytes: float = 0
    """Each is written once and read once, for the next addition or by the output stage."""


def activity_of(command: Compute, target: Target) -> Activity:
    """Idle multipliers, and those that skip a sparse weight, do nothing."""
    work, npu, activity = command.work, target.npu, Activity()
    datapath = target.datapath.of_engine(work.engine)
    _count_elementwise(activity.elements, command, datapath)
    if work.kind in BYPASSES_ARRAY:
        return activity
    sum_bits = min(work.accumulator_bits, datapath.accumulator_bits)
    macs = work.macs // (1 + work.sparse)
    terms = macs or _outputs(work) * math.prod(work.kernel) * _summed_channels(work)
    activity.windows.multiplies = macs * multiplier_units(work.input_bits, _weight_bits(command))
    activity.windows.additions = terms * adder_units(sum_bits)
    if engine := target.engine.get(work.engine):
        if engine.kind is not EngineKind.MAC_ARRAY:
            return activity
        work = with_best_block(dataclasses.replace(work, engine=MAIN_ENGINE), target)
    if npu.array.dataflow.is_systolic:
        activity.windows.register_bits = terms * (work.input_bits + sum_bits)
    reads, updates = _buffer_accesses(work, npu, command.weights.nbytes if command.weights else 0)
    activity.accumulator_bytes = updates * sum_bits / 8
    # An array that waits for its input uses `memory.sram` as its buffer, whose traffic is already counted.
    if not npu.waits_for_input and command.feature_maps:
        layout = traffic.Layout.of(command.feature_maps[0])
        fetched = traffic.windowed(layout, memory_spec(layout.memory, target), work, npu.buffers)
        activity.input_bytes_written = fetched.nbytes
        activity.input_bytes_read = reads * work.input_bits / 8
    return activity


def fastest_micro_block(work: Work, npu: Npu, weight_bytes: int) -> Box:
    """The shape that the timing model assumes."""
    return min(
        micro_blocks(work, npu.array),
        key=lambda box: sum(array_time(dataclasses.replace(work, micro_block=box), npu, weight_bytes)),
    )


def _outputs(work: Work) -> int:
    return work.repeats * math.prod(work.output)


def _summed_channels(work: Work) -> int:
    return work.input_depth if work.kind in SUMS_CHANNELS else 1


def _weight_bits(command: Compute) -> int:
    """A product of two feature maps has the second in place of weights."""
    if command.weights is None and len(command.feature_maps) > 1:
        return command.feature_maps[1].dtype.bits
    return command.work.weight_bits


@functools.lru_cache(1 << 12)
def _buffer_accesses(work: Work, npu: Npu, weight_bytes: int) -> tuple[int, int]:
    """The input elements that the array reads, and the partial sums that it stores.

    One read of an input serves all the output channels that the array computes at once, and one update of
    an accumulator takes all the products that the array sums at once.
    """
    array, taps, depth = npu.array, math.prod(work.kernel), _summed_channels(work)
    packing, passes = stripes.weights_per_multiplier(work, array), ceil_div(work.input_bits, 8)
    if array.dataflow is Dataflow.BLOCKS:
        micro = fastest_micro_block(work, npu, weight_bytes)
        lanes = max(npu.macs_per_cycle // math.prod(micro), 1) * packing
        width, updates = micro[2], taps * ceil_div(depth * passes, lanes)
    elif array.dataflow is Dataflow.STRIPES:
        width, updates = stripes.group_kernels(work, array), taps * ceil_div(depth, array.rows * packing)
    else:
        width = work.block[2] if array.dataflow is Dataflow.INPUT_STATIONARY else array.columns
        folds = ceil_div(taps * ceil_div(depth, packing), array.rows)
        updates = 1 if array.dataflow is Dataflow.OUTPUT_STATIONARY else folds
    groups = work.output[2]
    if work.kind is WorkKind.CONVOLUTION:
        groups = sum(count * ceil_div(size, width) for size, count in parts(work.output[2], work.block[2]))
    pixels = work.repeats * work.output[0] * work.output[1]
    return pixels * taps * depth * groups, _outputs(work) * updates


def _count_elementwise(total: Arithmetic, command: Compute, datapath: Datapath) -> None:
    """Each step takes the width of the value before it, and is counted once for each output element."""
    work = command.work
    operators: list[tuple[object, int]] = []
    for operand in command.operands:
        bits = work.input_bits
        for step in operand.steps:
            operators.append((step.operator, bits))
            bits = step.dtype.bits
    if work.kind in BYPASSES_ARRAY:
        widths = (each.steps[-1].dtype.bits for each in command.operands if each.steps)
        operators.append((command.operator, max(widths, default=work.input_bits)))
    bits = command.dtype.bits
    for step in () if command.keeps else command.steps:
        operators.append((step.operator, bits))
        bits = step.dtype.bits
    for operator, bits in operators:
        multiplies, additions = _per_element(operator, min(bits, datapath.accumulator_bits), datapath)
        total.multiplies += _outputs(work) * multiplies
        total.additions += _outputs(work) * additions


def _per_element(operator: object, bits: int, datapath: Datapath) -> tuple[float, float]:
    """Multiplies and additions. A comparison, a shift or a look-up counts as one addition."""
    if isinstance(operator, Rescale | ScaleByRecords):
        return multiplier_units(bits, datapath.multiplier_bits), adder_units(bits)
    if isinstance(operator, StageMultiply | StageConvert):
        return multiplier_units(bits, operator.stage.operand_bits), adder_units(bits)
    kind = getattr(operator, "work", None)
    if kind is WorkClass.MULTIPLY:
        return multiplier_units(bits, bits), 0
    # An iterative unit finds one bit of its result with each addition.
    return 0, adder_units(bits) * (bits if kind in _ITERATIVE else 1)
