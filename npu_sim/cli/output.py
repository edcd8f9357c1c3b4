"""Results go to standard output; warnings, errors and progress to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from npu_sim.report.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_PIPED_WIDTH = 200


def show(*parts: "RenderableType") -> None:
    """Strings are printed as they are: never as markup, and never wrapped."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part, lines=True), soft_wrap=True)
        else:
            console.print(part)


def print_json(document: object) -> None:
    """JSON has no infinity or NaN, so those become null."""
    finite = json.loads(json.dumps(document), parse_constant=lambda name: None)
    print(json.dumps(finite, indent=2))


def print_note(message: str) -> None:
    print(printable(message, lines=True), file=sys.stderr)


def print_warning(message: str) -> None:
    print_note(f"warning: {message}")


def print_error(message: str) -> None:
    print_note(f"error: {message}")


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of items done. The bar shows only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)
