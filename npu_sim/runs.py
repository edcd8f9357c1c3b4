"""Running a whole data set: outputs streamed to files, and accuracy against labels."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu_sim import files
from npu_sim.compiler.compilation import compiled_for
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError, UnsupportedError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import Dataset, Progress, Sample
from npu_sim.formats.tensors.numpy_files import save_npy, writing_npy
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context
from npu_sim.model import Model, PathLike, evaluate


def output_paths(model: Model, folder: PathLike) -> dict[str, Path]:
    stems = files.file_stems(output.name for output in model.outputs)
    return {name: Path(folder, f"{stem}.npy") for name, stem in stems.items()}


def save_outputs(model: Model, outputs: Mapping[str, np.ndarray], folder: PathLike) -> dict[str, Path]:
    paths = output_paths(model, folder)
    for name, path in paths.items():
        save_npy(path, outputs[name])
    return paths


def run_dataset(
    emulator: Emulator,
    dataset: Dataset,
    output_dir: PathLike | None = None,
    progress: Progress | None = None,
    *,
    sequence: bool = True,
) -> np.ndarray:
    """Run every sample, and return the best class of each in the first output.

    A stateful model is reset once and takes the samples as the steps of one sequence, as `run_batch` does.
    With `sequence=False` it is reset before each. With `output_dir`, each output goes to `<name>.npy` with
    one more leading axis. Afterwards `emulator.hazards` covers the whole data set.
    """
    model = emulator.model
    outputs = {output.name: output for output in model.outputs}
    paths = output_paths(model, output_dir) if output_dir is not None else {}
    files.reserve_outputs(paths.values(), [*model.sources, *dataset.sources])
    resets = bool(emulator.graph.states) and not sequence
    classes = [np.zeros(0, np.intp)]
    hazard_log = Context()
    emulator.reset()
    with ExitStack() as stack:
        appenders = {
            name: stack.enter_context(
                writing_npy(path, (len(dataset), *outputs[name].shape), outputs[name].dtype)
            )
            for name, path in paths.items()
        }
        for batch in map(_batch_of_one, dataset) if resets else dataset.batches(_output_bytes(model)):
            if resets:
                emulator.reset()
            results = emulator.run_batch(batch)
            for name, append in appenders.items():
                append(results[name])
            for hazard in emulator.hazards:
                hazard_log.layer = hazard.layer
                hazard_log.report(hazard.rule, hazard.count, unpredictable=hazard.unpredictable)
            classes.append(_best_classes(results))
            if progress:
                progress(len(classes[-1]))
    emulator.hazards = hazard_log.hazards
    return np.concatenate(classes)


def measure_accuracy(
    emulator: Emulator,
    dataset: Dataset,
    labels: ArrayLike,
    progress: Progress | None = None,
    *,
    sequence: bool = False,
) -> dict[str, float]:
    """Top-1 accuracy: the fraction of samples whose best class is their label.

    The key "model" is for the emulator as it is. Each of `model.arithmetics` is for that runtime on a CPU,
    whatever the target and the compiler. Each sample starts from a reset state, unless the samples are the
    steps of one `sequence`. `progress` counts each sample once for every key.
    """
    truth = checked_labels(emulator.model, dataset, labels)
    classes = run_dataset(emulator, dataset, progress=progress, sequence=sequence)
    return {"model": float(np.mean(classes == truth))} | runtime_accuracies(
        emulator, dataset, truth, progress, sequence=sequence
    )


def checked_labels(model: Model, dataset: Dataset, labels: ArrayLike) -> np.ndarray:
    truth = np.asarray(labels)
    if truth.shape != (len(dataset),):
        raise InputError(f"{len(dataset):,} samples need as many labels, not shape {list(truth.shape)}")
    if truth.max(initial=0) >= (classes := model.graph.outputs[0].type.size):
        raise InputError(f"a label is {truth.max()}, but the model's classes run from 0 to {classes - 1}")
    return truth


def runtime_accuracies(
    emulator: Emulator, dataset: Dataset, truth: np.ndarray, progress: Progress | None, *, sequence: bool
) -> dict[str, float]:
    """Accuracy in each runtime's arithmetic. A compiled file has none, since no CPU runtime can run it."""
    accuracy = {}
    for name in [] if compiled_for(emulator.model.graph) else emulator.model.arithmetics:
        with suppress(UnsupportedError):  # Not every runtime has every operator.
            classes = []
            for results in outputs_on_cpu(
                emulator.model.with_arithmetic(name), dataset, emulator.threads, sequence
            ):
                classes.append(_best_classes(results))
                if progress:
                    progress(len(classes[-1]))
            accuracy[name] = float(np.mean(np.concatenate(classes) == truth))
    return accuracy


def outputs_on_cpu(model: Model, dataset: Dataset, threads: int, sequence: bool) -> Iterator[Sample]:
    """Batches of outputs from the graph itself, with no target's datapath or memory limits."""
    from npu_sim.ethosu.lifting.graph import lift
    from npu_sim.kernels.batch.runner import BatchRunner

    if model.graph.states:
        state: dict[str, np.ndarray] | None = {} if sequence else None
        yield from (_batch_of_one(evaluate(model, sample, state=state)) for sample in dataset)
        return
    lifted, leftovers = lift(model.graph, Datapath()), dict[str, np.ndarray]()
    runner = BatchRunner(lifted.graph, threads=threads)
    for batch in dataset.batches(_output_bytes(model)):
        inputs = bind_inputs(model.graph, batch, batched=True)
        if (outputs := lifted.run_on(runner, inputs, Context(), leftovers)) is None:
            outputs = BatchRunner(model.graph).run(inputs, Context())
        yield model.named_outputs(outputs)


def _batch_of_one(sample: Sample) -> Sample:
    return {name: value[None] for name, value in sample.items()}


def _output_bytes(model: Model) -> int:
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in model.outputs)


def _best_classes(results: Mapping[str, np.ndarray]) -> np.ndarray:
    scores = next(iter(results.values()))
    return scores.reshape(len(scores), -1).argmax(axis=1)
