"""What `vectors` wrote, and what `check` found in a folder, on the terminal."""

from rich.console import RenderableType

from npu_sim.report.programs import program_of
from npu_sim.report.tables import short_name, table
from npu_sim.report.text import counted
from npu_sim.vectors.hits import Hits
from npu_sim.vectors.results import VectorCheck, WrongFile
from npu_sim.vectors.writer import Vectors

_ROWS_SHOWN = 12


def written(vectors: Vectors) -> list[RenderableType]:
    recipe, total = vectors.manifest.recipe, vectors.hits
    rows = [
        (layer.index, short_name(layer.name), layer.kind, len(cases), *_figures(sum(cases, Hits())))
        for layer, cases in vectors.layers.items()
    ]
    headers = ("#", "Layer", "Kind", "Cases", "Ties", "Saturated", "Extreme sums", "Sum bits")
    cases = counted(sum(map(len, vectors.layers.values())), "case")
    lines = [
        f"Stimulus '{recipe.stimulus}' hit {counted(total.ties, 'tie')}, "
        f"{counted(total.saturated, 'saturated value')} and {counted(total.extreme_sums, 'extreme sum')}.",
        *(f"No vectors for {layer}: it runs on the host." for layer in vectors.host_layers),
    ]
    if vectors.other_files:
        others = counted(vectors.other_files, "other file")
        lines.append(f"Kept {others} among the vectors; `check` reads any that is an old dump.")
    files = counted(len(vectors.manifest.paths), "file")
    made_for = f"{recipe.target.name} ({program_of(recipe.compiler, recipe.vela_version)})"
    lines.append(f"Wrote {cases} for {made_for} to {vectors.folder}: {files} and manifest.json.")
    return [table(headers, rows, ("Layer", "Kind")), "", *lines]


def checked(result: VectorCheck) -> list[RenderableType]:
    rows = [
        (each.file, f"{each.differing:,} of {each.elements:,}", each.largest_error, each.place.coordinate)
        for each in result.wrong[:_ROWS_SHOWN]
    ]
    parts: list[RenderableType] = []
    if rows:
        parts.append(table(("File", "Differ", "Largest", "First at"), rows, ("File",)))
    if len(result.wrong) > _ROWS_SHOWN:
        parts.append(f"... and {counted(len(result.wrong) - _ROWS_SHOWN, 'more file')}; --json lists all.")
    if first := result.first_difference:
        parts += ["", *_first_difference(first), *_causes(result)]
    if result.ignored:
        count = counted(len(result.ignored), "file")
        parts.append(f"Not compared: {count} named after no tensor, such as {result.ignored[0]}.")
    return [*parts, *result.notes, _coverage(result), _verdict(result)]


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
    best = [cause for cause in result.causes if cause.explained_files == result.causes[0].explained_files]
    if not best and result.stored_files:
        return []
    if not best:
        return ["  No other rounding rule or register width gives that file's values."]
    share = f"{best[0].explained_files:,} of {counted(len(result.wrong), 'wrong file')}"
    return [f"  Explained by {' or '.join(map(str, best))}, which gives the values of {share}."]


def _coverage(result: VectorCheck) -> str:
    dumped = f"A testbench has dumped results for {result.dumped_cases:,} of {counted(result.cases, 'case')}."
    if not result.undumped:
        return dumped
    return f"{dumped} Not compared: {counted(len(result.undumped), 'case')}, such as {result.undumped[0]}."


def _verdict(result: VectorCheck) -> str:
    reference = "the vectors of " * bool(result.stored_files) + f"{result.model} on {result.target}"
    if not result.passed:
        scope = counted(result.files - result.untouched_files, "dump")
        return f"MISMATCH with {reference}: {len(result.wrong):,} of {scope} in {result.folder}."
    share = f", for only {result.dumped_cases:,} of {counted(result.cases, 'case')}" * bool(result.undumped)
    return f"MATCH with {reference}: {counted(result.dumped_files, 'dump')} in {result.folder}{share}."
