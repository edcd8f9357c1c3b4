"""`npu-sim board`: comparisons with a board, live or from its log."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npu_sim.cli import options
from npu_sim.cli.output import print_error, print_json, progress_bar, show
from npu_sim.errors import InputError

if TYPE_CHECKING:
    from npu_sim.check.board.results import BoardReport

app = typer.Typer(help="Compare a board with the emulator, live or from its log.", no_args_is_help=True)

FloatTolerance = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="For outputs computed in floats: the error allowed, as a share of the largest value. "
        "Default: 1e-4, or 1e-2 for fp16.",
    ),
]
Platform = Annotated[
    str | None, typer.Option(metavar="fvp|fpga|silicon", help="What the firmware ran on; kept in the report.")
]


@app.command()
@options.grouped
def check(
    model: options.ModelPath,
    port: Annotated[
        str,
        typer.Option(
            "--port", metavar="PORT", help="A device such as /dev/ttyACM0 or COM3, or socket://HOST:PORT."
        ),
    ],
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="How many inputs to send. Default: 5, or all of --input.")
    ] = None,
    seed: options.Seed = 0,
    baud: Annotated[
        int | None, typer.Option(metavar="RATE", help="Default: try 115200, 921600 and 9600.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a reply.")] = 5,
    infer_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for an inference.")
    ] = 30,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="raw|unsigned|float32",
            help="How stock firmware takes its input. Default: by its model id.",
        ),
    ] = None,
    float_tolerance: FloatTolerance = None,
    platform: Platform = None,
    output_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each sample's inputs and the board's outputs.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Send inputs to a board, and compare its outputs and time with the emulator's.

    A board that does not answer ends this with exit 2, after 10 s with the default time-out.
    """
    from npu_sim.check.board.check import DEFAULT_SAMPLES, check_board

    loaded = reading.open(model, inputs.files)
    dataset = inputs.open(loaded) if inputs.files else None

    def compare() -> "BoardReport":
        with progress_bar("Samples", samples or (len(dataset) if dataset else DEFAULT_SAMPLES)) as advance:
            return check_board(
                loaded,
                port,
                samples=samples,
                inputs=dataset,
                seed=seed,
                target=target.open(loaded),
                compiler=target.compiler,
                baud=baud,
                timeout=timeout,
                infer_timeout=infer_timeout,
                encoding=encoding,
                float_tolerance=float_tolerance,
                platform=platform,
                output_dir=output_dir,
                progress=advance,
            )

    _conclude(compare, as_json)


@app.command("import")
@options.grouped
def import_(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="From Arm's ML evaluation kit or ExecuTorch's Arm runner.")
    ],
    model: Annotated[Path, typer.Option("--model", metavar="MODEL", help="The model that the board ran.")],
    inputs: options.InputOptions,
    target: options.TargetOptions,
    reading: options.ModelOptions,
    raw_inputs: Annotated[
        list[Path] | None,
        typer.Option("--raw-input", metavar="FILE", help="The inputs' bytes, one after another."),
    ] = None,
    raw_outputs: Annotated[
        list[Path] | None,
        typer.Option("--raw-output", metavar="FILE", help="The outputs' bytes, one after another."),
    ] = None,
    float_tolerance: FloatTolerance = None,
    platform: Platform = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare the outputs and counters in a board's log with the emulator's.

    Wrong outputs give exit 1, and a damaged capture exit 2.
    """
    from npu_sim.check.board.importer import import_log

    loaded = reading.open(model, inputs.files)
    dataset = inputs.open(loaded) if inputs.files else None
    _conclude(
        lambda: import_log(
            log,
            loaded,
            inputs=dataset,
            raw_inputs=raw_inputs or (),
            raw_outputs=raw_outputs or (),
            target=target.open(loaded),
            compiler=target.compiler,
            float_tolerance=float_tolerance,
            platform=platform,
        ),
        as_json,
        counters_suffice=not (inputs.files or raw_inputs or raw_outputs),
    )


@app.command()
def serve(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .tflite file, or a C array of one.")],
    port: Annotated[
        str | None,
        typer.Option(
            "--port",
            metavar="PORT",
            help="A device such as /dev/ttyGS0; pty, for a new pseudo-terminal; a NUMBER on loopback; "
            "or socket://HOST:NUMBER. Default: 7650.",
        ),
    ] = None,
    baud: Annotated[int, typer.Option(metavar="RATE", help="Of a device.")] = 115200,
    kernels: Annotated[
        str, typer.Option(metavar="reference|optimised|xnnpack", help="For the layers on the CPU.")
    ] = "reference",
    delegate: Annotated[
        str | None, typer.Option(metavar="LIBRARY", help="Such as /usr/lib/libethosu_delegate.so.")
    ] = None,
    delegate_options: Annotated[
        list[str] | None,
        typer.Option("--delegate-option", metavar="KEY=VALUE", help="Passed to the delegate."),
    ] = None,
) -> None:
    """On a Linux board: run a model with LiteRT or tflite-runtime, and answer `board check`.

    For a board without npu-sim, copy npu_sim/check/board/serve.py alone. It takes the same arguments.
    """
    from npu_sim.check.board import serve as agent
    from npu_sim.formats.model_file import read_model_bytes

    try:
        served = agent.ServedModel(read_model_bytes(model), kernels, delegate, delegate_options or ())
        agent.serve(served, port or agent.DEFAULT_PORT, baud)
    except agent.ServeError as cause:
        raise InputError(str(cause)) from cause
    except KeyboardInterrupt:
        pass


@app.command()
def ports(as_json: options.AsJson = False) -> None:
    """List this computer's serial ports."""
    from npu_sim.check.board.link import list_ports
    from npu_sim.report import boards

    found = list_ports()
    if as_json:
        print_json({"ports": [vars(port) for port in found]})
    else:
        show(boards.ports(found))


def _conclude(compare: Callable[[], "BoardReport"], as_json: bool, counters_suffice: bool = False) -> None:
    """An unfinished comparison still shows its report. Given inputs, outputs must be compared."""
    from npu_sim.check.board.results import UnfinishedError
    from npu_sim.report.comparison import on_terminal

    failure = {}
    try:
        report = compare()
    except UnfinishedError as error:
        report, failure = error.report, {"error": type(error).__name__}
    if as_json:
        print_json(report.to_dict() | failure)
    else:
        show(*on_terminal(report))
    if report.message:
        print_error(report.message)
    if is_void := not (report.samples or report.message or counters_suffice):
        print_error("no output was compared; make the firmware print its outputs")
    raise typer.Exit(2 if failure or is_void else 1 if report.mismatches else 0)
