"""A program as text, one command a line."""

import textwrap

from npu_sim.ir import Primitive
from npu_sim.ir.fused import Step
from npu_sim.ir.printer import format_operator
from npu_sim.machine.encodings import Encoded
from npu_sim.machine.program import (
    Command,
    Compute,
    Dma,
    HostCall,
    IndexedDma,
    Program,
    Queue,
    SynchronousCall,
    Wait,
)


def format_program(program: Program) -> str:
    lines = [
        f"region {region.name.removeprefix('region ')}: {region.size:,} bytes of {region.memory}"
        for region in program.regions
    ]
    layer = None
    for position, command in enumerate(program.commands):
        if command.layer != layer:
            layer = command.layer
            lines.append(f"# {layer}")
        lines.append(f"{position:5} {format_command(command)}{_engine_note(command)}")
        if isinstance(command, SynchronousCall):
            lines += [textwrap.indent(format_program(callee), " " * 6) for callee in command.programs]
    return "\n".join(lines)


def format_command(command: Command) -> str:
    if isinstance(command, Wait):
        return f"wait {command.queue} <= {command.outstanding}"
    if isinstance(command, SynchronousCall) and command.inline:
        return f"{type(command).__name__.lower()} on the result flag"
    flow = f"{', '.join(map(str, command.reads))} -> {', '.join(map(str, command.writes)) or 'accumulators'}"
    if isinstance(command, IndexedDma):
        return f"dma {'scatter' if command.scatters else 'gather'} {flow}"
    if isinstance(command, Dma):
        return f"dma {flow}"
    if isinstance(command, Compute):
        stages = " | ".join([format_operator(command.operator), *map(_step_name, command.steps)])
        return f"{stages} block {'x'.join(map(str, command.work.block))}: {flow}"
    if isinstance(command, HostCall):
        return f"host {' | '.join(node.operator.name for node in command.nodes)}: {flow}"
    return f"{type(command).__name__.lower()} {flow}"


def _engine_note(command: Command) -> str:
    """The main array and the usual DMA engine go without saying."""
    if isinstance(command, Compute | Dma) and command.queue not in (Queue.COMPUTE, Queue.DMA):
        return f" on {command.engine}"
    return ""


def _step_name(step: Step) -> str:
    if isinstance(step.operator, Encoded):
        return "TABLE"
    return (step.operator if isinstance(step.operator, Primitive) else step.operator.template).name
