"""The parts of a tensor to which errors may be confined, and the traits that a wrong layer may have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npu_sim.check.computation import BoundStage, Computation, unbound
from npu_sim.check.mismatch.evidence import Observation, Trial
from npu_sim.check.mismatch.step_faults import Rescaler
from npu_sim.check.mismatch.sum_faults import INPUT, WEIGHTS, multiplies, zero_point_of
from npu_sim.fixedpoint.accumulator import bits_needed, wrap
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.ir import Context, TensorType, ops
from npu_sim.ir.access import windowed_axes
from npu_sim.ir.ops.convolution import Convolution
from npu_sim.ir.ops.pooling import Pool
from npu_sim.ir.ops.sums import widen

Mask = np.ndarray | bool
_GROUPS = (2, 4, 8, 16, 32, 64)
_NEAREST = ("single", "double", "double-up", "half-down")


class Locus(NamedTuple):
    """A part of a tensor to which errors could be confined, such as its last channel."""

    text: str
    mask: Callable[[Observation], Mask]
    """It broadcasts to the tensor's shape."""

    def of(self, seen: Observation) -> np.ndarray:
        return np.broadcast_to(self.mask(seen), seen.wrong.shape)

    def holds(self, seen: Observation) -> bool:
        return bool(self.of(seen)[seen.wrong].all())


def regions(wrong: Sequence[Observation]) -> Iterator[Locus]:
    """Of two that tell as much, the earlier is named."""
    yield from _by_channel(wrong)
    yield Locus("borders that read padding", partial(_reads_padding, range(6)))
    for edge, side in enumerate(("right", "left", "bottom", "top")):
        yield Locus(f"borders that read padding, on the {side}", partial(_reads_padding, [edge]))
    yield Locus("ties of the rounding", partial(_ties, lambda values: True))
    yield Locus("negative ties", partial(_ties, lambda values: values < 0))
    yield Locus("positive ties", partial(_ties, lambda values: values > 0))
    yield Locus("values that should saturate", partial(_saturated, True, True))
    yield Locus("values that should saturate at the lower limit", partial(_saturated, True, False))
    yield Locus("values that should saturate at the upper limit", partial(_saturated, False, True))
    yield Locus("sums with a weight of -128", partial(_has_least, WEIGHTS))
    yield Locus("sums with the least value of the input's type", partial(_has_least, INPUT))
    yield Locus("negative sums", partial(_of_sums, lambda sums: sums < 0))
    yield Locus("sums that are not negative", partial(_of_sums, lambda sums: sums >= 0))
    if all(each.trial and _has_sums(each) for each in wrong):
        sums = np.concatenate([widen(each.trial.sums)[each.wrong] for each in wrong if each.trial])
        if bits := bits_needed(0, int(np.where(sums < 0, ~sums, sums).min())) - 1:
            yield Locus(f"sums of more than {bits} bits", partial(_of_sums, lambda s: wrap(s, bits) != s))
    yield Locus("values that should be negative", lambda seen: seen.expected < 0)
    yield from _by_place(wrong)


def tile_regions(wrong: Sequence[Observation], layers: Sequence[Sequence[Observation]]) -> Iterator[Locus]:
    if any(each.tiles is None for layer in layers for each in layer):
        return
    ends = [max(int(np.asarray(each.tiles).max()) for each in layer) for layer in layers]
    last = {each: end for layer, end in zip(layers, ends, strict=True) for each in layer}
    tile = int(np.broadcast_to(np.asarray(wrong[0].tiles), wrong[0].wrong.shape)[wrong[0].wrong][0])
    yield Locus(f"one tile, number {tile}", lambda seen: np.asarray(seen.tiles) == tile)
    yield Locus("a layer's last tile", lambda seen: np.asarray(seen.tiles) == last.get(seen, -1))
    yield Locus("tiles after a layer's first", lambda seen: np.asarray(seen.tiles) > 0)
    yield Locus("tiles with odd numbers", lambda seen: np.asarray(seen.tiles) % 2 == 1)


def _along(axis: int, rule: Callable[[np.ndarray, int], Mask], seen: Observation) -> Mask:
    """`rule` takes the positions on an axis, which is counted from the last, and their number."""
    if seen.wrong.ndim < max(-axis, 2):  # A memory image has no channels.
        return False
    extent = seen.wrong.shape[axis]
    return rule(np.arange(extent).reshape(-1, *[1] * (-1 - axis)), extent)


def _by_channel(wrong: Sequence[Observation]) -> Iterator[Locus]:
    def region(text: str, rule: Callable[..., Mask], *given: int) -> Locus:
        return Locus(text, partial(_along, -1, partial(rule, *given)))

    first = int(np.nonzero(wrong[0].wrong)[-1][0])
    yield region("the last channel", lambda at, count: at == count - 1)
    yield region(f"channel {first}", lambda at, _: at == first)
    for size in _GROUPS:
        yield region(f"channels {first % size} modulo {size}", lambda n, at, _: at % n == first % n, size)
        yield region(
            f"channels after the last whole group of {size}", lambda n, at, count: at >= count // n * n, size
        )
    for size in (1, *_GROUPS, 128, 256):
        yield region(f"channels from {size} on", lambda n, at, _: at >= n, size)


def _by_place(wrong: Sequence[Observation]) -> Iterator[Locus]:
    def flat(rule: Callable[..., np.ndarray], *given: int) -> Callable[[Observation], Mask]:
        return lambda seen: rule(*given, np.arange(seen.wrong.size).reshape(seen.wrong.shape))

    def on_border(seen: Observation) -> Mask:
        rows, columns = (
            _along(axis, lambda at, count: (at == 0) | (at == count - 1), seen) for axis in (-3, -2)
        )
        return rows | columns

    for name, axis in (("column", -2), ("row", -3)):
        yield Locus(f"the first {name}", partial(_along, axis, lambda at, _: at == 0))
        yield Locus(f"the last {name}", partial(_along, axis, lambda at, count: at == count - 1))
    yield Locus("the border: the first and last rows and columns", on_border)
    yield Locus("batches after the first", partial(_along, -4, lambda at, _: at > 0))
    yield Locus("the first value of a dump", flat(lambda at: at == 0))
    yield Locus("the last value of a dump", flat(lambda at: at == at.size - 1))
    first = int(wrong[0].wrong.argmax())
    for size in _GROUPS:
        yield Locus(
            f"values {first % size} modulo {size} of a dump", flat(lambda n, at: at % n == first % n, size)
        )
        yield Locus(
            f"values after a dump's last whole group of {size}",
            flat(lambda n, at: at >= at.size // n * n, size),
        )


def _has_sums(seen: Observation) -> bool:
    """Whether each value comes from one integer result of the operation's core."""
    trial = seen.trial
    if not trial or trial.position_of(seen.name) is None:
        return False
    return trial.sums.dtype.kind == "i" and trial.sums.shape == seen.wrong.shape


def _of_sums(rule: Callable[[np.ndarray], np.ndarray], seen: Observation) -> Mask:
    return rule(widen(seen.trial.sums)) if seen.trial and _has_sums(seen) else False


def _reads_padding(edges: Sequence[int], seen: Observation) -> Mask:
    """The edges are counted from the last: right, left, bottom, top, and then those of the depth."""
    trial, found = seen.trial, np.zeros(seen.wrong.shape, bool)
    if not trial or not isinstance(trial.computation.operator, Convolution | Pool):
        return False
    if trial.position_of(seen.name) is None:
        return False
    computation = trial.computation
    pattern = computation.operator.access_pattern([each.values.shape for each in computation.inputs])
    for at, axis in enumerate(reversed(windowed_axes(pattern[0]))):
        starts = np.indices(found.shape, sparse=True)[axis.axis or 0] * axis.step
        found |= (starts + axis.last >= axis.extent) & (2 * at in edges)
        found |= (starts + axis.first < 0) & (2 * at + 1 in edges)
    return found


def _step_inputs(seen: Observation) -> Iterator[tuple[Any, np.ndarray, TensorType, Context]]:
    """Each output step that lies before the tensor: its operator, input, result type and context."""
    if not (seen.trial and _has_sums(seen)):
        return
    values, context = seen.trial.sums, Context(seen.trial.datapath)
    for at, step in enumerate(seen.trial.computation.operation.after[: seen.trial.position_of(seen.name)]):
        if values.dtype.kind in "iu":
            yield step.operator, values, TensorType(values.shape, step.dtype), context
        values = seen.trial.onwards(values, at, at + 1)


def _ties(has_sign: Callable[[np.ndarray], Mask], seen: Observation) -> Mask:
    """Values that depend on the rule for rounding to the nearest."""
    found = np.zeros(seen.wrong.shape, bool)
    for operator, values, result, context in _step_inputs(seen):
        if isinstance(operator, ops.Rescale):
            right = Rescaler.of(operator, context, values)
            results = [replace(right, rule=rule).scaled() for rule in _NEAREST]
            found |= np.any([each != results[0] for each in results], 0) & has_sign(
                right.values - right.input_zp
            )
        elif isinstance(unbound(operator), ops.ElementwiseStage):
            rules = Rounding.SINGLE, Rounding.HALF_AWAY, Rounding.HALF_EVEN
            results = [_with_rounding(operator, rule).compute(context, [values], result) for rule in rules]
            found |= np.any([each != results[0] for each in results], 0) & has_sign(2 * widen(results[0]) - 1)
    return found


def _with_rounding(operator: Any, rule: Rounding) -> Any:
    if isinstance(operator, BoundStage):
        return replace(operator, operator=_with_rounding(operator.operator, rule))
    return (
        operator
        if isinstance(operator, ops.StageRelu)
        else replace(operator, stage=replace(operator.stage, rounding=rule))
    )


def _saturated(low: bool, high: bool, seen: Observation) -> Mask:
    found = np.zeros(seen.wrong.shape, bool)
    if seen.dtype.is_integer:
        found |= (seen.expected == seen.dtype.range[0]) & low | (seen.expected == seen.dtype.range[1]) & high
    for operator, values, _, context in _step_inputs(seen):
        if isinstance(operator, ops.Rescale):
            operator = Rescaler.of(operator, context, values)
            values = operator.scaled()
        if isinstance(operator, Rescaler | ops.Clamp):
            found |= (values < operator.low) & low | (values > operator.high) & high
    return found


def _has_least(operand: int, seen: Observation) -> Mask:
    """Counts the terms with such an operand, by running the operation on flags."""
    if not (seen.trial and _has_sums(seen) and multiplies(seen.trial.computation)):
        return False
    computation = seen.trial.computation
    operator, flags = computation.operator, []
    assert isinstance(operator, ops.Accumulating)
    for at, each in enumerate(computation.inputs[:2]):
        least = -128 if at == WEIGHTS else each.dtype.range[0]
        flags.append(widen((each.values == least) | (at != operand)) + zero_point_of(computation, at))
    return operator.accumulate(flags, TensorType(computation.shape, computation.operation.core.dtype)) != 0


def traits_of(trial: Trial) -> Iterator[str]:
    """Each completes "only layers ..."."""
    computation: Computation = trial.computation
    operator = computation.operator
    yield f"of {operator.name}"
    yield from (f"with {each.dtype} inputs" for each in computation.inputs[:1])
    yield f"with {computation.operation.pipeline[-1].dtype} outputs"
    for name, text in (("stride", "a stride"), ("dilation", "a dilation")):
        yield from [f"with {text}"] * (max(getattr(operator, name, (1,))) > 1)
    yield from ["with padding"] * any(np.ravel(getattr(operator, "pad", ())))
    yield from ["with an input zero point"] * bool(zero_point_of(computation, INPUT))
    yield from ["with a weight zero point"] * bool(zero_point_of(computation, WEIGHTS))
    yield from ["that resume partial sums"] * (computation.partial_sums is not None)
    if isinstance(operator, ops.DepthwiseConv2d) and computation.inputs[WEIGHTS].values.shape[3] > 1:
        yield "with a depth multiplier"
    for step in computation.named_steps().values():
        yield f"with a {unbound(step.operator).name} step"
        if isinstance(step.operator, ops.Rescale):
            yield f"that round by the rule '{trial.datapath.rounding_for(step.operator.rounding)}'"
            yield from ["with a multiplier for each channel"] * step.operator.per_channel
            yield from ["with an output zero point"] * bool(step.operator.output_zp)
