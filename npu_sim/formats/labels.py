"""The true class of each sample of a data set."""

import os
import re
from pathlib import Path

import numpy as np

from npu_sim import limits
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Dataset
from npu_sim.formats.tensors import numpy_files, text_files
from npu_sim.formats.tensors.opening import LABEL_NAMES, open_array
from npu_sim.ir import DType

_CLASS = re.compile(r"(\d{1,9})([.,]0)?")
_CLASS_HEADERS = (*LABEL_NAMES, "class")


def read_labels(source: str | os.PathLike[str], dataset: Dataset) -> np.ndarray:
    """From an array of classes or of one-hot rows, or from a table whose rows hold a sample's file name.

    Its class is in the column headed `label` or `class`, or else in the last, as in MLPerf Tiny's tables.
    """
    path = Path(source)
    labels = _by_file_name(path, dataset) if path.suffix.lower() in (".csv", ".tsv", ".txt") else None
    if labels is None:
        names = numpy_files.npz_names(path) if path.suffix.lower() == ".npz" else []
        name = next((name for name in LABEL_NAMES if name in names), "labels")
        stored = open_array(path, name, DType.INT32)
        limits.check_shape(stored.place, stored.shape)
        labels = next(stored.pieces(max(stored.size, 1)), np.zeros(0)).astype(np.float64)
        if len(stored.shape) == 2 and stored.shape[1] > 1:
            labels = labels.reshape(stored.shape).argmax(axis=1)
    if len(labels) != dataset.count:
        raise InputError(f"{path} has {len(labels):,} labels for {dataset.count:,} samples")
    fits = (labels >= 0) & (labels <= DType.INT32.range[1]) & (labels == labels.round())
    if not fits.all():
        raise InputError(f"{path}: a class must be a whole number from 0 up, not {labels[~fits][0]}")
    return labels.astype(np.int32)


def _by_file_name(path: Path, dataset: Dataset) -> np.ndarray | None:
    names = {file.name for file in dataset.files}
    rows: dict[str, tuple[int, str, int]] = {}
    column = None
    for line, cells in text_files.table_rows(path):
        name = next((cell for cell in cells if cell in names), None)
        if name is None and not rows:
            column = next((at for at, cell in enumerate(cells) if cell.lower() in _CLASS_HEADERS), column)
        elif name is not None and len(cells) > 1:
            label = cells[-1 if column is None else min(column, len(cells) - 1)]
            first, earlier, _ = rows.setdefault(name, (line, label, len(cells)))
            if label != earlier:
                raise InputError(f"{path}, lines {first} and {line}: {name} has two classes")
    if not rows:
        return None
    widest = max(columns for _, _, columns in rows.values()) if column is None else column + 1
    labels = []
    for file in dataset.files:
        if file.name not in rows:
            raise InputError(f"{path} has no row for {file.name}")
        line, label, columns = rows[file.name]
        if columns < widest:
            raise InputError(f"{path}, line {line}: the class is missing from column {widest}")
        if not (whole := _CLASS.fullmatch(label)):
            raise InputError(f"{path}, line {line}: the class must be a whole number, not '{label[:40]}'")
        labels.append(int(whole[1]))
    return np.array(labels)
