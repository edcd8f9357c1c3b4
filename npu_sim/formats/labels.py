"""The true class of each sample of a data set."""

import os
from pathlib import Path

import numpy as np

from npu_sim import limits
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset
from npu_sim.formats.tensors import numpy_files, text_files
from npu_sim.formats.tensors.opening import LABEL_NAMES, open_array
from npu_sim.formats.values import convert
from npu_sim.ir import DType


def read_labels(source: str | os.PathLike[str], dataset: Dataset) -> np.ndarray:
    """From an array of classes or of one-hot rows, or from a table whose rows start with a sample's
    file name and end with its class, as MLPerf Tiny's do.
    """
    path = Path(source)
    labels = _by_file_name(path, dataset) if path.suffix.lower() in (".csv", ".tsv", ".txt") else None
    if labels is None:
        names = numpy_files.npz_names(path) if path.suffix.lower() == ".npz" else []
        stored = open_array(
            path, next((name for name in LABEL_NAMES if name in names), "labels"), DType.INT32
        )
        limits.check_shape(stored.place, stored.shape)
        labels = next(stored.pieces(max(stored.size, 1)), np.zeros(0)).reshape(stored.shape)
        labels = labels.argmax(axis=1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()
    if len(labels) != dataset.count:
        raise InputError(f"{path} has {len(labels):,} labels for {dataset.count:,} samples")
    is_whole = labels.dtype.kind == "f" and np.array_equal(labels, labels.round())
    return convert(labels.astype(np.int64) if is_whole else labels, DType.INT32, f"a label in {path}")


def _by_file_name(path: Path, dataset: Dataset) -> np.ndarray | None:
    rows = {cells[0]: (line, cells[-1]) for line, cells in text_files.table_rows(path) if len(cells) > 1}
    if not any(file.name in rows for file in dataset.files):
        return None
    labels = []
    for file in dataset.files:
        if file.name not in rows:
            raise InputError(f"{path} has no row for {file.name}")
        line, label = rows[file.name]
        if not label.isdecimal():
            raise InputError(f"{path}, line {line}: the class must be a whole number, not '{label}'")
        labels.append(int(label))
    return np.array(labels)
