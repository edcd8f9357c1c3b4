"""Shrinks a failing case to a small layer, and writes that as vectors of its own."""

import contextlib
import math
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_sim.check.mismatch.evidence import Observation
from npu_sim.check.results import Tolerance
from npu_sim.errors import Error, InputError, OutputError, UnavailableError
from npu_sim.ir import Context, Shape
from npu_sim.ir.access import Box
from npu_sim.model import PathLike
from npu_sim.target.schema import Target
from npu_sim.vectors.comparison import NothingComparedError, check_vectors
from npu_sim.vectors.manifest import Recipe, read_manifest
from npu_sim.vectors.random_layers.spec import SLIDING, WEIGHTED, LayerSpec
from npu_sim.vectors.random_layers.values import array_of
from npu_sim.vectors.random_layers.writer import write_layer_vectors
from npu_sim.vectors.recording import record
from npu_sim.vectors.results import ShrunkCase, VectorCheck, WrongFile
from npu_sim.vectors.slicing import four_axes, listed, sliced, spec_of, weights_of

Simulator = Callable[[Path], object]
"""Runs a folder of vectors, and leaves its dumps there."""

_MOST_ROUNDS = 40
_MESSAGE_LINES = 5


class _Layer(NamedTuple):
    spec: LayerSpec
    output: np.ndarray
    wrong: Shape = ()
    """The coordinate of a wrong value, on four axes."""

    @property
    def shape(self) -> Shape:
        return four_axes(self.output.shape)

    def wrong_at(self, index: int) -> "_Layer":
        return self._replace(wrong=tuple(map(int, np.unravel_index(index, self.shape))))

    @property
    def size(self) -> tuple[int, ...]:
        spec = self.spec
        taps = math.prod(spec.kernel) if spec.kind in (*WEIGHTED, *SLIDING) else 1
        terms = taps * (spec.shape[3] if spec.kind in ("conv", "transposed", "matmul", "sum") else 1)
        extras = spec.input_zp, spec.weight_zp, spec.bias != (0,), spec.sram_bytes, spec.stride != (1, 1)
        return math.prod(self.shape) * terms, math.prod(spec.shape), len(spec.steps), sum(map(bool, extras))


def shrink_case(
    result: VectorCheck, folder: PathLike, simulator: Simulator | str | None = None
) -> ShrunkCase:
    """Write the first wrong case of `result`, made as small as it can be, to `folder`.

    A `simulator` is a function, or a command in which `{}` or else a last argument is a folder of vectors.
    With one, the layer is cut for as long as it still fails, and its dumps are left in `folder`. Without
    one, it is the slice that gives the first wrong value, which may or may not fail alone.
    """
    manifest, path = read_manifest(Path(result.folder)), Path(folder)
    if path.resolve() == Path(result.folder).resolve():
        raise OutputError(f"shrinking into {path} would replace the vectors that were checked")
    first = next(
        (each for each in result.wrong if result.failure and each.file == result.failure.source), None
    )
    if not (manifest and first):
        raise InputError(
            "there is no case to shrink: no result of an operation that npu-sim still makes is wrong"
        )
    recipe = manifest.recipe
    starts = list(_starts(first, result.failure, recipe))
    if not starts:
        raise InputError(f"cannot shrink {first.file}: a described layer cannot state its operation")
    run = partial(_run_command, simulator) if isinstance(simulator, str) else simulator
    if not run:
        least, rounds = _holding_wrong_value(starts[0], recipe.target), 0
    else:
        least, rounds = _smallest_failing(starts, recipe.target, run, first.file)
    write_layer_vectors([least.spec], path, recipe.target)
    if run:
        run(path)
    return ShrunkCase(str(path), first.file, bool(run), rounds, starts[0].size[0], least.size[0], least.spec)


def _built(make: Callable[[], LayerSpec | None], target: Target) -> _Layer | None:
    """None if there is no such layer, or the target leaves it to the host."""
    with contextlib.suppress(Error):
        if (spec := make()) and (run := record(spec.emulator(target), spec.inputs())).cases:
            return _Layer(spec, run.outputs["y"])
    return None


def _starts(first: WrongFile, seen: Observation, recipe: Recipe) -> Iterator[_Layer]:
    """Layers that give the case's values: the case alone or else its output steps, and its whole layer."""
    assert seen.trial
    computation, target = seen.trial.computation, recipe.target
    expected = np.atleast_1d(computation.output(Context(target.datapath)))
    index = first.index if seen.expected.size == expected.size else 0
    for each in [computation] + [seen.trial.from_sums(seen.trial.sums)] * (seen.name != "accumulator"):
        layer = _built(partial(spec_of, each), target)
        if layer and np.array_equal(layer.output.ravel(), expected.ravel()):
            yield layer.wrong_at(index)
            break
    if not recipe.described or recipe.stimulus != "random" or len(first.place.coordinate) != expected.ndim:
        return
    whole, place = recipe.described.layers[first.sample], first.place.coordinate
    start = np.subtract(place, np.unravel_index(index, expected.shape))
    tile = tuple(slice(at, at + extent) for at, extent in zip(start, expected.shape, strict=True))
    # A later step, such as a pool, may be a case of its own.
    for count in reversed(range(len(whole.steps) + 1)):
        layer = _built(partial(whole.changed, steps=whole.steps[:count]), target)
        if not layer or layer.output.ndim != expected.ndim or layer.output[tile].shape != expected.shape:
            continue
        if computation.operation.keeps_sums or np.array_equal(layer.output[tile], expected):
            yield layer.wrong_at(int(np.ravel_multi_index(place, layer.output.shape)))
            return


def _cut(layer: _Layer, box: Box, target: Target) -> _Layer | None:
    return _built(partial(sliced, layer.spec, layer.shape, box), target)


def _point(layer: _Layer) -> Box:
    return tuple(range(at, at + 1) for at in layer.wrong)


def _holding_wrong_value(layer: _Layer, target: Target) -> _Layer:
    """One value if that can be cut out, and otherwise a part of one channel, or the whole case."""
    point, whole = _point(layer), tuple(map(range, layer.shape))
    expected = layer.output.reshape(layer.shape)
    # A layer cannot read padding alone, so such a value needs its row or column.
    for kept in ((), (2,), (1,), (1, 2)):
        box = tuple(whole[axis] if axis in kept else point[axis] for axis in range(4))
        if (part := _cut(layer, box, target)) and np.array_equal(
            part.output.ravel(), expected[np.ix_(*box)].ravel()
        ):
            return part
    return layer


def _smallest_failing(
    starts: Sequence[_Layer], target: Target, run: Simulator, source: str
) -> tuple[_Layer, int]:
    """Each round tries all simplifications in one folder, so that the simulator starts once for them."""
    least, tried, candidates = None, set[LayerSpec](), list(starts)
    for rounds in range(1, _MOST_ROUNDS + 1):  # noqa: B007
        tried |= {each.spec for each in candidates}
        if not (failing := _failing(candidates, target, run, is_first=least is None)):
            break
        least = min(failing, key=lambda each: each.size)
        simpler = {each.spec: each for each in _simpler(least, target) if each and each.size < least.size}
        if not (candidates := [each for spec, each in simpler.items() if spec not in tried]):
            break
    if least is None:
        raise InputError(
            f"cannot shrink {source}: its layer passes when the simulator runs it alone, so the error "
            "depends on an earlier case or on addresses, or the design is another now"
        )
    return least, rounds


def _failing(layers: Sequence[_Layer], target: Target, run: Simulator, is_first: bool) -> list[_Layer]:
    with tempfile.TemporaryDirectory(prefix="npu-sim-shrink-") as scratch:
        folder = Path(scratch, "vectors")
        written = write_layer_vectors([each.spec for each in layers], folder, target)
        run(folder)
        try:
            result = check_vectors(None, folder, written.manifest, Tolerance(), diagnoses=False)
        except NothingComparedError:
            if is_first:
                raise UnavailableError("the simulator left no dump in the folder that it was given") from None
            return []
    found = {}
    for wrong in reversed(result.wrong):
        layer = layers[wrong.sample]
        place = [0, 0, 0, *wrong.place.coordinate][-4:]
        at = tuple(min(each, extent - 1) for each, extent in zip(place, layer.shape, strict=True))
        found[wrong.sample] = layer._replace(wrong=at)
    return [found[number] for number in sorted(found)]


def _halves(count: int) -> set[range]:
    """Each half of an axis, and the axis without its first or its last position."""
    half = count // 2
    return {range(half), range(half, count), range(1, count), range(count - 1)} if count > 1 else set()


def _simpler(layer: _Layer, target: Target) -> Iterator[_Layer | None]:
    spec, point, whole = layer.spec, _point(layer), tuple(map(range, layer.shape))
    boxes = {point, (*point[:3], whole[3]), (*whole[:3], point[3])}
    for axis, (at, extent) in enumerate(zip(layer.wrong, layer.shape, strict=True)):
        # A fault may need the value's place, or its neighbour, so parts that end at it are tried too.
        for part in _halves(extent) | {point[axis], range(at + 1), range(max(at - 1, 0), at + 1)}:
            boxes.add((*whole[:axis], part, *whole[axis + 1 :]))
    for box in sorted(boxes - {whole}, key=lambda each: [(part.start, part.stop) for part in each]):
        yield _cut(layer, box, target)
    plain: list[dict[str, Any]] = [{"input_zp": 0}, {"weight_zp": 0}, {"bias": (0,)}, {"sram_bytes": None}]
    plain += [{"steps": spec.steps[:-1]}, *[{"stride": (1, 1)}] * (layer.shape[1:3] == (1, 1))]
    for fields in (*plain, *_with_fewer_terms(spec)):
        if any(getattr(spec, name) != value for name, value in fields.items()):
            yield _built(partial(spec.changed, **fields), target)


def _with_fewer_terms(spec: LayerSpec) -> Iterator[dict[str, Any]]:
    data, weights = array_of(spec.input, spec.shape), weights_of(spec)

    def fields(data: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        kept = {"weights": listed(weights)} if spec.kind in (*WEIGHTED, "matmul") else {}
        return {"shape": data.shape, "input": listed(data), **kept}

    if spec.kind in ("conv", "transposed", "matmul", "sum"):
        for part in sorted(_halves(spec.shape[3]), key=tuple):
            yield fields(data[..., part], weights.take(part, 1 if spec.kind == "matmul" else 3))
    for axis in range(2) if spec.kind in SLIDING else ():
        gap = spec.dilation[axis] if spec.kind in WEIGHTED else 1
        for part in sorted(_halves(spec.kernel[axis]), key=tuple):
            # The taps that go take their padding with them, and then their rows or columns of the input.
            gone = np.array([part.start, spec.kernel[axis] - part.stop]) * gap
            pad, kernel = np.reshape(spec.pad, (2, 2)), list(spec.kernel)
            first, last = np.maximum(gone - pad[axis], 0)
            pad[axis], kernel[axis] = np.maximum(pad[axis] - gone, 0), len(part)
            if kept := range(first, spec.shape[1 + axis] - last):
                cut = fields(data.take(kept, 1 + axis), weights.take(part, 1 + axis))
                yield cut | {"pad": listed(pad), "kernel": tuple(kernel)}


def _run_command(command: str, folder: Path) -> None:
    """No shell is involved. A test bench may exit with an error when it sees a mismatch, but must dump."""
    try:
        words = shlex.split(command)
        if not words:
            raise ValueError("it is empty")
        given = (
            [each.replace("{}", str(folder)) for each in words] if "{}" in command else [*words, str(folder)]
        )
        before = {path: path.stat().st_mtime_ns for path in folder.glob("*/*/*")}
        done = subprocess.run(
            given, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
        )
    except (OSError, ValueError) as cause:
        raise UnavailableError(f"cannot run the simulator command '{command}': {cause}") from None
    if done.returncode and before == {path: path.stat().st_mtime_ns for path in folder.glob("*/*/*")}:
        said = "\n".join((done.stderr or done.stdout).splitlines()[-_MESSAGE_LINES:])
        raise UnavailableError(
            f"the simulator command exited with {done.returncode} and left no dump:\n{said}"
        )
