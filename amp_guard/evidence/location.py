"""A file or folder on the local disk, or on any file system that fsspec knows."""

import contextlib
import errno
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TextIO

import fsspec

from amp_guard.vocabulary.errors import DumpError, first_line

# One slash will do, as pathlib makes "s3:/bucket" of "s3://bucket". One letter is a Windows drive.
_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+)://?(.*)", re.DOTALL)
_LOCAL_PROTOCOLS = ("file", "local")


@dataclass(frozen=True, eq=False)
class Location:
    """Use only the methods of `fs` that take one path: the others expand `*` and `[`."""

    address: Path | str
    """As users see it: a `Path` on the local disk, and a URL anywhere else."""
    fs: fsspec.AbstractFileSystem
    path: str
    """As `fs` takes it."""

    def __str__(self) -> str:
        return str(self.address)

    def __truediv__(self, name: str) -> "Location":
        return self._moved(lambda path: posixpath.join(path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.address, Path)

    @property
    def name(self) -> str:
        return PurePath(self.path).name

    @property
    def parent(self) -> "Location":
        return self._moved(lambda path: posixpath.dirname(path.rstrip("/") or path))

    @property
    def absolute(self) -> "Location":
        return _local(Path(self.path)) if self.is_local else self

    def kind(self) -> str | None:
        """`file`, `directory`, another of fsspec's types, or None if nothing is there."""
        self.fs.invalidate_cache()  # another process may have written since the last listing
        try:
            return str(self.fs.info(self.path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self) -> list["Location"]:
        self.fs.invalidate_cache()
        paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        # An object store may list a folder in itself.
        return [self / posixpath.basename(path) for path in sorted(paths - {self.path})]

    def make_folder(self) -> None:
        """Make it if that is allowed. An object store needs no folder, and may refuse to look."""
        with contextlib.suppress(PermissionError, NotImplementedError):
            self.fs.makedirs(self.path, exist_ok=True)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The file itself, or a download of it that lasts as long as the block."""
        if isinstance(self.address, Path):
            yield self.address
            return
        with tempfile.TemporaryDirectory(prefix="amp_guard_", ignore_cleanup_errors=True) as folder:
            copy = Path(folder, self.name)
            self.fs.get_file(self.path, str(copy))
            yield copy

    @contextlib.contextmanager
    def appending(self) -> Iterator[TextIO]:
        """Object stores cannot append, so a remote file is sent whole when the block ends."""
        self.parent.make_folder()
        if self.kind() is None and not self.is_local:
            self.fs.pipe_file(self.path, b"")
        with self.on_disk() as path:
            # By lines: the last ones before a crash are those that matter.
            with open(path, "a", buffering=1, encoding="utf-8") as file:
                yield file
            if not self.is_local:
                self.fs.put_file(str(path), self.path)

    def _moved(self, move: Callable[[str], str]) -> "Location":
        if isinstance(self.address, Path):
            return _local(Path(move(self.address.as_posix())))
        # In a chain such as `zip://dumps::s3://bucket/a.zip`, the first path is the file's own.
        chain, _, rest = self.address.partition("://")
        own, separator, container = rest.partition("::")
        return Location(f"{chain}://{move(own)}{separator}{container}", self.fs, move(self.path))


Address = str | os.PathLike[str] | Location


def locate(address: Address) -> Location:
    """Find the file system of a path or URL. One that is unknown or missing is a `DumpError`."""
    if isinstance(address, Location):
        return address
    if not (found := _URL.fullmatch(os.fspath(address))):
        return _local(Path(address))
    if found[1] in _LOCAL_PROTOCOLS:
        return _local(Path(fsspec.core.strip_protocol(found[0])))
    url = f"{found[1]}://{found[2]}"
    with reading(url, "cannot be opened"):
        fs, path = fsspec.core.url_to_fs(url)
    return Location(url, fs, path.rstrip("/") or path)


@contextlib.contextmanager
def reading(what: object, verdict: str = "cannot be read") -> Iterator[None]:
    """Makes any failure a `DumpError`. Each remote file system has exceptions of its own."""
    try:
        yield
    except DumpError:
        raise
    except Exception as error:
        # torch reports a failed allocation or memory map as a `RuntimeError`.
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise DumpError(f"{what}: too large for the memory that is free") from None
        raise DumpError(f"{what}: {verdict} ({reason_for(error)})") from None


def reason_for(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"


def _local(path: Path) -> Location:
    return Location(path, fsspec.filesystem("file"), Path(os.path.abspath(path)).as_posix())
