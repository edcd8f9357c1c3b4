"""Lowers one method of an ExecuTorch program to a graph, whose interface is in logical layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npu_sim.errors import InputError
from npu_sim.ethosu.segment import segments_of
from npu_sim.formats.executorch import ethos_u
from npu_sim.formats.executorch.context import LOWERINGS as LOWERINGS
from npu_sim.formats.executorch.instructions import MethodLowering, require_supported
from npu_sim.formats.executorch.program import Method, PteFile, TensorValue
from npu_sim.formats.executorch.vela_blocks import read_blocks
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Refusals
from npu_sim.formats.model_file import read_model_bytes
from npu_sim.formats.options import LoadOptions
from npu_sim.ir import Graph, MemoryPlan, Origin, Quantization, ops, require
from npu_sim.ir.passes.simplify import simplify


def read(path: Path, options: LoadOptions) -> Graph:
    return read_content(read_model_bytes(path), str(path), options)


def read_content(content: bytes, name: str, options: LoadOptions) -> Graph:
    """`content` is a .pte or a .bpte, and `name` is what messages call it."""
    if options.arithmetic is not None:
        raise InputError(
            f"{name} states its own rounding, so the arithmetic '{options.arithmetic}' cannot apply"
        )
    method = PteFile(content, name).method(options.function)
    with reading(name):
        require_supported(method)
        plan = _memory_plan(method)
        graph = simplify(_lower(method, plan))
    declared = [*method.interface("input").values(), *method.interface("output").values()]
    for tensor, (_, value) in zip((*graph.inputs, *graph.outputs), declared, strict=True):
        tensor.dim_order = None if value.dim_order == tuple(range(value.type.rank)) else value.dim_order
    graph.arena_bytes = plan.arena_bytes + method.record_bytes
    if segments_of(graph):
        for tensor in graph.tensors():
            tensor.plan = None if tensor.is_constant else plan
    return graph


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a broken rule or a refusal into an error that names the file."""
    refusals = Refusals()
    with refusals.collecting(name):
        yield
    refusals.raise_if_any(f"{name} cannot be loaded")


def _lower(method: Method, plan: MemoryPlan) -> Graph:
    lowering = MethodLowering(method, plan)
    builder, contents = lowering.builder, lowering.contents
    constant_methods = method.file.methods
    for name, (position, tensor) in method.interface("input").items():
        quantization = _stated_quantization(constant_methods, f"input{position}", tensor)
        value = builder.input(name, tensor.type.shape, tensor.type.dtype, quantization)
        contents.write(method.inputs[position], Expr(builder, value))
    lowering.lower(0, len(method.instructions))
    outputs = []
    with builder.layer("outputs", "OUTPUT"):
        for name, (position, tensor) in method.interface("output").items():
            result = contents.read(method.outputs[position])
            if not result.tensor.origin or result.tensor in outputs:
                result = result.emit(ops.Identity(), quantization=result.quantization)
            builder.rename(result.tensor, name)
            result.tensor.origin = Origin(name, result.shape, result.dtype)
            stated = _stated_quantization(constant_methods, f"output{position}", tensor)
            outputs.append(result.annotate(stated or result.quantization).tensor)
        contents.update_states()
    require(outputs, f"the method '{method.name}' returns no tensor")
    return builder.finish(outputs)


def _stated_quantization(methods: dict[str, Method], prefix: str, tensor: TensorValue) -> Quantization | None:
    """The passes that leave an integer interface keep its parameters in methods that return a constant."""
    getters = (methods.get(f"{prefix}_{suffix}") for suffix in ("scale", "zp"))
    match [each.value(each.outputs[0]) for each in getters if each and each.outputs]:
        case [float(scale), int(zero_point)] if tensor.type.dtype.is_integer and 0 < scale < float("inf"):
            return Quantization(scale, zero_point)
    return None


def _memory_plan(method: Method) -> MemoryPlan:
    """The planned arenas, the inputs and outputs outside them, and one scratch that the delegates share."""
    delegates = (method.delegate(index) for index in range(method.delegate_count))
    blocks = [
        read_blocks(each.content, method.file.named_data) for each in delegates if ethos_u.is_compiled(each)
    ]
    interface = [*method.interface("input").values(), *method.interface("output").values()]
    unplanned = sum(tensor.type.nbytes for _, tensor in interface if not tensor.address)
    scratch = max((each.scratch_bytes for each in blocks), default=0)
    return MemoryPlan(method.planned_bytes + unplanned + scratch, sum(len(each.constants) for each in blocks))
