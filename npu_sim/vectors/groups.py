"""The contents of a folder of vectors, one subfolder at a time. Writing and checking both start here."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npu_sim import files
from npu_sim.check.computation import TypedArray
from npu_sim.emulator import Emulator
from npu_sim.errors import InputError
from npu_sim.fixedpoint.datapath import Datapath
from npu_sim.formats.datasets import Sample
from npu_sim.ir import Context, DType, Layer, Tensor
from npu_sim.machine.program import Compute
from npu_sim.vectors.manifest import Recipe
from npu_sim.vectors.recording import Case, Recording, record, whole_layers
from npu_sim.vectors.stimulus import aimed

_LONGEST_NAME = 40


@dataclass(frozen=True)
class Group:
    """One subfolder: the tensors that a testbench drives (`givens`) and those that it checks (`results`)."""

    sample: int
    name: str
    givens: dict[str, TypedArray]
    results: dict[str, TypedArray] = field(default_factory=dict)
    case: Case | None = None
    run: Recording | None = None

    @property
    def folder(self) -> str:
        return folder_of(self.sample, self.name)

    @property
    def kind(self) -> str:
        return "operation" if self.case else self.name

    @property
    def tensors(self) -> dict[str, TypedArray]:
        return {name: each for name, each in (self.givens | self.results).items() if each.values.size}


def folder_of(sample: int, name: str) -> str:
    return f"sample{sample}/{name}"


def make_groups(
    emulator: Emulator, recipe: Recipe, samples: Iterable[Sample], first: int = 0
) -> Iterator[Group]:
    """In the order in which the values are made. The samples are numbered from `first`."""
    graph, datapath = emulator.graph, emulator.target.datapath
    chosen, state = _chosen_layers(emulator, recipe.layers), dict[str, np.ndarray]()
    held_by = datapath if recipe.parameters == "datapath" else Datapath()
    for number, sample in enumerate(samples, first):
        yield Group(number, "inputs", _by_stem(graph.inputs, sample))
        run = record(emulator, sample)
        cases = whole_layers(emulator, sample, state, run.cases) if recipe.per == "layer" else run.cases
        for position, case in enumerate(cases):
            streamed = case.computation.operation.after if case.computation.has_stages else ()
            if not chosen or chosen & {case.layer, *(step.layer for step in streamed)}:
                rng = np.random.default_rng([recipe.seed, number, position])
                computation = aimed(case.computation, recipe.stimulus, datapath, rng)
                givens, results = computation.givens(held_by), computation.results(Context(datapath))
                name = _case_name(position, case)
                yield Group(number, name, givens, results, dataclasses.replace(case, computation=computation))
        yield Group(number, "outputs", {}, _by_stem(graph.outputs, run.outputs), run=run)
        images = dict(zip(image_names(run), run.images, strict=True))
        starts = {f"{name}_start": TypedArray(each.start, DType.UINT8) for name, each in images.items()}
        ends = {
            f"{n}_end": TypedArray(each.end, DType.UINT8)
            for n, each in images.items()
            if each.region.writable
        }
        yield Group(number, "memory", starts, ends, run=run)


def image_names(run: Recording) -> list[str]:
    """Each sub-program has regions of its own, which may have the same names as another's."""
    names = [image.region.name.replace("(", "").replace(")", "") for image in run.images]
    distinct = [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]
    return list(files.file_stems(distinct).values())


def _by_stem(tensors: Sequence[Tensor], values: Mapping[str, np.ndarray]) -> dict[str, TypedArray]:
    stems = files.file_stems(tensor.name for tensor in tensors)
    return {stems[t.name]: TypedArray(np.asarray(values[t.name], t.dtype.numpy), t.dtype) for t in tensors}


def _case_name(position: int, case: Case) -> str:
    (stem,) = files.file_stems([case.layer.name[-_LONGEST_NAME:]]).values()
    tile = f"tile{case.tiles[0].number}" if len(case.tiles) == 1 else "whole"
    return f"{position:04d}_{stem}_{tile}"


def _chosen_layers(emulator: Emulator, wanted: Sequence[str]) -> set[Layer]:
    """By name or number. A rescale that is a layer of its own chooses the operation that it is part of."""
    operations = [each for each in emulator.program.all_commands() if isinstance(each, Compute)]
    chosen: set[Layer] = set()
    for word in wanted:
        found = {
            operation.layer
            for operation in operations
            for layer in (operation.layer, *(step.layer for step in operation.steps))
            if word in (layer.name, str(layer.index))
        }
        if not found:
            known = ", ".join(map(str, dict.fromkeys(operation.layer.index for operation in operations)))
            raise InputError(f"no layer '{word}' runs on the NPU; those that do have the numbers {known}")
        chosen |= found
    return chosen
