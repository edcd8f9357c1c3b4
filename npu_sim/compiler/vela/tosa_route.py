"""Partitions a graph: Vela gets the parts that it accepts, as TOSA, and the host gets the rest.

Vela has no CPU fallback for TOSA, and refuses a whole file for one operator. Which operators those
are is asked of Vela itself, by giving it each fused operation alone.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from npu_sim.compiler.placement import is_view
from npu_sim.compiler.vela.debug_database import Position, with_source_layers
from npu_sim.compiler.vela.installation import chosen_vela
from npu_sim.compiler.vela.process import VelaGraph, VelaOutput, VelaRefusalError, accepts, compile_file
from npu_sim.compiler.vela.settings import VelaSettings
from npu_sim.errors import InputError, UnsupportedError
from npu_sim.ethosu.configuration import Family
from npu_sim.ethosu.interface import with_interface
from npu_sim.formats.tosa.legalize import legalize
from npu_sim.formats.tosa.writer import operator_results, to_binary
from npu_sim.ir import DType, Graph, GraphBuilder, Layer, Node, Tensor, ops
from npu_sim.ir.graph import outside_inputs
from npu_sim.ir.passes.dead_code import remove_dead_code
from npu_sim.ir.passes.folding import fold_constants
from npu_sim.ir.passes.fusion import FusionGroup, fuse


def compile_in_parts(graph: Graph, settings: VelaSettings, is_tosa_file: bool = False) -> VelaGraph:
    """A TOSA file that Vela takes whole gets the program that its user would flash, mistakes included."""
    require_tosa_reader(settings, "This model must go to Vela as TOSA 1.0.")
    reasons: dict[Layer, str] = {}
    compiled, output = _partitioned(graph, settings, reasons, is_tosa_file)
    return VelaGraph(dataclasses.replace(compiled, arena_bytes=None), reasons, output=output)


def require_tosa_reader(settings: VelaSettings, context: str) -> None:
    """An older Vela would refuse every part, and the model would seem to belong on the host."""
    if vela := chosen_vela():
        builder = GraphBuilder()
        sample = builder.finish([builder.add(ops.Clamp(0, 1), builder.input("x", (1, 4, 4, 4), DType.INT8))])
        try:
            compile_file(to_binary(legalize(sample)[0]), ".tosa", settings)
        except VelaRefusalError as refusal:
            raise UnsupportedError(
                f"{context} Vela {vela.version} compiles no TOSA 1.0 for this target: {refusal}"
            ) from None


def _partitioned(
    graph: Graph, settings: VelaSettings, reasons: dict[Layer, str], is_tosa_file: bool = False
) -> tuple[Graph, VelaOutput | None]:
    """The compiled graph, and Vela's file if that holds the whole of it."""
    graph = remove_dead_code(graph)
    is_sound = is_tosa_file or not any(_known_mistake(node, settings.family) for node in graph.nodes)
    if is_sound and not any(map(_obstacle, graph.nodes)):
        with suppress(UnsupportedError):
            whole = _Partitioner(graph, graph.nodes, settings, reasons)
            return dataclasses.replace(graph, nodes=whole.compiled(graph.nodes)), whole.last_output
    # Weights that are computed from constants would look variable to Vela in a layer given alone.
    graph = fold_constants(graph)
    units = fuse(graph)
    partitioner = _Partitioner(graph, _nodes_of(units), settings, reasons)
    nodes = list(partitioner.partition(units))
    is_whole = partitioner.last_nodes == nodes
    return dataclasses.replace(graph, nodes=nodes), partitioner.last_output if is_whole else None


def _obstacle(node: Node) -> str | None:
    """The reason, if any, for which a node must run on the host without asking Vela."""
    if node.bodies:
        return "the host steers branches and loops"
    for tensor in (*node.inputs, *node.outputs):
        if tensor.dtype.is_float:
            return f"the NPU has no {tensor.dtype} tensors"
        if not tensor.type.size:
            return "the NPU has no empty tensors"
    return None


def _known_mistake(node: Node, family: Family) -> str | None:
    """Operators that Vela 5.2.0 accepts, but compiles to something else."""
    operator = node.operator
    if isinstance(operator, ops.Mul) and operator.shift >= 32:
        return "Vela would round this MUL twice"
    if family is Family.U85:
        return None
    if isinstance(operator, ops.ArithmeticRightShift) and not operator.round:
        return "Vela would round this shift, which must truncate"
    # The casts inside a lowered layer narrow only values that fit.
    is_cast = isinstance(operator, ops.Cast) and node.layer.kind.upper() == operator.name
    if is_cast and node.output.dtype.bits < node.inputs[0].dtype.bits:
        return "Vela would saturate this CAST, which must wrap"
    return None


def _nodes_of(units: Sequence[FusionGroup]) -> list[Node]:
    return [node for unit in units for node in unit.nodes]


class _Partitioner:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], settings: VelaSettings, reasons: dict[Layer, str]
    ) -> None:
        self._settings, self._reasons = settings, reasons
        self._results = set(graph.results)
        self._readers = dataclasses.replace(graph, nodes=list(nodes)).consumers()
        self._names = {tensor.name for tensor in self._readers}
        self._on_host: set[FusionGroup] = set()
        self._probed: set[FusionGroup] = set()
        self.last_output: VelaOutput | None = None
        self.last_nodes: list[Node] = []

    def partition(self, units: Sequence[FusionGroup]) -> Iterator[Node]:
        for unit in units:
            for node in unit.nodes:
                if reason := _obstacle(node) or _known_mistake(node, self._settings.family):
                    self._refuse(unit, reason)
        return self._placed(units)

    def compiled(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes of Vela's program for `nodes`. Raises UnsupportedError if it has none."""
        if all(is_view(node.operator) for node in nodes):
            return list(nodes)
        part = self._part(nodes)
        legal, holders = legalize(part)
        output = compile_file(to_binary(legal), ".tosa", self._settings)
        graph = with_source_layers(output.read_graph(), output.debug_database, _layers(part, legal, holders))
        try:
            self.last_nodes = self._spliced(with_interface(graph, part), part)
        except InputError as cause:
            raise VelaRefusalError(str(cause)) from None
        self.last_output = output
        return self.last_nodes

    def _placed(self, units: Sequence[FusionGroup]) -> Iterator[Node]:
        for group in self._groups(units):
            if group[0] not in self._on_host:
                yield from self._offered(group)
                continue
            for node in _nodes_of(group):
                bodies = [_partitioned(body, self._settings, self._reasons)[0] for body in node.bodies]
                yield node.with_bodies(bodies)

    def _offered(self, units: Sequence[FusionGroup]) -> Iterator[Node]:
        """Compile the units together. If Vela refuses, probe for the culprits, or else bisect."""
        with suppress(UnsupportedError):
            return iter(self.compiled(_nodes_of(units)))
        if len(units) == 1:
            self._refuse(units[0], _refusal(units[0]))
        else:
            self._probe([unit for unit in units if unit not in self._probed])
        if not self._on_host.isdisjoint(units):
            return self._placed(units)
        half = len(units) // 2
        return itertools.chain(self._offered(units[:half]), self._offered(units[half:]))

    def _probe(self, units: Sequence[FusionGroup]) -> None:
        self._probed.update(units)
        contents = {}
        for unit in units:
            if not isinstance(unit.core.operator, ops.Reshape | ops.Identity):
                try:
                    contents[unit] = to_binary(legalize(self._part(unit.nodes))[0])
                except UnsupportedError:
                    self._refuse(unit, "TOSA cannot state its arithmetic, so Vela cannot be given it")
        verdicts = accepts(list(contents.values()), self._settings) if contents else []
        for unit, is_accepted in zip(contents, verdicts, strict=True):
            if not is_accepted:
                self._refuse(unit, _refusal(unit))

    def _refuse(self, unit: FusionGroup, reason: str) -> None:
        self._on_host.add(unit)
        self._reasons.setdefault(unit.core.layer, reason)

    def _groups(self, units: Sequence[FusionGroup]) -> list[list[FusionGroup]]:
        """Alternate groups for the host and the NPU, as few as the dependences allow.

        Even levels are the host's. Each unit takes the first level of its side at which its inputs exist.
        """
        made_at: dict[Tensor, int] = {}
        levels: dict[int, list[FusionGroup]] = {}
        for unit in units:
            level = max((made_at.get(tensor, 0) for tensor in outside_inputs(unit.nodes)), default=0)
            level += level % 2 == (unit in self._on_host)
            made_at.update(dict.fromkeys(unit.outputs, level))
            levels.setdefault(level, []).append(unit)
        return [levels[level] for level in sorted(levels)]

    def _part(self, nodes: Sequence[Node]) -> Graph:
        inside = set(nodes)
        inputs = [tensor for tensor in outside_inputs(nodes) if not tensor.is_constant]
        outputs = [
            tensor
            for node in nodes
            for tensor in node.outputs
            if tensor in self._results or not inside.issuperset(self._readers[tensor])
        ]
        return Graph("main", inputs, outputs, list(nodes))

    def _spliced(self, compiled: Graph, part: Graph) -> list[Node]:
        """The compiled nodes, reading and writing the tensors of the graph that `part` was cut from."""
        outer = dict(zip(compiled.inputs + compiled.outputs, part.inputs + part.outputs, strict=True))
        for tensor in compiled.tensors():
            while tensor not in outer and tensor.name in self._names:
                tensor.name += "'"
            self._names.add(outer.setdefault(tensor, tensor).name)
        return [
            Node(n.operator, tuple(outer[t] for t in n.inputs), tuple(outer[t] for t in n.outputs), n.layer)
            for n in compiled.nodes
        ]


def _refusal(unit: FusionGroup) -> str:
    core = unit.core
    return f"Vela cannot put this {core.operator.name} of {core.inputs[0].type} on the NPU"


def _layers(part: Graph, legal: Graph, holders: dict[Tensor, Tensor]) -> dict[Position, Layer]:
    """The source layer of each operator in the TOSA file.

    Whatever a layer was rewritten to comes just before the operator that gives its result.
    """
    makers = {holders[tensor].name: node.layer for tensor, node in reversed(part.producers().items())}
    layers, layer = {}, part.nodes[-1].layer
    for position, result in reversed(list(enumerate(operator_results(legal)))):
        layers[0, position] = layer = makers.get(result, layer)
    return layers
