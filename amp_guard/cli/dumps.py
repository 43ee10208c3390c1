"""The DUMP argument of `replay` and `report`."""

from typing import TYPE_CHECKING, Annotated

import typer

from amp_guard.vocabulary.errors import DumpError

if TYPE_CHECKING:
    from amp_guard.evidence.dump import Dump

DumpPath = Annotated[
    str,
    typer.Argument(
        metavar="DUMP", help="A dump, or a folder with the dumps of one failure: a path or a URL."
    ),
]


def open_dump(path: str) -> "Dump":
    from amp_guard.evidence.dump import load_dump
    from amp_guard.evidence.dump_listing import holds_dumps, list_dumps

    if holds_dumps(path):
        failures = list_dumps(path).failures
        if len(failures) > 1:
            raise DumpError(
                f"{path}: holds {len(failures)} failures; name one, such as {failures[-1].best}"
            )
        return load_dump(failures[0].best)
    return load_dump(path)
