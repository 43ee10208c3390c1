"""What every subcommand prints with. Names from a file are text, never markup or escape codes."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box, progress
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

FOUND, WRONG_CALL = 1, 2

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 10_000


def text(value: object, style: str = "") -> Text:
    """Return text with its control characters spelt out, so that no file drives the terminal."""
    if isinstance(value, Text):
        return value
    plain = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return Text(plain.encode(encoding, "backslashreplace").decode(encoding), style)


def say(*parts: Text | str) -> None:
    _console().print(*map(text, parts), sep="", soft_wrap=True)


def complain(message: str) -> None:
    line = text(" ".join(message.splitlines()))
    _console(stderr=True).print(Text("amp-guard: ", "bold red") + line, soft_wrap=True)


def print_json(data: Any) -> None:
    """Print strict JSON, in which a float that is not finite is `"nan"`, `"inf"` or `"-inf"`."""
    from amp_guard.evidence.dump_json import encode

    print(json.dumps(encode(data), allow_nan=False, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Text | str]]) -> None:
    """Print a table. A header that ends in `>` is over a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, header_style="bold")
    for header in headers:
        side: JustifyMethod = "right" if header.endswith(">") else "left"
        table.add_column(header.removesuffix(">"), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    _console().print(table)


def alarm(count: int, style: str = "bold red") -> Text:
    """Return a count that stands out unless it is zero."""
    return Text(f"{count:,}", style if count else "dim")


@contextlib.contextmanager
def working(label: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show progress on a terminal's stderr, and yield a function that adds the bytes done."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda size: None
        return
    columns = [progress.SpinnerColumn(), progress.TextColumn(label)]
    if total_bytes is None:
        columns.append(progress.TimeElapsedColumn())
    else:
        columns += progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda size: bar.advance(task, size)


def _console(*, stderr: bool = False) -> Console:
    # In a pipe, a row stays on one line for grep.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, highlight=False, markup=False, emoji=False)
