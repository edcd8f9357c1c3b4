"""The last step of an SSD detector: decoding boxes, and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu_sim import limits
from npu_sim.ir import Context, DType, Shape, TensorType, WorkClass, access, require
from npu_sim.ir.access import AccessPattern
from npu_sim.ir.ops import rules
from npu_sim.ir.ops.rules import Typed

_MOST_COMPARISONS = 1 << 28
_MOST_SELECTIONS = 1 << 17


@dataclass(frozen=True, kw_only=True)
class DetectionPostProcess(Typed):
    """Takes box encodings [N, A, 4], class scores [N, A, C] and anchors [N, A, 4], each as y, x, h and w.

    The result [N, `count`, 7] has the best detections first: ymin, xmin, ymax, xmax, class, score, and how
    many there are. The other rows hold zeros and that number. Equal scores keep their order.
    """

    name = "DETECTION_POST_PROCESS"
    work = WorkClass.TRANSCENDENTAL
    arity = 3
    tosa_types = ()
    extra_types = (DType.FP32,)

    count: int
    scales: tuple[float, ...]
    """What the encodings are divided by."""
    score_threshold: float
    iou_threshold: float
    per_class: int | None = None
    """The most detections of each class, suppressed class by class. None gives a box only its best class."""

    def access_pattern(self, inputs: Sequence[Shape]) -> AccessPattern:
        return [(access.identical(shape[0], 0), *map(access.whole, shape[1:])) for shape in inputs]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        for operand, role in zip(inputs, ("box encodings", "scores", "anchors"), strict=True):
            rules.require_rank(operand, 3, role)
            rules.require_type(operand, self.extra_types)
        boxes, scores, anchors = (each.shape for each in inputs)
        require(
            boxes == anchors == (*scores[:2], 4),
            f"the boxes {list(boxes)}, scores {list(scores)} and anchors {list(anchors)} do not agree",
        )
        require(0 < self.iou_threshold <= 1, f"the IoU threshold must be in (0, 1], not {self.iou_threshold}")
        require(min(self.count, 1 if self.per_class is None else self.per_class) > 0, "allows no detection")
        selections = min(self.count, self.per_class or self.count, scores[1])
        selections *= scores[0] * (scores[2] if self.per_class else 1)
        limits.check_limit("the number of boxes to select", selections, _MOST_SELECTIONS)
        limits.check_limit("the number of pairs of boxes", selections * scores[1], _MOST_COMPARISONS)
        return TensorType((boxes[0], self.count, 7), DType.FP32)

    def compute(self, context: Context, inputs: Sequence[np.ndarray], result: TensorType) -> np.ndarray:
        detections = np.zeros(result.shape, np.float32)
        with np.errstate(all="ignore"):
            for rows, encodings, scores, anchors in zip(detections, *inputs, strict=True):
                boxes = self._decoded(encodings, anchors)
                chosen, classes = self._selected(boxes, scores)
                rows[: len(chosen), :6] = np.column_stack([boxes[chosen], classes, scores[chosen, classes]])
                rows[:, 6] = len(chosen)
        return detections

    def _decoded(self, encodings: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """The runtimes find the centre and half the size in float64, and the corners in float32."""
        scaled, sizes = encodings / np.array(self.scales, np.float64), anchors[:, 2:]
        centres = (scaled[:, :2] * sizes + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(scaled[:, 2:]) * sizes).astype(np.float32)
        return np.hstack([centres - halves, centres + halves])

    def _selected(self, boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The anchor and the class of each detection."""
        if self.per_class is None:
            chosen = self._suppressed(boxes, scores.max(axis=1), self.count)
            return chosen, scores[chosen].argmax(axis=1)
        kept = [self._suppressed(boxes, column, min(self.per_class, self.count)) for column in scores.T]
        chosen, classes = np.concatenate(kept), np.repeat(np.arange(len(kept)), list(map(len, kept)))
        best = np.argsort(-scores[chosen, classes], kind="stable")[: self.count]
        return chosen[best], classes[best]

    def _suppressed(self, boxes: np.ndarray, scores: np.ndarray, most: int) -> np.ndarray:
        """Greedy suppression: keep the best box, drop those that overlap it too much, and repeat."""
        left = np.flatnonzero(scores >= np.float32(self.score_threshold))
        left = left[np.argsort(-scores[left], kind="stable")]
        areas, kept = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), list[int]()
        while left.size and len(kept) < most:
            best, left = left[0], left[1:]
            kept.append(best)
            sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(
                boxes[best, :2], boxes[left, :2]
            )
            shared = np.prod(np.maximum(sides, 0), axis=1)
            overlaps = shared / (areas[best] + areas[left] - shared) > np.float32(self.iou_threshold)
            left = left[~overlaps]
        return np.array(kept, np.intp)
