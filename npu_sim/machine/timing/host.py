"""The cycles of the operators that run on the host CPU, by the kernel that a runtime would call.

A product costs its MACs, its results (each is requantised), the pixels that it copies into patches, and one
read of its weights from their memory. Any other kernel costs its elements. No cost is ever zero.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from npu_sim.ir import EngineKind, Layer, Node, Primitive, WorkClass, ops
from npu_sim.ir.ops.convolution import macs_of
from npu_sim.ir.ops.custom import Custom
from npu_sim.machine.program import Command, Compute, HostCall
from npu_sim.target.host import Kernels
from npu_sim.target.schema import Target

# A library has one kernel for each of these quantised layers, however many nodes they are lowered to.
_BY_LAYER = {
    **dict.fromkeys(("relu", "relu6", "relun1to1", "relu0to1", "hardtanh"), "relu"),
    **dict.fromkeys(("leakyrelu", "prelu"), "leaky_relu"),
    **dict.fromkeys(("logistic", "sigmoid"), "logistic"),
    **dict.fromkeys(("softmax", "logsoftmax"), "softmax"),
    **dict.fromkeys(("mean", "reducemean", "sum"), "mean"),
    **dict.fromkeys(("sub", "squareddifference"), "subtract"),
    **dict.fromkeys(("equal", "notequal", "less", "lessequal", "greater", "greaterequal"), "compare"),
    **dict.fromkeys(("resizebilinear", "resize"), "resize"),
    **dict.fromkeys(("pad", "padv2"), "pad"),
    "add": "add",
    "mul": "multiply",
    "hardswish": "hard_swish",
    "tanh": "tanh",
}
_BY_WORK = {
    WorkClass.POOL: "average_pool",
    WorkClass.MAX_POOL: "max_pool",
    WorkClass.REDUCTION: "reduce",
    WorkClass.BILINEAR_RESIZE: "resize",
    WorkClass.NEAREST_RESIZE: "copying",
    WorkClass.TRANSCENDENTAL: "transcendental",
    WorkClass.POWER: "transcendental",
    WorkClass.COPY: "copying",
    WorkClass.VIEW: "copying",
    WorkClass.REORDER: "transpose",
}
_CONVOLUTIONS = ("convolution", "depthwise")
_VECTOR_LIBRARY = "cortex_m::"
_LAYER_WORD = re.compile(r"(?:.*::)?(?:qlinear|quantized)?([a-z0-9]*)")


class KernelWork(NamedTuple):
    """One pass of a kernel, in the units that its rates count."""

    kernel: str
    """A field of `Kernels`."""
    elements: int
    macs: int = 0
    taps: int = 0
    weight_bytes: int = 0
    map_bytes: int = 0
    """Of a convolution's input and result."""
    is_int16: bool = False


class HostCost(NamedTuple):
    cycles: int
    """Of the NPU's clock."""
    unmeasured: Counter[str]
    """Those of them that pass in kernels whose rates are assumed, by kernel."""


def host_costs(commands: Sequence[Command], target: Target) -> dict[HostCall, HostCost]:
    """The cost of each host call among `commands`. The first of a layer pays for calling its kernel."""
    library = target.host.kernels
    if library is None:
        calls = (command for command in commands if isinstance(command, HostCall))
        return {call: HostCost(_by_formula(call.nodes, target), Counter()) for call in calls}
    costs, called = {}, set[Layer]()
    for call, passes in kernel_work(commands).items():
        cycles, unmeasured = 0 if call.layer in called else dispatch_cycles(target), Counter[str]()
        called.add(call.layer)
        for work in passes:
            own = _on_npu_clock(kernel_cycles(work, library, target), target)
            cycles += own
            if not library.kernel(work.kernel).measured:
                unmeasured[work.kernel] += own
            elif work.is_int16:
                unmeasured["int16"] += own
        costs[call] = HostCost(cycles, unmeasured)
    return costs


def dispatch_cycles(target: Target) -> int:
    """What the host spends to start a kernel, a side of a branch, or a loop's condition or body."""
    return _on_npu_clock((target.host.kernels or target.host).call_cycles or 0, target)


def kernel_cycles(work: KernelWork, library: Kernels, target: Target) -> float:
    """In the CPU's own cycles. It reads weights as fast as the NPU could, but computes nothing meanwhile."""
    rates = library.kernel(work.kernel)
    memory = target.memory.external or target.memory.sram
    bytes_per_us = memory.bytes_per_cycle * (memory.clock_mhz or target.npu.clock_mhz)
    products = work.macs * rates.per_mac * (library.int16_factor if work.is_int16 else 1)
    cycles = work.elements * rates.per_element + work.taps * rates.per_tap + products
    if 0 < work.map_bytes <= library.cache_bytes:
        cycles *= library.cached_factor
    return cycles + work.weight_bytes / bytes_per_us * target.host.clock_mhz


def kernel_work(commands: Iterable[Command]) -> dict[HostCall, list[KernelWork]]:
    """The passes of each host call. Where one kernel does a whole layer, the first call has all of it."""
    by_layer: dict[Layer, list[HostCall]] = defaultdict(list)
    on_npu = set()
    for command in commands:
        if isinstance(command, HostCall):
            by_layer[command.layer].append(command)
        elif isinstance(command, Compute):
            on_npu.add(command.layer)
    passes: dict[HostCall, list[KernelWork]] = {}
    for layer, calls in by_layer.items():
        nodes = [node for call in calls for node in call.nodes]
        if layer not in on_npu and (kernel := _whole_layer_kernel(layer, nodes)):
            passes |= {call: [] for call in calls} | {calls[0]: [KernelWork(kernel, _elements(nodes))]}
        else:
            passes |= {call: list(_passes(call)) for call in calls}
    return passes


def _whole_layer_kernel(layer: Layer, nodes: Sequence[Node]) -> str | None:
    operands = [tensor.dtype for tensor in nodes[0].inputs if not tensor.is_constant]
    is_quantised = all(dtype.is_integer and dtype.bits <= 16 for dtype in operands)
    word = _LAYER_WORD.findall(layer.kind.lower().replace("_", ""))[0]
    if word in ("quantizepertensor", "dequantizepertensor"):
        return "vector_quantize" if layer.kind.startswith(_VECTOR_LIBRARY) else word.removesuffix("pertensor")
    return _BY_LAYER.get(word) if is_quantised else None


def _passes(call: HostCall) -> Iterator[KernelWork]:
    """The call's core, and its conversions of floats. Its other steps happen in the core's registers."""
    conversions = [node for node in call.nodes if isinstance(node.operator, ops.Quantize | ops.Dequantize)]
    for node in conversions:
        kernel = "quantize" if isinstance(node.operator, ops.Quantize) else "dequantize"
        yield KernelWork(kernel, node.output.type.size)
    others = [node for node in call.nodes if node not in conversions]
    if product := next((node for node in others if macs_of(node)), None):
        yield _product(product)
    elif others and not isinstance(others[0].operator, Custom):
        # What a custom kernel takes is unknown, and the estimate says so.
        classes = [node.operator.work for node in others if isinstance(node.operator, Primitive)]
        kernel = next((_BY_WORK[each] for each in classes if each in _BY_WORK), "elementwise")
        if kernel != "elementwise" or not conversions:
            yield KernelWork(kernel, max(_elements(others), *map(_pooled_values, others)))


def _product(node: Node) -> KernelWork:
    operator, (source, weights), result = node.operator, node.inputs[:2], node.output.type
    pixels, window, macs = result.size // result.shape[-1], 1, macs_of(node)
    if not source.dtype.is_integer:
        kernel = "float_product"
    elif isinstance(operator, ops.MatMul):
        kernel = "fully_connected" if weights.is_constant else "matmul"
    elif isinstance(operator, ops.DepthwiseConv2d):
        # With one input channel this is an ordinary convolution, and the libraries run it as one.
        kernel = "depthwise"
        if source.shape[-1] == 1:
            kernel, window = "convolution", macs // result.size
    elif isinstance(operator, ops.TransposeConv2d):
        # The kernel scatters each input pixel, and so multiplies none of the zeros between them.
        kernel, macs = "transpose_convolution", source.type.size // source.shape[-1] * weights.type.size
    else:
        window = math.prod(weights.shape[1:-1])
        kernel = "fully_connected" if pixels == 1 else "convolution"
    taps = pixels * window if window > 1 else 0
    weight_bytes = weights.dtype.packed_size(weights.type.size) if weights.is_constant else 0
    is_int16 = source.dtype.is_integer and source.dtype.bits > 8
    maps = source.dtype.packed_size(source.type.size + result.size) if kernel in _CONVOLUTIONS else 0
    return KernelWork(kernel, result.size, macs, taps, weight_bytes, maps, is_int16)


def _pooled_values(node: Node) -> int:
    """Windows that overlap read a value more than once."""
    operator = node.operator
    if not (isinstance(operator, Primitive) and operator.work.engine is EngineKind.POOLING):
        return 0
    return node.output.type.size * math.prod(getattr(operator, "kernel", ()))


def _elements(nodes: Sequence[Node]) -> int:
    """Of the largest tensor. A slice or a gather reads no more than it writes."""
    tensors = [tensor for node in nodes for tensor in node.outputs]
    tensors += [
        tensor
        for node in nodes
        if not isinstance(node.operator, ops.Slice | ops.Gather)
        for tensor in node.inputs[:1]
    ]
    return max((tensor.type.size for tensor in tensors), default=0)


def _by_formula(nodes: Sequence[Node], target: Target) -> int:
    """Without a library, the nodes are one kernel that passes once over its largest tensor."""
    host = target.host
    assert host.call_cycles and host.cycles_per_element and host.cycles_per_mac
    if isinstance(nodes[0].operator, Custom):
        return dispatch_cycles(target)
    tensors = [tensor for node in nodes for tensor in node.outputs]
    tensors += [
        tensor for node in nodes if not isinstance(node.operator, ops.Gather) for tensor in node.inputs[:1]
    ]
    elements = max((tensor.type.size for tensor in tensors), default=0)
    macs = sum(map(macs_of, nodes))
    cycles = host.call_cycles + elements * host.cycles_per_element + macs * host.cycles_per_mac
    return _on_npu_clock(cycles, target)


def _on_npu_clock(cycles: float, target: Target) -> int:
    return math.ceil(cycles * target.npu.clock_mhz / target.host.clock_mhz)
