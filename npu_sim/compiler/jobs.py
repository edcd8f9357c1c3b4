"""Joins fused operations into jobs, along the paths by which a target's engines stream into one another.

A job reads its inputs and writes its last result. No value between its operations reaches memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu_sim.compiler.placement import Placement, is_view
from npu_sim.ir import Graph, Layer, Shape, Tensor, ops
from npu_sim.ir.passes.fusion import FusionGroup, cut_steps, sole_readers


@dataclass(frozen=True)
class JobPart:
    """A fused operation on its engine, with the shapes in which the job computes it."""

    unit: FusionGroup
    engine: str
    input_shapes: tuple[Shape, ...]
    shape: Shape
    passed_on: int | None = None
    """The position of the input that the part before it passes on."""
    reshapes: tuple[FusionGroup, ...] = ()
    """The views between that part and this one, which the job makes needless."""


@dataclass(frozen=True)
class Job:
    parts: tuple[JobPart, ...]

    @property
    def result(self) -> Tensor:
        return self.parts[-1].unit.outputs[0]


def form_jobs(
    graph: Graph, units: Sequence[FusionGroup], placement: Placement, fuses_pools: bool
) -> list[FusionGroup | Job]:
    """The jobs, and the units that no engine runs, in an order in which they can run.

    A job takes the place of its last operation, by when the inputs of all the others exist too.
    """
    units = [piece for unit in units for piece in _cut_to_engines(unit, placement)]
    joiner = _Joiner(graph, placement, fuses_pools)
    for unit in units:
        joiner.add(unit)
    jobs = {job.parts[-1].unit: job for job in joiner.jobs()}
    inside = {each for job in jobs.values() for part in job.parts for each in (part.unit, *part.reshapes)}
    return [jobs.get(unit, unit) for unit in units if unit in jobs or unit not in inside]


def _cut_to_engines(unit: FusionGroup, placement: Placement) -> Iterator[FusionGroup]:
    """Steps that the core's engine lacks become an operation of their own, if another engine has them.

    Where the main array could run the whole unit, it does so unless memory can hold the value at the cut.
    """
    if placement.can_stream and not placement.has_first_choice(unit):
        for kept, rest in cut_steps(unit):
            pieces = list(_cut_to_engines(rest, placement))
            is_placed = placement.has_first_choice(kept) and all(map(placement.engine_of, pieces))
            if is_placed and not (placement.engine_of(unit) and placement.type_reason(kept.outputs)):
                yield from (kept, *pieces)
                return
    yield unit


class _Joiner:
    """Takes the units in order. Each continues a job that makes one of its inputs, or else starts one."""

    def __init__(self, graph: Graph, placement: Placement, fuses_pools: bool) -> None:
        self._placement, self._fuses_pools = placement, fuses_pools
        self._read_once = sole_readers(graph) if placement.can_stream else {}
        self._chains: list[list[JobPart]] = []
        self._open: dict[Tensor, tuple[int, tuple[FusionGroup, ...]]] = {}
        """For each value that could be passed on: the number of its chain, and the reshapes since its end."""

    def add(self, unit: FusionGroup) -> None:
        placement, operator = self._placement, unit.core.operator
        if isinstance(operator, ops.Reshape) and unit.inputs[0] in self._open:
            number, reshapes = self._open[unit.inputs[0]]
            self._offer(unit, number, (*reshapes, unit))
        if is_view(operator) or not placement.can_compute(unit):
            return
        offers = [(self._open[tensor], at) for at, tensor in enumerate(unit.inputs) if tensor in self._open]
        # Of two jobs that meet here, the later one continues, so that neither is held back.
        for (number, reshapes), position in sorted(offers, key=lambda offer: -offer[0][0]):
            if part := self._continuation(self._chains[number], unit, position, reshapes):
                self._chains[number].append(part)
                self._offer(unit, number)
                return
        if not placement.reading_reason(unit):
            shapes = tuple(tensor.shape for tensor in unit.core.inputs)
            self._chains.append([self._part(unit, shapes, unit.core.output.shape)])
            if not isinstance(operator, ops.Movement) and unit.outputs[0].type.size:
                self._offer(unit, len(self._chains) - 1)

    def jobs(self) -> Iterator[Job]:
        """Each chain, up to its last result of a type that memory can hold. The rest is the host's.

        A bare sum drives the accumulator at its own ports, as a test bench does, so any type will do.
        """
        for chain in self._chains:
            is_bare_sum = isinstance(chain[0].unit.core.operator, ops.ArraySum)
            while chain and not is_bare_sum and self._placement.type_reason(chain[-1].unit.outputs):
                chain.pop()
            if chain:
                yield Job(tuple(chain))

    def _offer(self, unit: FusionGroup, number: int, reshapes: tuple[FusionGroup, ...] = ()) -> None:
        if unit.outputs[0] in self._read_once:
            self._open[unit.outputs[0]] = number, reshapes

    def _part(
        self,
        unit: FusionGroup,
        input_shapes: tuple[Shape, ...],
        shape: Shape,
        passed_on: int | None = None,
        reshapes: tuple[FusionGroup, ...] = (),
    ) -> JobPart:
        engine = self._placement.engine_of(unit)
        assert engine is not None
        return JobPart(unit, engine, input_shapes, shape, passed_on, reshapes)

    def _continuation(
        self, chain: list[JobPart], unit: FusionGroup, position: int, reshapes: tuple[FusionGroup, ...]
    ) -> JobPart | None:
        """The unit as the next part of a chain whose result is its input `position`, if it can be that."""
        placement, last, core = self._placement, chain[-1], unit.core
        if not placement.streams_on(last.unit, unit) or placement.reading_reason(unit, position):
            return None
        # A stage takes the stream as its first input, and reads its operand from memory.
        if position and isinstance(core.operator, ops.Staged):
            return None
        if isinstance(core.operator, ops.Pool):
            if (
                self._fuses_pools
                and core.inputs[0].shape == last.shape
                and _can_pool(chain, core.operator, core.layer)
            ):
                return self._part(unit, (last.shape,), core.output.shape, position, reshapes)
        elif isinstance(core.operator, ops.Elementwise):
            shapes = [_seen_as(tensor.shape, core.output.shape, last.shape) for tensor in core.inputs]
            if None not in shapes and shapes[position] == last.shape:
                known = tuple(shape for shape in shapes if shape is not None)
                return self._part(unit, known, last.shape, position, reshapes)
        return None


def _seen_as(operand: Shape, result: Shape, shape: Shape) -> Shape | None:
    """An elementwise operand's shape once the result is reshaped to `shape`, if it then still broadcasts."""
    if result == shape:
        return operand
    if result[-1:] != shape[-1:] or math.prod(result) != math.prod(shape):
        return None
    if operand == result:
        return shape
    return (1,) * (len(shape) - 1) + operand[-1:] if math.prod(operand[:-1]) == 1 else None


def _can_pool(chain: list[JobPart], pool: ops.Pool, layer: Layer) -> bool:
    """A pool follows a convolution or elementwise work, unless its windows skip part of that result.

    Each tile reads and computes the pool's halo again, and a second feature map would pay for that too. So
    a job with a residual takes in a pool only as part of the same layer.
    """
    first = chain[0].unit.core.operator
    if not isinstance(first, ops.Convolution | ops.Elementwise):
        return False
    operands = (
        shape
        for part in (chain[1:] if isinstance(first, ops.Convolution) else chain)
        for at, shape in enumerate(part.input_shapes)
        if at != (part.passed_on or 0)
    )
    skips = any(stride > side for stride, side in zip(pool.stride, pool.kernel, strict=True))
    return not skips and (
        layer == chain[-1].unit.core.layer or all(math.prod(shape[:-1]) == 1 for shape in operands)
    )
