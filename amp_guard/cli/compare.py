"""`amp-guard compare`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from amp_guard.cli.output import FOUND, Json, complain, print_json, print_table, say, text, working
from amp_guard.vocabulary.numbers import counted

if TYPE_CHECKING:
    from amp_guard.evidence.compare import Comparison

_MOST_ROWS = 20


def compare(
    a: Annotated[str, typer.Argument(help="The float32 run's level-3 logs: a folder or a file.")],
    b: Annotated[str, typer.Argument(help="The low-precision run's.")],
    loss_scale: Annotated[float, typer.Option(help="The loss scale of the second run.")] = 1,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Also write every row, to a .xlsx or .csv file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find where a low-precision run parts from a float32 one."""
    from amp_guard.evidence.compare import compare_logs, tables

    if output:
        tables.check_ending(output)
    with working("Comparing"), warnings.catch_warnings(record=True) as notices:
        comparison = compare_logs(a, b, loss_scale)
        if output:
            comparison.write(output)
    for notice in notices:
        complain(str(notice.message).removeprefix("amp_guard: "))
    if as_json:
        print_json({"rows": len(comparison.rows), "abnormal": comparison.abnormal})
    else:
        _print(comparison)
        if output:
            say("Wrote ", text(output, "cyan"))
    raise typer.Exit(FOUND if comparison.abnormal else 0)


def _print(comparison: "Comparison") -> None:
    abnormal, total = comparison.abnormal, counted(len(comparison.rows), "tensor")
    if alone := sum(not (row.reference and row.low) for row in comparison.rows):
        total += f", {alone:,} of them in one log only"
    if not abnormal:
        say(f"{total}: ", text("the runs agree.", "green"))
        return
    print_table(
        ["log", "op", "tensor", "how the runs part"],
        ([row.worker, row.op, row.name, "; ".join(row.reasons)] for row in abnormal[:_MOST_ROWS]),
    )
    if len(abnormal) > _MOST_ROWS:
        say(f"and {len(abnormal) - _MOST_ROWS:,} more, which --output and --json include")
    verdict = f"{len(abnormal):,} abnormal, the first at {abnormal[0].place}."
    say(f"\n{total}: ", text(verdict, "bold red"))
