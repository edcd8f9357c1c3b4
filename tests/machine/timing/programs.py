"""Small programs, written by hand, that serve only to be timed."""

import dataclasses
import math

from npu_sim.ir import DType, Layer
from npu_sim.ir.ops import Identity
from npu_sim.ir.sizes import round_up
from npu_sim.machine.encodings import Encoded, PackedWeights
from npu_sim.machine.memory import Memory, Region, View
from npu_sim.machine.program import Compute, Dma, Operand, Program, Queue, Wait
from npu_sim.machine.timing.block_config import with_best_block
from npu_sim.machine.timing.mac_array import micro_blocks
from npu_sim.machine.work import OutputClass, Work, WorkKind

SRAM = Region("sram", Memory.SRAM, 1 << 16)
DRAM = Region("dram", Memory.EXTERNAL, 1 << 24)
LAYER = Layer(0, "layer", "TEST")
DRAIN = [Wait(LAYER, Queue.DMA), Wait(LAYER, Queue.COMPUTE)]


def feature_map(shape, region=SRAM, base=0):
    return View.dense(region, base, (1, *shape), DType.INT8)


def dma(nbytes, source=DRAM, destination=SRAM, layer=LAYER):
    return Dma(layer, View.of_bytes(source, 0, nbytes), View.of_bytes(destination, 0, nbytes))


def operation(work, inputs, output, weight_bytes=0, weights_in=SRAM, layer=LAYER):
    ranges = (View.of_bytes(weights_in, 0, weight_bytes),)
    weights = Encoded(ranges, PackedWeights((weight_bytes,), DType.INT8)) if weight_bytes else None
    return Compute(layer, Identity(), tuple(map(Operand, inputs)), DType.INT8, (), output, work, weights)


def convolution(
    output, depth, kernel=(1, 1), block=None, region=SRAM, weights_in=SRAM, layer=LAYER, **details
):
    """With padding that keeps the height and width."""
    work = Work(details.pop("kind", WorkKind.CONVOLUTION), output, depth, block or output, kernel, **details)
    weight_bytes = math.prod(kernel) * output[2] * (depth if work.kind is WorkKind.CONVOLUTION else 1)
    inputs = [feature_map((*output[:2], depth), region)]
    return operation(work, inputs, feature_map(output, region), weight_bytes, weights_in, layer)


def with_records(command, nbytes, region=DRAM):
    ranges = (View.of_bytes(region, 0, nbytes),)
    return dataclasses.replace(command, records=Encoded(ranges, PackedWeights((nbytes,), DType.INT8)))


def addition(shape, region=SRAM, layer=LAYER, **details):
    work = Work(WorkKind.ELEMENTWISE, shape, shape[2], shape, output_class=OutputClass.ADD, **details)
    view = feature_map(shape, region)
    return operation(work, [view, view], view, layer=layer)


def program(commands, **details):
    return Program((SRAM, DRAM), tuple(commands), (), (), **details)


def random_commands(rng, target, count=12):
    commands = []
    for index in range(count):
        layer = Layer(index % 5, f"layer {index % 5}", "TEST")
        region, weights_in = (rng.choice([SRAM, SRAM, DRAM]) for _ in range(2))
        shape = tuple(rng.randint(1, most) for most in (20, 20, 80))
        details = {"region": region, "layer": layer, "block_dependency": rng.choice([0, 1, 3, 7])}
        kernel = rng.choice([(1, 1), (3, 3), (10, 4)])
        command = rng.choice(
            [
                dma(rng.randint(1, 30_000), *rng.sample([SRAM, DRAM], 2), layer),
                Wait(layer, rng.choice(list(Queue)), rng.randint(0, 1)),
                addition(shape, chained=rng.random() < 0.3, **details),
                convolution(shape, rng.randint(1, 99), kernel, weights_in=weights_in, **details),
                convolution(
                    shape, shape[2], kernel, weights_in=weights_in, kind=WorkKind.DEPTHWISE, **details
                ),
            ]
        )
        if isinstance(command, Compute):
            command = dataclasses.replace(command, work=with_best_block(command.work, target))
            if command.weights and target.npu.configuration and index % 2:
                # As in Vela's programs, the command names its micro-block, and its records fill whole ones.
                micro = micro_blocks(command.work, target.npu.array)[0]
                command = dataclasses.replace(
                    command, work=dataclasses.replace(command.work, micro_block=micro)
                )
                command = with_records(command, 10 * round_up(shape[2], micro[2]), weights_in)
        commands.append(command)
        if isinstance(command, Compute) and command.work.chained:
            commands.append(addition(shape, region, layer))
    return commands
