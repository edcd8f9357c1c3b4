"""Compares a model with a folder: test vectors with a testbench's dumps, or tensors saved on a board."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from npu_sim.check.comparison import check_model
from npu_sim.check.oracles.saved import SavedTensors
from npu_sim.check.results import CheckResult, Tolerance
from npu_sim.emulator import TargetLike
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset, dataset_for
from npu_sim.model import Model, PathLike
from npu_sim.target.loader import load_target
from npu_sim.vectors.comparison import check_vectors
from npu_sim.vectors.manifest import read_manifest
from npu_sim.vectors.results import VectorCheck


def check_dumps(
    model: Model | None,
    folder: PathLike,
    inputs: Dataset | Mapping[str, ArrayLike] | None = None,
    *,
    samples: int | None = None,
    tolerance: Tolerance | None = None,
    target: TargetLike | None = None,
    compiler: str | None = None,
) -> CheckResult | VectorCheck:
    """Compare the model with the files in `folder`. Raises InputError if there is nothing to compare.

    Vectors bring their own inputs, target and compiler; of a `target` given here, only the datapath counts.
    Those of random or described layers need no model.
    Saved tensors are named after the model's, and need `inputs` unless those are saved beside them.
    """
    path = Path(folder)
    if not path.is_dir():
        raise InputError(f"cannot read {path}: no such folder")
    if manifest := read_manifest(path):
        datapath = load_target(target).datapath if target else None
        result = check_vectors(model, path, manifest, tolerance or Tolerance(), datapath)
        if inputs is not None or samples is not None:
            result.notes.append("Vectors hold their own inputs and samples, so those given were not used.")
        if compiler not in (None, result.compiler):
            result.notes.append(f"The vectors were made with compiler '{result.compiler}', so that was used.")
        return result
    if model is None:
        raise InputError(f"{path} holds no vectors, so it needs the model whose tensors it holds")
    saved = SavedTensors(model, path)
    dataset = saved.inputs() if inputs is None else dataset_for(model.graph, inputs, 0, 0)
    if len(dataset) != saved.count:
        raise InputError(
            f"{path} holds results for {saved.count:,} samples, but there are inputs for {len(dataset):,}"
        )
    chosen = dataset.first(samples or len(dataset))
    found = check_model(model, saved, chosen, tolerance=tolerance, target=target, compiler=compiler)
    found.notes += saved.notes({row.tensor for row in found.layers})
    return found
