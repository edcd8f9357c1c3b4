"""What `vectors` wrote, and what `check` found in a folder, on the terminal."""

from rich.console import RenderableType

from npu_sim.report import mismatch
from npu_sim.report.coverage import headline
from npu_sim.report.differences import Sections, explained_by, verdict
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted, program_of
from npu_sim.vectors.hits import Hits
from npu_sim.vectors.random_layers.spec import SLIDING, WEIGHTED
from npu_sim.vectors.results import ShrunkCase, VectorCheck, WrongFile
from npu_sim.vectors.writer import LayerHits, WrittenVectors

_ROWS_SHOWN = 12


def written(vectors: WrittenVectors) -> list[RenderableType]:
    recipe, total = vectors.manifest.recipe, vectors.hits
    rows: list[tuple[object, ...]] = [
        (layer.index, short_name(layer.name), layer.kind, layer.cases, *_figures(layer.hits))
        for layer in vectors.layers
    ]
    headers: tuple[str, ...] = (
        "#",
        "Layer",
        "Kind",
        "Cases",
        "Ties",
        "Saturated",
        "Extreme sums",
        "Sum bits",
    )
    if recipe.described:
        headers, rows = ("Kind", "Layers", *headers[3:]), _by_kind(vectors.layers)
    cases = counted(sum(layer.cases for layer in vectors.layers), "case")
    lines = [
        f"Stimulus '{recipe.stimulus}' hit {counted(total.ties, 'tie')}, "
        f"{counted(total.saturated, 'saturated value')} and {counted(total.extreme_sums, 'extreme sum')}.",
        *(f"No vectors for {layer}: it runs on the host." for layer in vectors.host_layers),
    ]
    if vectors.other_files:
        others = counted(vectors.other_files, "other file")
        lines.append(f"Kept {others} among the vectors; `check` reads any that is an old dump.")
    lines.append(headline(vectors.coverage))
    files = counted(len(vectors.manifest.paths), "file")
    made_for = f"{recipe.target.name} ({program_of(recipe.compiler, recipe.vela_version)})"
    lines.append(f"Wrote {cases} for {made_for} to {vectors.folder}: {files} and manifest.json.")
    return [table(headers, rows, ("Layer", "Kind")), "", *lines]


def _by_kind(layers: list[LayerHits]) -> list[tuple[object, ...]]:
    kinds: dict[str, list[LayerHits]] = {}
    for layer in layers:
        kinds.setdefault(layer.kind, []).append(layer)
    return [
        (
            kind,
            len(same),
            sum(each.cases for each in same),
            *_figures(sum((each.hits for each in same), Hits())),
        )
        for kind, same in sorted(kinds.items())
    ]


def sections(result: VectorCheck) -> Sections:
    rows = [
        (each.file, f"{each.differing:,} of {each.elements:,}", each.largest_error, each.place.coordinate)
        for each in result.wrong[:_ROWS_SHOWN]
    ]
    tables = [table(("File", "Differ", "Largest", "First at"), rows, ("File",))] if rows else []
    lines = []
    if len(result.wrong) > _ROWS_SHOWN:
        lines.append(f"... and {counted(len(result.wrong) - _ROWS_SHOWN, 'more file')}; --json lists all.")
    if first := result.first_difference:
        lines += [*_first_difference(first), *_causes(result)]
    if result.shrunk:
        lines += _shrunk(result.shrunk)
    if result.ignored:
        count = counted(len(result.ignored), "file")
        lines.append(f"Not compared: {count} named after no tensor, such as {result.ignored[0]}.")
    return Sections(tables, [*lines, *result.notes, _coverage(result)], _verdict(result))


def _figures(hits: Hits) -> tuple[str, ...]:
    return (
        *(f"{n:,}" for n in (hits.ties, hits.saturated, hits.extreme_sums)),
        str(hits.accumulator_bits or "-"),
    )


def _first_difference(first: WrongFile) -> list[str]:
    place = first.place
    where = [str(place.layer)] if place.layer else []
    where += [f"tile {place.tile}"] if place.tile is not None else []
    where += [f"coordinate {place.coordinate}"]
    where += [f"address {place.address:#x} in {place.region}"] if place.address is not None else []
    found = "x or z" if first.found is None else first.found
    return [
        f"First difference: {', '.join(where)}.",
        f"  '{first.tensor}' is {found}, expected {first.expected}: value {first.index:,} of {first.file}.",
    ]


def _causes(result: VectorCheck) -> list[str]:
    lines = mismatch.findings(result.diagnosis, "file")
    if not result.diagnosis or result.diagnosis.causes:
        return lines
    return [
        "  " + explained_by([], "the dumps' values", "rounding rule, register width or known fault"),
        *lines,
    ]


def _shrunk(case: ShrunkCase) -> list[str]:
    layer = case.layer
    parts = [f"{layer.kind} on {layer.dtype}{list(layer.shape)}"]
    parts += [f"kernel {list(layer.kernel)}", f"pad {list(layer.pad)}"] * (
        layer.kind in (*WEIGHTED, *SLIDING)
    )
    parts += [getattr(step, "name", step.step) for step in layer.steps]
    size = f"{counted(case.terms, 'term')} in place of {case.terms_before:,}"
    what = (
        f"the smallest layer found that still fails, after {counted(case.rounds, 'round')} of simulation"
        if case.is_simulated
        else "the smallest slice that holds its first wrong value. That was not simulated, and may pass alone"
    )
    return [
        f"Shrunk {case.source} to {what}.",
        f"  {case.folder} holds it: {', '.join(parts)}; {size}.",
    ]


def _coverage(result: VectorCheck) -> str:
    dumped = f"A testbench has dumped results for {result.dumped_cases:,} of {counted(result.cases, 'case')}."
    if not result.undumped:
        return dumped
    return f"{dumped} Not compared: {counted(len(result.undumped), 'case')}, such as {result.undumped[0]}."


def _verdict(result: VectorCheck) -> str:
    dumps = counted(result.dumped_files if result.passed else result.files - result.untouched_files, "dump")
    scope = f"{dumps} on {result.target}" + f", with {len(result.wrong):,} wrong" * (not result.passed)
    if result.passed and result.undumped:
        scope += f", for only {result.dumped_cases:,} of {counted(result.cases, 'case')}"
    if result.stored_files:
        scope += ", some against the vectors' own files"
    return verdict(result, f"the dumps in {result.folder}", scope)
