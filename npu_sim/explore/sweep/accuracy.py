"""What a design's datapath costs a model in accuracy."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from npu_sim.emulator import Emulator
from npu_sim.errors import HazardWarning, InputError
from npu_sim.formats.datasets import Dataset, Sample, open_dataset, seeded_dataset
from npu_sim.formats.labels import read_labels
from npu_sim.model import Model
from npu_sim.runs import checked_labels, outputs_on_cpu, run_dataset

SEEDED_SAMPLES = 12


@dataclass(frozen=True)
class AccuracyData:
    """A model's samples and labels, as paths that a worker can open. Without inputs, seeded ones."""

    inputs: str | None = None
    labels: str | None = None
    quantize: bool = False

    @property
    def description(self) -> str:
        if self.labels:
            return "Accuracy is top-1, and its loss is against the model's own arithmetic."
        samples = "the samples" if self.inputs else f"{SEEDED_SAMPLES} seeded random samples"
        return f"Without --labels, accuracy is the share of output values that stay exact on {samples}."

    def open(self, model: Model) -> tuple[Dataset, np.ndarray | None]:
        if not self.inputs:
            return seeded_dataset(model.graph, SEEDED_SAMPLES), None
        dataset = open_dataset(model.graph, [self.inputs], quantize=self.quantize)
        if not len(dataset):
            raise InputError(f"{self.inputs} holds no sample")
        if not self.labels:
            return dataset, None
        return dataset, checked_labels(model, dataset, read_labels(self.labels, dataset))


class AccuracyMeter:
    """Compares designs with the model's own arithmetic. Each sample starts from a reset state."""

    def __init__(self, model: Model, data: AccuracyData) -> None:
        self._model = model
        self._dataset, self._labels = data.open(model)
        self._known: dict[object, tuple[float, float]] = {}

    def measure(self, emulator: Emulator) -> tuple[float, float]:
        """The accuracy and its loss. A design that beats the model's own arithmetic by luck loses 0."""
        target = emulator.target
        # Our compiler's values depend only on the datapath and on which layers it serves. Vela's errors
        # can depend on any field.
        placement = tuple(layer.runs_on for layer in emulator.estimate().layers)
        key = target if emulator.compiler == "vela" else (target.datapath, target.support, placement)
        if key not in self._known:
            self._known[key] = self._measured(emulator)
        return self._known[key]

    def _measured(self, emulator: Emulator) -> tuple[float, float]:
        with warnings.catch_warnings(action="ignore", category=HazardWarning):
            if self._labels is None:
                differing = self._share_differing(emulator)
                return 1 - differing, differing
            right = int(np.sum(run_dataset(emulator, self._dataset, sequence=False) == self._labels))
            return right / len(self._labels), max(self._own_right - right, 0) / len(self._labels)

    @functools.cached_property
    def _own_right(self) -> int:
        classes = [next(iter(sample.values())).argmax() for sample in self._own_outputs()]
        return int(np.sum(np.array(classes) == self._labels))

    def _own_outputs(self) -> Iterator[Sample]:
        for batch in outputs_on_cpu(self._model, self._dataset, threads=1, sequence=False):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    def _share_differing(self, emulator: Emulator) -> float:
        differing = total = 0
        for sample, own in zip(self._dataset, self._own_outputs(), strict=True):
            emulator.reset()
            for name, (found,) in emulator.run_batch({n: v[None] for n, v in sample.items()}).items():
                is_same = (found == own[name]) | (np.isnan(found) & np.isnan(own[name]))
                differing, total = differing + int(np.sum(~is_same)), total + is_same.size
        return differing / (total or 1)
