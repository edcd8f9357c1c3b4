"""Lowers a method's instructions: each kernel call, delegate call and branch becomes one layer."""

from collections.abc import Sequence

import numpy as np

from npu_sim import limits
from npu_sim.formats.executorch import ethos_u, tosa_delegate
from npu_sim.formats.executorch.arena import Contents, view_as
from npu_sim.formats.executorch.context import LOWERINGS, Argument, lower_kernel
from npu_sim.formats.executorch.program import Method, TensorValue, ValueList
from npu_sim.formats.kit.expression import Expr
from npu_sim.formats.kit.registry import Refusals, refuse
from npu_sim.formats.tosa.fields import Record
from npu_sim.ir import DType, Graph, GraphBuilder, MemoryPlan, Origin, ops, require

_VIEW = "executorch_prim::et_view"
_OTHER_INSTRUCTIONS = {"MoveCall": "move", "JumpFalseCall": "cond", "FreeCall": "free"}


def kind_of(method: Method, instruction: Record) -> str:
    """The operator with its overload, or the delegate's backend."""
    kind, item = instruction["item_type"], instruction["item"]
    require(isinstance(item, dict), f"an instruction is of the unknown kind {kind}, or is empty")
    if kind == "KernelCall":
        return ".".join(filter(None, method.operator(item["index"])))
    return method.backend(item["index"]) if kind == "DelegateCall" else _OTHER_INSTRUCTIONS[kind]


def require_supported(method: Method) -> None:
    refusals = Refusals()
    for position, instruction in enumerate(method.instructions):
        with refusals.collecting(f"instruction {position}"):
            kind = kind_of(method, instruction)
            if instruction["item_type"] == "DelegateCall":
                if kind not in (*ethos_u.BACKENDS, tosa_delegate.BACKEND):
                    refuse(f"the delegate {kind} is not supported; export for Ethos-U, TOSA or no delegate")
            elif instruction["item_type"] == "KernelCall" and not (
                LOWERINGS.supports(_out_variant(kind)) or kind.startswith(_VIEW)
            ):
                refuse(f"the operator {kind} is not supported")
    refusals.raise_if_any(f"{method.file.name} cannot be loaded")


def _out_variant(kind: str) -> str:
    """An operator that works in place, such as `aten::copy_`, has the lowering of its out variant."""
    name, _, overload = kind.partition(".")
    if LOWERINGS.supports(kind) or not name.endswith("_"):
        return kind
    return f"{name[:-1]}.out" if overload in ("", "Tensor") else f"{name[:-1]}.{overload}_out"


class MethodLowering:
    """Builds the graph of a method, or of one of its branches."""

    def __init__(self, method: Method, plan: MemoryPlan, outside: "MethodLowering | None" = None) -> None:
        self._method, self._plan = method, plan
        self._depth: int = outside._depth + 1 if outside else 0
        limits.check_limit("the nesting of control flow", self._depth, limits.NESTING_DEPTH)
        self.builder = GraphBuilder(method.name)
        self.contents: Contents = Contents(method, self.builder, outside.contents if outside else None)
        self._moved: list[int] = []

    def lower(self, start: int, stop: int) -> None:
        position = start
        while position < stop:
            refusals = Refusals()
            instruction = self._method.instructions[position]
            kind = kind_of(self._method, instruction)
            with refusals.collecting(f"instruction {position} ({kind})"):
                position = self._instruction(instruction, kind, position, stop)
            refusals.raise_if_any(f"{self._method.file.name} cannot be loaded")

    def _instruction(self, instruction: Record, kind: str, position: int, stop: int) -> int:
        """Gives the position of the next instruction."""
        item = instruction["item"]
        match instruction["item_type"]:
            case "KernelCall":
                name = f"{kind.partition('::')[2].partition('.')[0].strip('_')}_{position}"
                with self.builder.layer(name, kind):
                    self._kernel(kind, item["args"], name)
            case "DelegateCall":
                self._delegate(item["index"], item["args"])
            case "MoveCall":
                self.contents.alias(item["destination"], item["source"])
                self._moved.append(item["destination"])
            case "JumpFalseCall":
                return self._jump(item, position, stop)
        return position + 1

    def _kernel(self, kind: str, indices: Sequence[int], name: str) -> None:
        """A call lists the arguments, then the out tensors if it has any, then the returned value."""
        method, contents = self._method, self.contents
        *arguments, returned = indices
        if kind.startswith(_VIEW):
            base, view = method.tensor(arguments[0]), method.tensor(returned)
            self._assign([returned], [view_as(base, contents.read(arguments[0]), view)], name)
            return
        value = method.value(returned)
        outputs = list(value.indices) if isinstance(value, ValueList) else [returned]
        is_in_place = kind.partition(".")[0].endswith("_")
        if not is_in_place and arguments[-len(outputs) :] == outputs:
            del arguments[-len(outputs) :]
        elif isinstance(value, ValueList) and method.value(arguments[-1]) == value:
            del arguments[-1]
        types = [method.tensor(index).type for index in (arguments[:1] if is_in_place else outputs)]
        count = len(arguments)
        while kind.startswith("cortex_m::") and count > 1 and self._is_scratch(arguments[count - 1]):
            count -= 1
        values = [self._argument(index) for index in arguments[:count]]
        values += [self._scratch(method.tensor(index)) for index in arguments[count:]]
        results = lower_kernel(self.builder, _out_variant(kind), values, types)
        if is_in_place:
            contents.update(arguments[0], results[0])
            contents.alias(returned, arguments[0])
        else:
            self._assign(outputs, results, name)

    def _argument(self, index: int, is_item: bool = False) -> Argument:
        value = self._method.value(self.contents.resolve(index))
        if isinstance(value, ValueList):
            require(not is_item, f"value {index} is a list inside a list")
            return [None if each == -1 else self._argument(each, True) for each in value.indices]
        if isinstance(value, TensorValue):
            return self.contents.read(index)
        return list(value) if isinstance(value, tuple) else value

    def _is_scratch(self, index: int) -> bool:
        """A CMSIS-NN kernel's last arguments may be working memory, which is planned but never written."""
        tensor = self._method.value(index)
        return isinstance(tensor, TensorValue) and tensor.data is None and not self.contents.is_written(index)

    def _scratch(self, tensor: TensorValue) -> Expr:
        zeros = np.broadcast_to(np.zeros((), tensor.type.dtype.numpy), tensor.type.shape)
        return Expr(self.builder, self.builder.constant(zeros, tensor.type.dtype))

    def _delegate(self, number: int, indices: Sequence[int]) -> None:
        method, name = self._method, f"delegate_{number}"
        delegate, tensors = method.delegate(number), [method.tensor(index) for index in indices]
        if not ethos_u.is_compiled(delegate):
            call = tosa_delegate.TosaDelegateCall(delegate, name, tensors)
            count = call.input_count
            results = call.lower(self.builder, [self.contents.read(index) for index in indices[:count]])
        else:
            with self.builder.layer(name, "ethos-u") as layer:
                compiled = ethos_u.EthosUCall(delegate, method.file, tensors)
                count = compiled.input_count
                inputs = [self.contents.read(index) for index in indices[:count]]
                results = compiled.lower(self.builder, layer, inputs, self._plan)
        self._assign(indices[count:], results, name)

    def _assign(self, indices: Sequence[int], results: Sequence[Expr], name: str) -> None:
        for position, (index, result) in enumerate(zip(indices, results, strict=True)):
            self.contents.write(index, result)
            tensor = result.tensor
            if not (tensor.origin or tensor.is_constant) and tensor.name.startswith(f"{name}/"):
                self.builder.rename(tensor, f"{name}:{position}" if position else name)
                tensor.origin = Origin(tensor.name, tensor.shape, tensor.dtype)

    def _jump(self, jump: Record, position: int, stop: int) -> int:
        """`torch.cond` is a jump over the first branch, which ends with a jump over the second."""
        middle = jump["destination"]
        last = self._method.instructions[middle - 1] if position + 1 < middle <= stop else None
        if not (
            last
            and last["item_type"] == "JumpFalseCall"
            and self._method.value(last["item"]["condition"]) is False
            and middle <= (end := last["item"]["destination"]) <= stop
        ):
            refuse("of control flow, only torch.cond is supported")
        name = f"cond_{position}"
        with self.builder.layer(name, "cond"):
            condition = self._argument(jump["condition"])
            if not isinstance(condition, Expr):
                condition = Expr(self.builder, self.builder.constant(bool(condition), DType.BOOL))
            branches = [MethodLowering(self._method, self._plan, self) for _ in range(2)]
            branches[0].lower(position + 1, middle - 1)
            branches[1].lower(middle, end)
            outputs = [index for index in dict.fromkeys(branches[0]._moved) if index in branches[1]._moved]
            graphs = [each._finish_branch(outputs) for each in branches]
            captured = list(dict.fromkeys(t for each in branches for t in each.contents.captured))
            for graph, branch in zip(graphs, branches, strict=True):
                own = branch.contents.captured
                graph.inputs = [
                    own.get(t) or branch.builder.input(t.name, t.shape, t.dtype) for t in captured
                ]
            results = self.builder.add_node(ops.CondIf(*graphs), [condition.reshape().tensor, *captured])
            self._assign(outputs, [Expr(self.builder, result) for result in results], name)
        return end

    def _finish_branch(self, outputs: Sequence[int]) -> Graph:
        with self.builder.layer("outputs", "OUTPUT"):
            return self.builder.finish(
                [self.contents.read(index).emit(ops.Identity()).tensor for index in outputs]
            )
