"""A checkpoint's tensor, as a place in a file that can be read piece by piece."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from amp_guard.vocabulary.errors import DumpError

# Small enough that a piece is still in the processor's cache when it is scanned.
PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: torch.dtype | None
    """None for a packed type that torch or the kernels do not know."""
    shape: tuple[int, ...]
    place: int | Tensor
    """The offset of its elements in the file, or the tensor if they are not one run of bytes."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class PieceReader:
    """Reads through one small buffer. A memory map would keep every page that it touched."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu")
        self._bytes = self._buffer.numpy().data

    def __enter__(self) -> "PieceReader":
        self._file = open(self._path, "rb", buffering=0)
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def pieces(self, stored: Stored) -> Iterator[Tensor]:
        """The tensor's elements, in any order. Each piece is valid until the next is asked for."""
        if isinstance(stored.place, Tensor):
            yield stored.place
            return
        assert stored.dtype is not None
        elements = self._buffer.view(stored.dtype)
        self._file.seek(stored.place)
        left = stored.numel * stored.dtype.itemsize
        while left:
            size = min(left, PIECE_BYTES)
            self._fill(size, stored.name)
            left -= size
            yield elements if size == PIECE_BYTES else elements[: size // stored.dtype.itemsize]

    def _fill(self, size: int, name: str) -> None:
        done = 0
        while done < size:
            if not (count := self._file.readinto(self._bytes[done:size])):
                raise DumpError(f"{self._path}: cut short, in the middle of {name!r}")
            done += count
