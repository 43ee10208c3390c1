"""The DUMP argument of `replay` and `report`."""

from typing import TYPE_CHECKING, Annotated

import typer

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
    from amp_guard.evidence.dump_listing import one_dump

    return load_dump(one_dump(path))
