"""The `npu-sim` program: its commands, and how an error becomes an exit status."""

import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

import npu_sim
from npu_sim import files, limits
from npu_sim.cli import (
    board,
    calibrate,
    check,
    compile,
    convert,
    coverage,
    dpi,
    estimate,
    headroom,
    inspect,
    quantize,
    run,
    sweep,
    targets,
    vectors,
)
from npu_sim.cli.output import print_json, print_note, print_warning

_OUTCOMES: dict[type, tuple[str, int]] = {
    npu_sim.DoesNotFitError: ("over budget", 1),
    npu_sim.UnavailableError: ("unavailable", 2),
}

app = typer.Typer(
    help="A bit-exact, cycle-approximate NPU emulator for TOSA, TFLite, ExecuTorch, ONNX and Core ML models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(estimate.estimate)
app.command()(check.check)
app.command()(vectors.vectors)
app.command()(coverage.coverage)
app.command()(dpi.dpi)
app.command()(headroom.headroom)
app.add_typer(board.app, name="board")
app.command()(calibrate.calibrate)
app.command()(sweep.sweep)
app.command()(quantize.quantize)
app.command("compile")(compile.compile_)
app.command()(convert.convert)
app.command()(inspect.inspect)
app.command()(targets.targets)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"npu-sim {npu_sim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale's encoding.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **how: print_warning(str(message))
        try:
            with limits.within_memory("finish this command"), files.job(), _unwinding_on_signals():
                app(arguments, prog_name="npu-sim")
        except npu_sim.Error as error:
            _stop(error, as_json="--json" in arguments)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that partial files and child processes are cleaned up.

    A signal that the caller ignores, as nohup does, or handles itself is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    taken = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _stop(error: npu_sim.Error, as_json: bool) -> NoReturn:
    status, code = _OUTCOMES.get(type(error), ("error", 2))
    print_note(f"{status}: {error}")
    if as_json:
        print_json({"status": status, **error.to_dict()})
    sys.exit(code)
