from pathlib import Path
from typing import Annotated

import typer

import npu_sim
from npu_sim import files
from npu_sim.cli import options
from npu_sim.cli.output import print_json, print_note, progress_bar, show

FORMAT_VERSION = 1
_VALUES_IN_JSON = 4096
_IN_ORDER = (
    "The model has state, which carries from each sample to the next; --no-sequence resets it for each."
)
_EACH_RESET = "The model has state, which is reset for each labelled sample; --sequence carries it over."


@options.grouped
def run(
    model_path: options.ModelPath,
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    output_dir: Annotated[
        Path, typer.Option("--output-dir", metavar="DIR", help="Where each <output>.npy is written.")
    ] = Path(),
    labels: options.LabelsFile = None,
    sequence: options.IsSequence = None,
    program_path: options.ProgramPath = None,
    loop_count: options.LoopCount = None,
    threads: Annotated[int, typer.Option("--threads", min=1, help="For a data set.")] = 1,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Execute a model: its outputs, cycles and memory.

    MODEL may also be the folder or desc.json of a TOSA test.
    """
    from npu_sim.formats.datasets import array_dataset
    from npu_sim.formats.labels import read_labels
    from npu_sim.formats.tosa.test_case import find_test
    from npu_sim.report import estimates, models
    from npu_sim.runs import checked_labels, output_paths, runtime_accuracies, save_outputs

    test = find_test(model_path)
    options.require_labelled_inputs(labels, bool(inputs.files or test))
    model = reading.open(test.model_path if test else model_path, inputs.files)
    program = options.open_program(program_path)
    chosen = target.open(model, program)
    if test and not inputs.files:
        dataset = array_dataset(model.graph, test.read_inputs(model.graph))
    else:
        dataset = inputs.open(model, 1, seed)
    truth = checked_labels(model, dataset, read_labels(labels, dataset)) if labels else None
    paths = (
        test.output_paths(output_dir) if test and not dataset.is_batch else output_paths(model, output_dir)
    )
    files.reserve_outputs(paths.values())
    emulator = npu_sim.Emulator(model, chosen, target.compiler, threads, program=program)
    in_order = bool(emulator.graph.states) and (truth is None if sequence is None else sequence)
    if emulator.graph.states and len(dataset) > 1 and sequence is None:
        print_note(_IN_ORDER if in_order else _EACH_RESET)
    values = {}
    if dataset.is_batch:
        with progress_bar("Running", len(dataset)) as advance:
            classes = npu_sim.run_dataset(emulator, dataset, output_dir, advance, sequence=in_order)
    else:
        values = emulator.run(next(iter(dataset)))
        paths = test.write_outputs(values, output_dir) if test else save_outputs(model, values, output_dir)
    hazards, estimate = emulator.hazards, emulator.estimate(loop_count)
    accuracy = {}
    if truth is not None:
        best = classes if dataset.is_batch else next(iter(values.values())).argmax()
        accuracy["model"] = float((best == truth).mean())
        with progress_bar("Accuracy", len(dataset) * len(model.arithmetics)) as advance:
            accuracy |= runtime_accuracies(emulator, dataset, truth, advance, sequence=in_order)
    if as_json:
        listed = {name: value.tolist() for name, value in values.items() if value.size <= _VALUES_IN_JSON}
        outputs = [
            each.to_dict() | {"file": str(paths.get(each.name, "")), "values": listed.get(each.name)}
            for each in model.outputs
        ]
        totals = {name: value for name, value in estimate.to_dict().items() if name != "layers"}
        facts = {"version": FORMAT_VERSION, "model": model.name, "samples": len(dataset), "outputs": outputs}
        facts |= {"seed": None if inputs.files or test else seed, "accuracy": accuracy, "sequence": in_order}
        facts["departures"] = [departure.to_dict() for departure in emulator.departures]
        print_json(totals | facts | {"hazards": [hazard.to_dict() for hazard in hazards]})
        return
    show(*models.preview(values), *([f"Samples  {len(dataset):,}"] if dataset.is_batch else []))
    show(*(f"Wrote    {path}" for path in paths.values()), estimates.summary(estimate), *estimate.notes)
    if accuracy:
        from npu_sim.report.checks import accuracy_table

        show("", accuracy_table(accuracy))
