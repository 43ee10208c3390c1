"""A checkpoint's tensor, as places in files that can be read piece by piece."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amp_guard.vocabulary.errors import DumpError, first_line

# Small enough that a piece is still in the processor's cache when it is scanned.
PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Record:
    """The bytes of one storage."""

    path: Path
    offset: int
    size: int
    member: str | None = None
    """Its name in a zip file, if it is compressed there."""
    swapped: bool = False
    """Whether its byte order is not this machine's."""


@dataclass(frozen=True)
class View:
    """Elements of a record. `start` and `strides` count elements."""

    record: Record
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: torch.dtype | None = None
    """None for a packed type that torch does not know."""
    shape: tuple[int, ...] = ()
    views: tuple[View, ...] = ()
    """One for each shard."""
    unreadable: str | None = None
    """What it is, if it has no values to read."""


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Makes any failure a `DumpError`: a damaged pickle or zip file can fail in any way."""
    try:
        yield
    except DumpError:
        raise
    except MemoryError:
        raise DumpError(f"{path}: too large for the memory that is free") from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise DumpError(f"{error.filename}: {error.strerror}") from None
        detail = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
        raise DumpError(f"{path}: cut short, or damaged ({detail})") from None


class PieceReader:
    """Reads through one small buffer. A memory map would keep every page that it touched."""

    def __init__(self) -> None:
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu")
        self._bytes = self._buffer.numpy().data

    def pieces(self, stored: Stored) -> Iterator[Tensor]:
        """The tensor's elements, in any order. Each piece is valid until the next is asked for."""
        dtype = stored.dtype
        assert dtype is not None
        elements = self._buffer.view(dtype)
        for view in filter(lambda view: view.numel, stored.views):
            record = view.record
            with parsing(record.path), contextlib.ExitStack() as opened:
                file: Any = opened.enter_context(open(record.path, "rb"))
                if record.member is not None:
                    archive = opened.enter_context(zipfile.ZipFile(file))
                    file = opened.enter_context(archive.open(record.member))
                for part in _split(_simplified(view), elements.numel()):
                    size = part.span * dtype.itemsize
                    file.seek(record.offset + part.start * dtype.itemsize)
                    if file.readinto(self._bytes[:size]) != size:
                        raise DumpError(
                            f"{record.path}: cut short, in the middle of {stored.name!r}"
                        )
                    if record.swapped:
                        numbers = self._buffer[:size].view(-1, dtype.to_real().itemsize)
                        numbers.copy_(numbers.flip(1))
                    yield elements.as_strided(part.shape, part.strides)


def _simplified(view: View) -> View:
    """The same elements, widest stride first, with neighbouring dimensions joined."""
    shape, strides = [1], [1]
    for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
        if stride == shape[0] * strides[0]:
            shape[0] *= length
        elif length > 1:
            shape, strides = [length, *shape], [stride, *strides]
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def _split(view: View, most: int) -> Iterator[View]:
    """Split a view into views that each span at most `most` elements."""
    if view.span <= most:
        yield view
        return
    length, stride = view.shape[0], view.strides[0]
    row = replace(view, shape=view.shape[1:], strides=view.strides[1:])
    if row.span > most:
        for index in range(length):
            yield from _split(replace(row, start=view.start + index * stride), most)
        return
    rows = (most - row.span) // stride + 1
    for index in range(0, length, rows):
        shape = (min(rows, length - index), *row.shape)
        yield replace(view, start=view.start + index * stride, shape=shape)
