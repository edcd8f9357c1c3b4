from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, show


@options.grouped
def estimate(
    model_path: options.ModelPath,
    reading: options.ModelOptions,
    changes: options.TargetChanges,
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="NAME|FILE", help="Several stand side by side.")
    ] = None,
    compiler: options.CompilerChoice = None,
    vela: options.VelaPath = None,
    program_path: options.ProgramPath = None,
    max_latency_ms: Annotated[
        float | None, typer.Option("--max-latency-ms", metavar="T", min=0, help="Exit 1 if it takes longer.")
    ] = None,
    loop_count: options.LoopCount = None,
    sram_curve: Annotated[bool, typer.Option("--sram-curve", help="Also give latency against SRAM.")] = False,
    html: options.HtmlFile = None,
    trace: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write Chrome trace JSON, for Perfetto.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Latency and memory, by layer. Exits 1 if the model does not fit or is over budget."""
    from npu_sim.report import estimates as report

    files.reserve_outputs([html, trace])
    model = reading.open(model_path)
    program = options.open_program(program_path)
    chosen = [options.TargetOptions(name, changes.settings).open(model, program) for name in targets or [""]]
    try:
        emulators = [npu_sim.Emulator(model, target, compiler, program=program) for target in chosen]
    except npu_sim.DoesNotFitError as refusal:
        if html:
            npu_sim.write_refusal_page(model.name, refusal, html)
        raise
    studies = [
        npu_sim.study(each, with_curve=sram_curve, max_latency_ms=max_latency_ms, loop_count=loop_count)
        for each in emulators
    ]
    if html:
        npu_sim.write_estimate_page(studies, html)
    if trace:
        npu_sim.write_trace([each.estimate for each in studies], trace)
    if as_json:
        documents = [each.to_dict() for each in studies]
        print_json(documents[0] if len(documents) == 1 else {"estimates": documents})
    else:
        show(*report.on_terminal(studies))
    if late := [each for each in studies if each.is_late]:
        print_note("\n".join(map(report.lateness, late)))
        raise typer.Exit(1)
