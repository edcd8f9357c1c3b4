"""A rough cycle model of the operators that run on the host CPU. Their cost is never zero."""

import math

from npu_sim.ir import Node
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.ops.custom import Custom
from npu_sim.target.schema import Target


def host_cycles(nodes: tuple[Node, ...], target: Target) -> int:
    """In cycles of the NPU's clock. The nodes are one kernel, which passes once over its largest tensor."""
    host = target.host
    tensors = [tensor for node in nodes for tensor in (*node.inputs[:1], *node.outputs)]
    if isinstance(nodes[0].operator, Custom):
        return dispatch_cycles(target)  # What its kernel takes is unknown, and the estimate says so.
    elements = max((math.prod(tensor.shape) for tensor in tensors), default=0)
    macs = sum(map(macs_of, nodes))
    cycles = host.call_cycles + elements * host.cycles_per_element + macs * host.cycles_per_mac
    return _on_npu_clock(cycles, target)


def dispatch_cycles(target: Target) -> int:
    """What the host spends to start a side of a branch, or a loop's condition or body."""
    return _on_npu_clock(target.host.call_cycles, target)


def _on_npu_clock(cycles: float, target: Target) -> int:
    return math.ceil(cycles * target.npu.clock_mhz / target.host.clock_mhz)
