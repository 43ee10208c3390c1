"""`amp-guard show`, `replay` and `report`, which read a dump."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from amp_guard.cli.output import Json, alarm, complain, print_json, print_table, say, text, working
from amp_guard.vocabulary.numbers import counted, figure

if TYPE_CHECKING:
    from amp_guard.evidence.dump import Dump
    from amp_guard.evidence.dump_replay import Trial

DumpPath = Annotated[
    str,
    typer.Argument(
        metavar="DUMP", help="A dump, or a folder with the dumps of one failure: a path or a URL."
    ),
]
_FIELDS = ("step", "rank", "phase", "cause", "op", "module", "file", "line", "headline")
_MOST_RANKS_LISTED = 8
_PAGE = Path("report.html")


def show(
    path: Annotated[
        str, typer.Argument(metavar="DUMP", help="A dump, or a folder of dumps: a path or a URL.")
    ],
    as_json: Json = False,
) -> None:
    """Print a dump's message again, or list a folder of dumps."""
    from amp_guard.evidence.dump import load_dump
    from amp_guard.evidence.dump_json import encode
    from amp_guard.evidence.dump_listing import holds_dumps

    if holds_dumps(path):
        _list(path, as_json)
        return
    dump = load_dump(path)
    if as_json:
        extras = {"message": dump.message, "environment": dump.environment, "options": dump.options}
        tensors = {"tensors": list(dump.tensors), "omitted_tensors": dump.omitted}
        print_json({"format": dump.format, **encode(dump.incident), **extras, **tensors})
    else:
        say(_coloured(dump.message))


def _coloured(message: str) -> Text:
    result = text(message)
    result.highlight_regex(r"\A.*", "bold red")
    result.highlight_regex(r"(?m)(?<=\|) *\^+.*$", "red")
    result.highlight_regex(r"(?m)^  [a-z]+( \d+)?(?=  )", "bold cyan")
    result.highlight_regex(r"(?m)^ *\d* \|", "dim")
    return result


def _list(folder: str, as_json: bool) -> None:
    from amp_guard.evidence.dump_listing import list_dumps

    listing = list_dumps(folder)
    if as_json:
        failures = [
            {name: getattr(failure.incident, name) for name in _FIELDS}
            | {"time": failure.time, "dumps": {r: str(d) for r, d in failure.dumps.items()}}
            for failure in listing.failures
        ]
        print_json({"failures": failures, "unreadable": listing.unreadable})
        return
    for failure in listing.failures:
        incident = failure.incident
        say(text(incident.headline or f"{incident.cause} at step {incident.step}", "bold"))
        place = f"  {incident.file}:{incident.line}" if incident.file else ""
        say(text(f"  {failure.time[:19].replace('T', ' ')} UTC{place}", "dim"))
        shown = {*list(failure.dumps)[:_MOST_RANKS_LISTED], incident.rank}
        for rank, path in failure.dumps.items():
            born = "  (born here)" if rank == incident.rank and len(failure.dumps) > 1 else ""
            if rank in shown:
                say(f"  rank {rank}  ", text(path, "cyan"), text(born, "red"))
        if others := len(failure.dumps.keys() - shown):
            say(f"  and {counted(others, 'more rank')}")
        say()
    dumps = sum(len(failure.dumps) for failure in listing.failures)
    say(f"{counted(len(listing.failures), 'failure')} in {counted(dumps, 'dump')}")
    for reason in listing.unreadable:
        complain(reason)


def replay(path: DumpPath, as_json: Json = False) -> None:
    """Run the blamed op again, in its own dtype and in wider ones.

    It needs neither your code nor a GPU. Only numeric aten ops are run.
    """
    from amp_guard.evidence import dump_replay

    dump = _open_dump(path)
    with working("Replaying"):
        result = dump_replay.replay(dump)
    if as_json:
        print_json(result)
        return
    inputs = [f"{i.dtype}{list(i.shape)}" for i in dump.incident.inputs if i.dtype]
    say(text(dump.incident.headline, "bold"))
    say(f"{result.op}({', '.join(inputs)})\n")
    print_table(["dtype", "result", "NaN>", "inf>", "finite peak>"], map(_row, result.trials))
    say("\n", text(result.conclusion, "bold"))


def _row(trial: "Trial") -> list[Text | str]:
    label = f"{trial.dtype} (as it ran)" if trial.as_run else trial.dtype
    if (stats := trial.stats) is None:
        return [label, text(f"not run: {trial.error}", "yellow"), "", "", ""]
    result = text("finite", "green") if stats.finite else text("not finite", "bold red")
    peak = "" if stats.peak is None else figure(stats.peak)
    return [label, result, alarm(stats.num_nan), alarm(stats.num_inf), peak]


def report(
    path: DumpPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = _PAGE,
    private: Annotated[
        bool,
        typer.Option(
            "--private", help="Also show the command line, the options and the rows' values."
        ),
    ] = False,
) -> None:
    """Write a dump as one offline HTML page, to read or to attach to a bug report."""
    from amp_guard.evidence.page.report import render_report

    dump = _open_dump(path)
    with working("Drawing"):
        page = render_report(dump, private=private)
    output.write_text(page, encoding="utf-8", errors="backslashreplace")
    say("Wrote ", text(output, "cyan"))


def _open_dump(path: str) -> "Dump":
    from amp_guard.evidence.dump import load_dump
    from amp_guard.evidence.dump_listing import one_dump

    return load_dump(one_dump(path))
