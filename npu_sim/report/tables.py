"""Terminal tables."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from npu_sim.report.text import printable

_LONGEST_NAME = 44
_TEXT_WIDTH = 140


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: Iterable[str] = ()
) -> Table:
    """Columns are aligned as numbers, but for `text_columns`. Cells are shown literally."""
    left = set(text_columns)
    columns = [
        Column(Text(printable(h)), justify="left" if h in left else "right", overflow="fold") for h in headers
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def as_text(parts: Iterable[RenderableType]) -> str:
    """What the terminal would show."""
    stream = io.StringIO()
    console = Console(file=stream, markup=False, highlight=False, emoji=False, width=_TEXT_WIDTH)
    for part in parts:
        console.print(printable(part, lines=True) if isinstance(part, str) else part)
    return stream.getvalue()


def short_name(name: str) -> str:
    """Keep the end of a long name. Converters join the names of fused layers, so the starts are alike."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
