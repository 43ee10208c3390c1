"""`amp-guard scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from amp_guard.cli.output import (
    FOUND,
    Json,
    alarm,
    complain,
    print_json,
    print_table,
    say,
    text,
    working,
)
from amp_guard.vocabulary.numbers import counted, figure

if TYPE_CHECKING:
    from amp_guard.checkpoints import CheckpointScan


def scan(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A safetensors, torch or Lightning file, an index of shards, or a folder.",
        ),
    ],
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Pass over tensors with such names. Can be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List a checkpoint's tensors that hold NaN or Inf, or would not fit float16."""
    from amp_guard.checkpoints import checkpoint_files, scan_checkpoint

    files = checkpoint_files(path)
    with working("Scanning", sum(file.stat().st_size for file in files)) as advance:
        result = scan_checkpoint(files, ignore or (), advance)
    if as_json:
        print_json(result)
    else:
        _print(result)
    raise typer.Exit(FOUND if result.findings else 0)


def _print(result: "CheckpointScan") -> None:
    several = len(result.files) > 1
    if result.findings:
        headers = ["tensor", "type", "NaN>", "inf>", "over float16>", "finite peak>"]
        rows: list[list[Text | str]] = [
            [
                found.name,
                f"{found.dtype}{list(found.shape)}",
                alarm(found.num_nan),
                alarm(found.num_inf),
                alarm(found.num_over_float16, "bold yellow"),
                figure(found.peak),
                *[Path(found.file).name] * several,
            ]
            for found in result.findings
        ]
        print_table(headers + ["file"] * several, rows)
        say()
    extent = f"{counted(result.tensors, 'tensor')} in {counted(len(result.files), 'file')}"
    if result.ignored:
        extent += f", and {result.ignored:,} ignored"
    if result.findings:
        broken = sum(1 for found in result.findings if found.num_nan or found.num_inf)
        wide = sum(1 for found in result.findings if found.num_over_float16)
        verdict = f"{broken:,} with NaN or inf, {wide:,} with values beyond float16."
        say(f"{extent}: ", text(verdict, "bold red"))
    else:
        say(f"{extent}: ", text("all finite, and within float16.", "green"))
        if result.largest:
            say(
                f"The largest magnitude is {figure(result.largest.peak)}, in {result.largest.name}."
            )
    for name, reason in result.unchecked.items():
        complain(f"{name} was not checked: it is {reason}")
