"""Writes folders of vectors for layers that are described, or drawn at random, and need no model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_sim import limits
from npu_sim.emulator import Emulator, TargetLike
from npu_sim.errors import InputError
from npu_sim.formats.datasets import Progress
from npu_sim.model import PathLike
from npu_sim.target.loader import load_target
from npu_sim.vectors.coverage.bins import Collector
from npu_sim.vectors.coverage.record import Coverage
from npu_sim.vectors.encodings import FORMATS
from npu_sim.vectors.groups import Group, make_groups
from npu_sim.vectors.manifest import DescribedLayers, Per, Recipe
from npu_sim.vectors.random_layers.constraints import LayerConstraints, constraints_from
from npu_sim.vectors.random_layers.generator import LayerGenerator
from npu_sim.vectors.random_layers.spec import LayerSpec
from npu_sim.vectors.stimulus import Stimulus
from npu_sim.vectors.writer import WrittenVectors, require_options, write_folder

MOST_LAYERS = 20_000


def write_random_vectors(
    count: int,
    folder: PathLike,
    target: TargetLike | None = None,
    *,
    seed: int = 0,
    constraints: LayerConstraints | Mapping[str, Any] | None = None,
    earlier: Coverage | None = None,
    per: Per = "tile",
    stimulus: Stimulus = "random",
    formats: Sequence[str] = tuple(FORMATS),
    progress: Progress | None = None,
) -> WrittenVectors:
    """Write `count` seeded layers, each aimed at bins that neither those before it nor `earlier` hit."""
    require_options(per, stimulus, formats, seed)
    collector, narrowed = Collector(load_target(target or "reference")), constraints_from(constraints)
    hits = {each.name: each.hits for each in collector.coverage("").merged(earlier).bins} if earlier else {}
    generator = LayerGenerator(collector, narrowed, seed, hits)
    described = DescribedLayers(constraints=narrowed, layers=[])
    recipe = _recipe(count, "random layers", described, collector, per, stimulus, seed)
    return _write(recipe, generator.draw, collector, Path(folder), formats, progress)


def write_layer_vectors(
    layers: Sequence[LayerSpec],
    folder: PathLike,
    target: TargetLike | None = None,
    *,
    seed: int = 0,
    per: Per = "tile",
    stimulus: Stimulus = "random",
    formats: Sequence[str] = tuple(FORMATS),
) -> WrittenVectors:
    """Write layers that are stated by hand, or taken from a manifest. `seed` is that of a `stimulus`."""
    require_options(per, stimulus, formats, seed)
    collector = Collector(load_target(target or "reference"))
    recipe = _recipe(
        len(layers), "described layers", DescribedLayers(layers=[]), collector, per, stimulus, seed
    )

    def given(number: int) -> tuple[LayerSpec, Emulator]:
        return layers[number], layers[number].emulator(collector.target, number)

    return _write(recipe, given, collector, Path(folder), formats, None)


def _recipe(
    count: int,
    name: str,
    described: DescribedLayers,
    collector: Collector,
    per: Per,
    stimulus: Stimulus,
    seed: int,
) -> Recipe:
    if count < 1:
        raise InputError(f"there must be at least one layer, not {count}")
    limits.check_limit("the number of layers in one folder", count, MOST_LAYERS)
    return Recipe(
        model=name,
        arithmetic=None,
        compiler="npu-sim",
        parameters="datapath",
        per=per,
        stimulus=stimulus,
        seed=seed,
        samples=count,
        layers=[],
        target=collector.target,
        described=described,
    )


def _write(
    recipe: Recipe,
    layer_at: Callable[[int], tuple[LayerSpec, Emulator]],
    collector: Collector,
    folder: Path,
    formats: Sequence[str],
    progress: Progress | None,
) -> WrittenVectors:
    def groups() -> Iterator[tuple[Emulator, Group]]:
        """Each layer is a sample. The next is drawn only once this one's cases have been counted."""
        assert recipe.described
        for number in range(recipe.samples):
            spec, emulator = layer_at(number)
            recipe.described.layers.append(spec)
            yield from ((emulator, group) for group in make_groups(emulator, recipe, [spec.inputs()], number))

    return write_folder(folder, recipe, groups(), collector, formats, [], progress)
