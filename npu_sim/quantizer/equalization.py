"""Remedies for outlier channels, which would take up the whole range of a convolution's int8 operand.

The operand becomes (x - offset) / divisor for each channel. The weights are multiplied by the divisors and
the bias takes the offsets, so the function stays the same. That covers SmoothQuant's migration of scale into
the weights, the centring of channels, and folding a LayerNorm's gain. The choice minimises the predicted
noise of operand and weights together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_sim.ir import DType, Layer, Node, Tensor, ops
from npu_sim.quantizer.calibration import ChannelStatistics, Range
from npu_sim.quantizer.chains import Chain, ClampedGain
from npu_sim.quantizer.def_use import DefUse, is_node

_STRENGTHS = (0.3, 0.5, 0.7, 0.85)
"""SmoothQuant's alpha: the share of a channel's range that moves into the weights."""
_MARGIN, _LOUD = 1.25, 0.8
"""One channel's range rests on far fewer values than a tensor's, and a quiet channel may respond to a feature
that calibration lacked. So each is given this margin over at least this quantile of the channels' ranges."""
_WORTH_A_STEP = 0.8
"""The noise must fall to this share, or the MUL is left out."""


@dataclass(frozen=True, eq=False)
class Equalization:
    """The operand is `gain * source + shift`, and the original one is `divisor * operand + offset`."""

    source: Tensor
    layer: Layer | None
    """The layer whose gain and bias this takes the place of, if any."""
    gain: np.ndarray
    shift: np.ndarray
    divisor: np.ndarray
    offset: np.ndarray
    range: Range
    dtype: DType

    @property
    def is_identity(self) -> bool:
        return self.layer is None and bool((self.divisor == 1).all())


class Affine(NamedTuple):
    """A tensor as `gain * source + bias` along its channels, but for its shape."""

    source: Tensor
    gain: np.ndarray
    bias: np.ndarray
    layer: Layer | None = None


class Sensitivity(NamedTuple):
    """For each channel of a convolution, the output noise that noise of unit variance there causes."""

    operand: np.ndarray
    result: np.ndarray


class Candidate(NamedTuple):
    equalization: Equalization
    operand_noise: float
    weight_noise: float


def unreshaped(def_use: DefUse, tensor: Tensor) -> Tensor:
    """The earliest tensor that has the same values and the same channels."""
    while isinstance(chain := def_use.producers.get(tensor), Chain):
        if chain.as_clamped_gain() != ClampedGain() or chain.root.shape[-1:] != tensor.shape[-1:]:
            break
        tensor = chain.root
    return tensor


def as_affine(def_use: DefUse, tensor: Tensor) -> Affine:
    """Looks back through a constant bias and gain for each channel, such as end a normalisation."""
    channels = tensor.shape[-1] if tensor.shape else 1
    found = Affine(tensor, np.ones(channels), np.zeros(channels))
    for kind in (ops.Add, ops.Mul):
        step = def_use.producers.get(found.source)
        if step and is_node(step, kind):
            source, constant = sorted(step.inputs, key=lambda each: each.is_constant)
            terms = constant.data
            if terms is None or source.shape != tensor.shape or not np.isfinite(terms).all():
                break
            if terms.size == channels and terms.shape[-1:] == (channels,):
                found = found._replace(source=source, layer=step.layer)
                values = terms.ravel().astype(np.float64)
                found = found._replace(bias=values) if kind is ops.Add else found._replace(gain=values)
    return found


def can_equalize(node: Node) -> bool:
    return (
        isinstance(node.operator, ops.Convolution)
        and node.inputs[1].is_constant
        and (not isinstance(node.operator, ops.DepthwiseConv2d))
    )


class Equalizer:
    """Chooses one operand for all the convolutions that read a tensor."""

    def __init__(
        self,
        affine: Affine,
        plain: Tensor,
        range_: Range,
        channels: ChannelStatistics,
        readers: Sequence[tuple[Node, Sensitivity]],
    ) -> None:
        self._affine, self._plain, self._range, self._variance = affine, plain, range_, channels.variance
        # A percentile may have cut the tensor's range.
        self._low, self._high = np.clip([channels.low, channels.high], range_.low, range_.high)
        self._weights = np.concatenate([_channel_peaks(node) for node, _ in readers])
        self._operand = np.sum([sensitivity.operand for _, sensitivity in readers], axis=0)
        # A convolution adds one error for each tap of its kernel.
        self._result = np.concatenate([each.result * _taps(node) for node, each in readers])
        # Padding stands for 0 in every channel, so it cannot be shifted.
        self._may_shift = affine.layer is not None and not any(_is_padded(node) for node, _ in readers)

    def unchanged(self, dtype: DType) -> Candidate:
        ones, zeros = np.ones_like(self._low), np.zeros_like(self._low)
        return self._priced(Equalization(self._plain, None, ones, zeros, ones, zeros, self._range, dtype))

    def best(self, dtype: DType) -> Candidate:
        def noise(candidate: Candidate) -> float:
            return candidate.operand_noise + candidate.weight_noise

        unchanged = self.unchanged(dtype)
        best = min(map(self._priced, self._candidates(dtype)), key=noise, default=unchanged)
        return best if noise(best) < _WORTH_A_STEP * noise(unchanged) else unchanged

    def _candidates(self, dtype: DType) -> Iterator[Equalization]:
        affine, zeros = self._affine, np.zeros_like(self._low)
        if affine.layer and np.abs(affine.gain).min() > 1e-3 * np.abs(affine.gain).max():
            offset = affine.bias if self._may_shift else zeros
            ends = (np.array([self._low, self._high]) - offset) / affine.gain
            yield self._equalization(affine.gain, offset, Range(float(ends.min()), float(ends.max())), dtype)
        offset = (self._low + self._high) / 2 if self._may_shift else zeros
        below, above = (
            _MARGIN * np.maximum(side, np.quantile(side, _LOUD))
            for side in (offset - self._low, self._high - offset)
        )
        reach, weights = np.maximum(below, above), self._weights.max(axis=0)
        weights = np.maximum(weights, np.median(weights) / 16)
        if reach.min() > 0 and weights.min() > 0:
            for strength in _STRENGTHS:
                divisor = reach**strength / weights ** (1 - strength)
                range_ = Range(-float((below / divisor).max()), float((above / divisor).max()))
                yield self._equalization(divisor, offset, range_, dtype)

    def _equalization(
        self, divisor: np.ndarray, offset: np.ndarray, range_: Range, dtype: DType
    ) -> Equalization:
        source, gain, bias, layer = self._affine
        return Equalization(
            source, layer, gain / divisor, (bias - offset) / divisor, divisor, offset, range_, dtype
        )

    def _priced(self, equalization: Equalization) -> Candidate:
        """Rounding to a step adds noise of variance step**2 / 12. The weights are taken to have 8 bits."""
        (low, high, _), squares = equalization.range, equalization.divisor**2
        is_int8 = equalization.dtype is DType.INT8
        step = (max(high, 0) - min(low, 0)) / 255 if is_int8 else equalization.range.peak / (1 << 14)
        weight_steps = (self._weights * np.abs(equalization.divisor).astype(np.float32)).max(axis=1) / 127
        operand_noise = step**2 * (self._operand @ squares)
        weight_noise = (self._result @ weight_steps.astype(np.float64) ** 2) * (
            self._variance / squares
        ).sum()
        return Candidate(equalization, float(operand_noise) / 12, float(weight_noise) / 12)


def _channel_peaks(node: Node) -> np.ndarray:
    """The largest weight from each input channel to each output channel."""
    weights = node.inputs[1].data
    assert weights is not None
    return np.abs(weights).reshape(len(weights), -1, weights.shape[-1]).max(axis=1)


def _taps(node: Node) -> int:
    shape = node.inputs[1].shape
    return node.inputs[1].type.size // (shape[0] * shape[-1])


def _is_padded(node: Node) -> bool:
    return isinstance(node.operator, ops.Convolution) and any(node.operator.pad)
