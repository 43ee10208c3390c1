"""Lists the tensors of a `torch.distributed.checkpoint` folder, each with all of its shards."""

import io
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from amp_guard.checkpoints.inert_pickle import read_pickle
from amp_guard.checkpoints.pickled_tensors import shape_of
from amp_guard.checkpoints.stored import Stored, parsing
from amp_guard.checkpoints.torch_file import MAX_PICKLE_BYTES, ZIP, list_zip
from amp_guard.vocabulary.errors import DumpError, require_size

METADATA, DATA = ".metadata", ".distcp"


def is_metadata(path: Path) -> bool:
    """Ranks that save without collectives each write their own, such as `__1.metadata`."""
    return path.name == METADATA or (path.name.startswith("__") and path.suffix == METADATA)


def shard_path(index: Path, name: str) -> Path:
    """The file that `index` calls `name`, which must be in its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise DumpError(f"{index}: names a shard outside its folder, {name!r}")
    if not (index.parent / name).is_file():
        raise DumpError(f"{index}: its shard {name!r} is missing")
    return index.parent / name


def list_distributed(metadata: Path) -> list[Stored]:
    require_size(metadata, metadata.stat().st_size, MAX_PICKLE_BYTES, "in its pickle")
    with open(metadata, "rb") as file:
        state = read_pickle(file).state
    places: dict[str, list[Any]] = {}
    for index, place in state["storage_data"].items():
        places.setdefault(index.state["fqn"], []).append(place.state)
    found = []
    for name, entry in state["state_dict_metadata"].items():
        parts = [part for place in places.get(name, []) for part in _item(metadata, name, place)]
        if not entry.name.endswith("TensorStorageMetadata"):  # any other object, pickled whole
            found += parts
        elif parts:
            if unreadable := [part for part in parts if not part.views]:
                found.append(unreadable[0])
            else:
                views = tuple(view for part in parts for view in part.views)
                found.append(replace(parts[0], shape=shape_of(entry.state["size"]), views=views))
    return found


def _item(metadata: Path, name: str, place: dict[str, Any]) -> list[Stored]:
    """A data file is a row of items, each written by `torch.save`."""
    path = shard_path(metadata, place["relative_path"])
    start, length = place["offset"], place["length"]
    with parsing(path), open(path, "rb") as file:
        if start + length > path.stat().st_size:
            raise DumpError(f"{path}: cut short, in the middle of {name!r}")
        item = io.BufferedReader(_Window(file, start, length))
        if item.read(len(ZIP)) != ZIP:
            return [Stored(name, unreadable="compressed, or not stored by torch.save")]
        return list_zip(item, path, start, name)


class _Window(io.RawIOBase):
    """A part of a file as a file of its own, since a zip file is read from its end."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
