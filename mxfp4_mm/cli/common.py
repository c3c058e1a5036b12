"""Options and output that the subcommands share."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from mxfp4_mm.cli.output import say

T = TypeVar("T")

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
TimeoutOption = Annotated[
    float,
    typer.Option(
        min=0.1, max=1e6, metavar="SECONDS", help="How long one import or shape may take."
    ),
]


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Yield `items`, with a bar on a terminal and a line each elsewhere, on stderr."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, description=label, console=console, transient=True)
        return
    for done, item in enumerate(items, start=1):
        typer.echo(f"{label} {done}/{len(items)}", err=True)
        yield item


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str | None = None
) -> None:
    """Print a table whose cells are never cut short or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    terminal, text = Console(stderr=True), io.StringIO()
    Console(file=text, width=terminal.width if terminal.is_terminal else 240).print(table)
    say(text.getvalue() + (caption or ""))


def print_json(report: object) -> None:
    say(json.dumps(report, indent=2, allow_nan=False))
