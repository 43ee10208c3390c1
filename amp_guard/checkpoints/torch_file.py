"""Lists the tensors of a file that `torch.save` or `torch.jit.save` wrote."""

import io
import struct
import sys
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from amp_guard.checkpoints.inert_pickle import read_pickle
from amp_guard.checkpoints.pickled_tensors import storage_dtype, tensors_in
from amp_guard.checkpoints.stored import Record, Stored
from amp_guard.vocabulary.errors import DumpError, require_size

MAX_PICKLE_BYTES = 2**30

ZIP = b"PK\x03\x04"
_LEGACY = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_COUNT_BYTES = 8


class ForeignFile(DumpError):
    """A file of some other kind, as opposed to a damaged checkpoint."""


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY in head


def list_zip(file: IO[bytes], path: Path, start: int = 0, name: str = "") -> list[Stored]:
    """`file` is one zip file, which lies at `start` in `path`. `name` is that of its root."""
    with zipfile.ZipFile(file) as archive:
        infos = {info.filename: info for info in archive.infolist()}
        pickles = [key for key in infos if key.rpartition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise ForeignFile(f"{path}: a zip file, but not one that torch.save wrote")
        if min(info.header_offset for info in infos.values()):
            raise DumpError(f"{path}: several files joined into one")
        top = pickles[0].removesuffix("data.pkl")
        order = b"little"
        if info := infos.get(f"{top}byteorder"):
            order = _contents(archive, file, info).read(min(info.file_size, len(order)))
        swapped = order != sys.byteorder.encode()
        found = []
        # TorchScript keeps the tensors that its code names in a second pickle.
        for stem, prefix in ("data", name), ("constants", "constants"):
            if (pickled := infos.get(f"{top}{stem}.pkl")) is None:
                continue
            require_size(path, pickled.file_size, MAX_PICKLE_BYTES, "in its pickle")
            records = {}
            for key, info in infos.items():
                if key.startswith(f"{top}{stem}/"):
                    member = None if info.compress_type == zipfile.ZIP_STORED else key
                    offset = 0 if member else start + _offset(file, info)
                    record = Record(path, offset, info.file_size, member, swapped)
                    records[key.rpartition("/")[2]] = record
            found += tensors_in(read_pickle(_contents(archive, file, pickled)), records, prefix)
        return found


def _contents(archive: zipfile.ZipFile, file: IO[bytes], info: zipfile.ZipInfo) -> IO[bytes]:
    if info.compress_type != zipfile.ZIP_STORED:
        return archive.open(info)
    # Not through `archive`, which wants a checksum that torch can be told to leave out.
    file.seek(_offset(file, info))
    return file


def _offset(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset + 26)  # the lengths of the name and the padding
    return int(info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))


def list_legacy(file: IO[bytes], path: Path) -> list[Stored]:
    """Read the format from before torch 1.6: five pickles, then each storage after its length."""
    itemsizes = {}

    def note(key: Any) -> None:
        if key[0] == "storage":
            itemsizes[key[2]] = storage_dtype(key[1]).itemsize

    _magic, _version, _system, root, keys = (read_pickle(file, note) for _ in range(5))
    records = {}
    for key in keys:
        size = struct.unpack("<Q", file.read(_COUNT_BYTES))[0] * itemsizes[key]
        records[key] = Record(path, file.tell(), size, swapped=sys.byteorder != "little")
        if file.seek(size, io.SEEK_CUR) > path.stat().st_size:
            raise DumpError(f"{path}: cut short, in the middle of its tensors")
    return tensors_in(root, records)
