"""Running a whole data set: outputs streamed to files, and accuracy against labels."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError, UnsupportedError
from npu_sim.formats.datasets import Dataset, Progress
from npu_sim.formats.tensors.numpy_files import save_npy, writing_npy
from npu_sim.ir import Context
from npu_sim.model import Model, PathLike


def output_paths(model: Model, folder: PathLike) -> dict[str, Path]:
    stems = files.file_stems(output.name for output in model.outputs)
    return {name: Path(folder, f"{stem}.npy") for name, stem in stems.items()}


def save_outputs(model: Model, outputs: Mapping[str, np.ndarray], folder: PathLike) -> dict[str, Path]:
    paths = output_paths(model, folder)
    for name, path in paths.items():
        save_npy(path, outputs[name])
    return paths


def run_dataset(
    emulator: Emulator, dataset: Dataset, output_dir: PathLike | None = None, progress: Progress | None = None
) -> np.ndarray:
    """Run every sample from the initial state, and return the best class of each in the first output.

    With `output_dir`, each output goes to `<name>.npy` with one more leading axis. Afterwards
    `emulator.hazards` covers the whole data set.
    """
    outputs = {output.name: output for output in emulator.model.outputs}
    paths = output_paths(emulator.model, output_dir) if output_dir is not None else {}
    classes = [np.zeros(0, np.intp)]
    findings = Context()
    emulator.reset()
    with ExitStack() as stack:
        appenders = {
            name: stack.enter_context(
                writing_npy(path, (len(dataset), *outputs[name].shape), outputs[name].dtype)
            )
            for name, path in paths.items()
        }
        for batch in dataset.batches():
            results = emulator.run_batch(batch)
            for name, append in appenders.items():
                append(results[name])
            for hazard in emulator.hazards:
                findings.layer = hazard.layer
                findings.report(hazard.rule, hazard.count, unpredictable=hazard.unpredictable)
            classes.append(_best_classes(results))
            if progress:
                progress(len(classes[-1]))
    emulator.hazards = findings.hazards
    return np.concatenate(classes)


def measure_accuracy(
    emulator: Emulator, dataset: Dataset, labels: ArrayLike, progress: Progress | None = None
) -> dict[str, float]:
    """The share of samples whose best class is their label, for each of `model.arithmetics`.

    The key "model" is for the emulator as it is, and `progress` counts each sample once for every key.
    """
    truth = np.asarray(labels)
    if truth.shape != (len(dataset),):
        raise InputError(f"{len(dataset):,} samples need as many labels, not shape {list(truth.shape)}")
    if truth.max(initial=0) >= (classes := emulator.graph.outputs[0].type.size):
        raise InputError(f"a label is {truth.max()}, but the model's classes run from 0 to {classes - 1}")
    accuracy = {"model": float(np.mean(run_dataset(emulator, dataset, progress=progress) == truth))}
    for name in emulator.model.arithmetics:
        with suppress(UnsupportedError):  # Not every runtime has every operator.
            other = Emulator(emulator.model.with_arithmetic(name), emulator.target, threads=emulator.threads)
            accuracy[name] = float(np.mean(run_dataset(other, dataset, progress=progress) == truth))
    return accuracy


def _best_classes(results: Mapping[str, np.ndarray]) -> np.ndarray:
    scores = next(iter(results.values()))
    return scores.reshape(len(scores), -1).argmax(axis=1)
