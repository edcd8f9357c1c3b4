"""A sound input to make damaged copies of, and what a user would do with it."""

import contextlib
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

import npu_sim
from npu_sim.formats.values import random_inputs
from npu_sim.ir.ops.rules import Typed
from tools.fuzz.damage import damaged

_FEW_NODES = 40
# Float sums are made in a fixed order, so even a sound model above this takes seconds to evaluate.
_FEW_FLOAT_PRODUCTS = 10**8


@dataclass(frozen=True)
class Sample:
    path: Path
    """The file or folder that `use` is given a copy of."""
    use: Callable[[Path], object]
    part: str | None = None
    """The file to damage, relative to the folder of `path`, if it is not `path` itself."""
    span: slice = field(default_factory=lambda: slice(None))
    """The bytes of that file to damage."""
    damage: Callable[[bytes, random.Random], bytes] = damaged

    @property
    def file(self) -> Path:
        return self.path.parent / (self.part or self.path.name)

    @property
    def content(self) -> bytes:
        return self.file.read_bytes()[self.span]

    def copy_with(self, content: bytes, folder: Path) -> Path:
        """A copy in `folder` in which `content` stands for the sample's own."""
        copy, whole = folder / self.path.name, bytearray(self.file.read_bytes())
        if not copy.exists():
            folder.mkdir(parents=True, exist_ok=True)
            (copy_folder if self.path.is_dir() else shutil.copyfile)(self.path, copy)
        # Within a container, a change of length would break the container instead.
        length = len(whole[self.span])
        whole[self.span] = content if self.span == slice(None) else content[:length].ljust(length, b"\0")
        (folder / (self.part or self.path.name)).write_bytes(whole)
        return copy


copy_folder = partial(shutil.copytree, copy_function=shutil.copyfile)


def use_model(path: Path) -> None:
    """A step that refuses the model does not excuse the others. A small model leaves time for more."""
    model = npu_sim.load(path)
    str(model)
    if _float_products(model) > _FEW_FLOAT_PRODUCTS:
        npu_sim.Emulator(model).estimate()
        return
    with contextlib.suppress(npu_sim.Error):
        npu_sim.evaluate(model, random_inputs(model.graph, np.random.default_rng(0)))
    with contextlib.suppress(npu_sim.Error):
        emulate(model, None)
    if len(model.graph.nodes) <= _FEW_NODES:
        _use_further(model)


def _float_products(model: npu_sim.Model) -> int:
    return sum(
        node.operator.products(node.input_types, node.output.type)
        for node in model.graph.all_nodes()
        if isinstance(node.operator, Typed) and node.output.dtype.is_float
    )


def _use_further(model: npu_sim.Model) -> None:
    inputs = random_inputs(model.graph, np.random.default_rng(0))
    with contextlib.suppress(npu_sim.Error):
        npu_sim.Emulator(model).run_batch({name: value[None] for name, value in inputs.items()})
    with contextlib.suppress(npu_sim.Error):
        emulate(model, "ethos-u55-128")
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in (".tosa", ".onnx"):
            with contextlib.suppress(npu_sim.Error):
                model.save(Path(scratch, f"saved{suffix}"))


def emulate(model: npu_sim.Model, target: Path | str | None) -> None:
    emulator = npu_sim.Emulator(model, target)
    json.dumps(emulator.estimate().to_dict())
    emulator.run(random_inputs(model.graph, np.random.default_rng(0)))
