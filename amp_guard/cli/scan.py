"""`amp-guard scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from amp_guard.cli.output import (
    FOUND,
    WRONG_CALL,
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
    with working("Scanning", files.size) as advance:
        result = scan_checkpoint(files.paths, ignore or (), advance)
    result.unreadable += files.unreadable
    if as_json:
        print_json(result)
    else:
        _print(result, path if path.is_dir() else path.parent)
    raise typer.Exit(FOUND if result.findings else WRONG_CALL if result.unreadable else 0)


def _print(result: "CheckpointScan", folder: Path) -> None:
    # The files of one distributed checkpoint count as one: its tensors lie across them.
    several = sum(not file.endswith(".distcp") for file in result.files) > 1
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
                *[_place(found.file, folder)] * several,
            ]
            for found in result.findings
        ]
        print_table(headers + ["file"] * several, rows)
        say()
    extent = f"{counted(result.tensors, 'tensor')} in {counted(len(result.files), 'file')}"
    if result.ignored:
        extent += f", and {result.ignored:,} ignored"
    if result.unreadable:
        extent += f", and {counted(len(result.unreadable), 'file')} that could not be read"
    if result.findings:
        broken = sum(1 for found in result.findings if found.num_nan or found.num_inf)
        wide = sum(1 for found in result.findings if found.num_over_float16)
        verdict = f"{broken:,} with NaN or inf, {wide:,} with values beyond float16."
        say(f"{extent}: ", text(verdict, "bold red"))
    else:
        which = "those that were checked are" if result.unchecked or result.unreadable else "all"
        say(f"{extent}: ", text(f"{which} finite, and within float16.", "green"))
        if result.largest:
            say(
                f"The largest magnitude is {figure(result.largest.peak)}, in {result.largest.name}."
            )
    for name, reason in result.unchecked.items():
        complain(f"{name} was not checked: it is {reason}")
    for line in result.unreadable:
        complain(line)
    for line in result.foreign:
        complain(f"passed over {line}")


def _place(file: str, folder: Path) -> str:
    inside = Path(file).relative_to(folder)
    return str(inside.parent if inside.name == ".metadata" else inside)
