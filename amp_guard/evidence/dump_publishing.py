"""Puts a dump that was written on the local disk in its place, whole or not at all."""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.location import Location


@contextlib.contextmanager
def draft_folder(parent: Location, stem: str) -> Iterator[Path]:
    """An empty local folder for the dump's files. What is not published is deleted."""
    beside = Path(parent.path if parent.is_local else tempfile.gettempdir())
    # Not mkdtemp, whose folder the user's teammates could not read after the rename.
    draft = beside / f".{stem}-{secrets.token_hex(6)}{names.PARTIAL}"
    draft.mkdir(mode=0o777 if parent.is_local else 0o700, parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def free_names(parent: Location, stem: str) -> Iterator[Location]:
    for attempt in itertools.count(1):
        final = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        if final.kind() is None:
            yield final


def publish(draft: Path, final: Location) -> bool:
    """Put the draft in its place. Return False if another job took the name first."""
    if not final.is_local:
        return _upload(draft, final)
    try:
        os.rename(draft, final.path)
    except OSError as error:
        # A rename never replaces a folder that has files, or a link.
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            return False
        raise
    return True


def _upload(draft: Path, final: Location) -> bool:
    """Object stores cannot rename a folder. There `incident.json`, sent last, makes it a dump."""
    fs, marker = final.fs, final / draft.name
    unwanted = [marker]
    try:
        final.make_folder()
        fs.pipe_file(marker.path, b"")
        # Of two jobs that both got this far, at least one sees the other's marker.
        if any(child.name != marker.name for child in final.children()):
            return False
        for name in sorted(os.listdir(draft), key=lambda name: name == names.INCIDENT):
            unwanted.append(final / name)
            fs.put_file(str(draft / name), (final / name).path)
        del unwanted[1:]
        return True
    finally:
        for file in reversed(unwanted):
            with contextlib.suppress(Exception):
                fs.rm_file(file.path)
        if len(unwanted) > 1:
            with contextlib.suppress(Exception):
                fs.rmdir(final.path)
