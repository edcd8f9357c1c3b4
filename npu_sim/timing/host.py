"""A rough cost for what runs on the host CPU. It is never zero."""

import math

from npu_sim import ops
from npu_sim.ir import Node
from npu_sim.target.schema import Target


def host_macs(node: Node) -> int:
    outputs = math.prod(node.outputs[0].shape) if node.outputs else 0
    if isinstance(node.operator, ops.MatMul):
        return outputs * node.inputs[0].shape[-1]
    if isinstance(node.operator, ops.Weighted):
        return outputs * math.prod(node.inputs[1].shape) // max(node.outputs[0].shape[-1], 1)
    return 0


def host_cycles(nodes: tuple[Node, ...], target: Target) -> int:
    """In cycles of the NPU's clock. The nodes are one kernel, which passes once over its largest tensor."""
    host = target.host
    tensors = [tensor for node in nodes for tensor in (*node.inputs[:1], *node.outputs)]
    elements = max((math.prod(tensor.shape) for tensor in tensors), default=0)
    macs = sum(host_macs(node) for node in nodes)
    cycles = host.call_cycles + elements * host.cycles_per_element + macs * host.cycles_per_mac
    return math.ceil(cycles * target.npu.clock_mhz / host.clock_mhz)
