"""Reads a folder of vectors that another version of npu-sim or Vela wrote."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np

from npu_sim import files
from npu_sim.check.computation import TypedArray
from npu_sim.check.dump_files import read_dump
from npu_sim.compiler.compilation import compiled_for
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.fixedpoint.rounding import Rounding
from npu_sim.fixedpoint.tables import INT16_ENTRIES
from npu_sim.ir import DType
from npu_sim.model import Model
from npu_sim.vectors.manifest import GroupEntry, Recipe, TensorEntry, checksum


class ClippingDatapath(Datapath):
    """The datapath of a folder that holds the model's parameters.

    It has no left shift, so it clips a multiplier that is still too wide once its shift is down to zero.
    """

    def factors_for(
        self, multipliers: np.ndarray, shifts: np.ndarray, own: Rounding
    ) -> tuple[np.ndarray, np.ndarray]:
        bits = self.multiplier_bits
        if bits == 32:
            return multipliers, shifts
        dropped = np.clip(np.frexp(multipliers.astype(np.float64))[1] - (bits - 1), 0, shifts)
        rounded = (multipliers + ((np.int64(1) << dropped) >> 1)) >> dropped
        return np.minimum(rounded, (1 << (bits - 1)) - 1), shifts - dropped


def emulator_of(model: Model, recipe: Recipe, folder: Path) -> Emulator:
    """With the arithmetic, compiler and datapath that made the vectors, whatever the defaults are now."""
    target, arithmetic = recipe.target, recipe.arithmetic
    if recipe.parameters == "model":
        datapath = ClippingDatapath(**vars(target.datapath))
        # Such a folder may name settings that Vela's program did not follow, and that are refused now.
        if recipe.compiler == "vela":
            datapath = dataclasses.replace(datapath, table_entries=INT16_ENTRIES)
            arithmetic = None if model.format == "tflite" else arithmetic
        target = target.model_copy(update={"datapath": datapath})
    if arithmetic and model.arithmetic not in (None, arithmetic) and model.options.arithmetic is None:
        model = model.with_arithmetic(arithmetic)
    if recipe.program:
        return Emulator(model, target, program=folder / recipe.program)
    return Emulator(model, target, None if compiled_for(model.graph) else recipe.compiler or "npu-sim")


def is_untouched(path: Path, entry: TensorEntry) -> bool:
    """Whether `vectors` wrote this file. A checkout that changes line endings does not make it a dump."""
    if path.name not in entry.files:
        return False
    content = files.read_bytes(path)
    return entry.files[path.name] in (zlib.crc32(content), zlib.crc32(content.replace(b"\r\n", b"\n")))


def stored_tensor(folder: Path, group: GroupEntry, name: str, paths: list[Path]) -> TypedArray:
    """From whichever of `paths` has the values that the manifest records."""
    entry = group.tensors[name]
    dtype = DType[entry.dtype.upper()]
    for path in sorted(paths, key=lambda each: not is_untouched(each, entry)):
        dump = read_dump(path, dtype, int(np.prod(entry.shape)))
        tensor = TypedArray(dump.values.astype(dtype.numpy).reshape(entry.shape), dtype)
        if checksum(tensor) == entry.crc32:
            return tensor
    raise InputError(
        f"no file in {folder / group.folder} still holds the expected '{name}', and the model is compiled "
        "to other operations now, so it cannot be made again; write the vectors anew"
    )
