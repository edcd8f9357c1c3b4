import npu_sim
from npu_sim.cli import options
from npu_sim.cli.output import print_json, progress_bar, show

_SEEDED_SAMPLES = 10


@options.grouped
def headroom(
    model_path: options.ModelPath,
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Accumulator bits and saturation by layer, and how near fp16 comes to overflowing.

    With --set on the datapath, as in datapath.accumulator_bits=24, also what that costs at the output.
    """
    from npu_sim.report.headroom import on_terminal

    model = reading.open(model_path, inputs.files)
    given = inputs.open(model, samples or _SEEDED_SAMPLES, seed)
    dataset = given.first(samples or len(given))
    with progress_bar("Measuring", len(dataset)) as advance:
        chosen = target.open(model)
        result = npu_sim.measure_headroom(
            model, dataset, target=chosen, compiler=target.compiler, progress=advance
        )
    if as_json:
        print_json(result.to_dict())
    else:
        show(*on_terminal(result, is_seeded=not inputs.files))
