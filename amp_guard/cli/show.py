"""`amp-guard show`."""

from typing import Annotated

import typer
from rich.text import Text

from amp_guard.cli.output import Json, complain, print_json, say, text
from amp_guard.vocabulary.numbers import counted

_FIELDS = ("step", "rank", "phase", "cause", "op", "module", "file", "line", "headline")
_MOST_RANKS_LISTED = 8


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
