"""Lists the tensors of a file that `torch.save` wrote, with `weights_only` throughout."""

import contextlib
import pickle
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amp_guard.checkpoints.stand_ins import stand_ins
from amp_guard.checkpoints.stored import Stored
from amp_guard.hooks import compat
from amp_guard.vocabulary.errors import DumpError, first_line, require_size

MAX_PICKLE_BYTES = 2**28
MAX_WHOLE_BYTES = 2**33
"""For the files that cannot be streamed: those from before torch 1.6, and repacked ones."""

_ZIP = b"PK\x03\x04"
_LEGACY = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[:-1]
_ALIGNMENT = 64
# Lightning's callbacks start their best score at infinity, and that is no fault.
_BOOKKEEPING = ("callbacks.", "loops.")


def is_torch_file(head: bytes) -> bool:
    return head.startswith((_ZIP, _LEGACY))


def list_torch_file(path: Path) -> list[Stored]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _list(path)
    except (DumpError, OSError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise DumpError(f"{path}: {_cause(error)}") from None


def _list(path: Path) -> list[Stored]:
    with open(path, "rb") as file:
        zipped = file.read(len(_ZIP)) == _ZIP
    if not zipped:
        require_size(path, path.stat().st_size, MAX_WHOLE_BYTES, "to load whole")
        return _in_memory(path, mmap=False)
    records = _records(path)
    entries, refused = stand_ins(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if refused:
        raise DumpError(f"{path}: {_refusal(', '.join(refused[:3]))}")
    with torch.serialization.safe_globals(entries):
        if records is None:
            return _in_memory(path, mmap=False)
        placed: list[Stored | None] = [None]
        with contextlib.suppress(Exception):  # some layouts cannot be built on the meta device
            placed = [_place(name, t, records) for name, t in _load(path, "meta", mmap=False)]
        compat.forget_loaded_sparse_tensors()
        if all(placed):
            return [stored for stored in placed if stored]
        # A map costs memory only for the pages that are touched, which are the odd tensors'.
        mapped = _in_memory(path, mmap=True)
    if len(placed) != len(mapped):
        return mapped
    return [streamed or whole for streamed, whole in zip(placed, mapped, strict=True)]


def _records(path: Path) -> dict[int, int] | None:
    """Each record's size by the offset of its bytes; None unless they lie as torch lays them."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in infos:
            raise DumpError(f"{path}: a zip file, but not one that torch.save wrote")
        if "constants.pkl" in infos:
            raise DumpError(f"{path}: a TorchScript archive, which holds code; save a state_dict")
        require_size(path, infos["data.pkl"].file_size, MAX_PICKLE_BYTES, "in its pickle")
        records = {}
        for info in infos.values():
            file.seek(info.header_offset + 26)  # the lengths of the name and the padding
            records[info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))] = (
                info.file_size
            )
        stored = all(info.compress_type == zipfile.ZIP_STORED for info in infos.values())
        if stored and not any(offset % _ALIGNMENT for offset in records):
            order = archive.read(infos["byteorder"]) if "byteorder" in infos else b"little"
            if order == sys.byteorder.encode():
                return records
    require_size(path, sum(records.values()), MAX_WHOLE_BYTES, "to load whole")
    return None


def _place(name: str, tensor: Tensor, records: dict[int, int]) -> Stored | None:
    """Where a tensor that was loaded on the meta device lies, if it is one run of bytes."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested:
        return None
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    # Private, and absent from older releases: the file is then read through a memory map.
    record = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if record not in records or not tensor.permute(by_stride).is_contiguous():
        return None
    start = int(tensor.storage_offset()) * tensor.itemsize
    if start + tensor.nbytes > records[record]:
        return None
    return Stored(name, tensor.dtype, tuple(tensor.shape), record + start)


def _in_memory(path: Path, *, mmap: bool) -> list[Stored]:
    return [
        Stored(name, tensor.dtype, () if tensor.is_nested else tuple(tensor.shape), tensor)
        for name, tensor in _load(path, "cpu", mmap=mmap)
    ]


def _load(path: Path, device: str, *, mmap: bool) -> list[tuple[str, Tensor]]:
    root = torch.load(path, map_location=device, weights_only=True, mmap=mmap)
    lightning = isinstance(root, dict) and "pytorch-lightning_version" in root
    return [
        (name, tensor)
        for name, tensor in _walk(root)
        if not (lightning and name.startswith(_BOOKKEEPING) and tensor.dim() == 0)
    ]


def _walk(root: Any) -> Iterator[tuple[str, Tensor]]:
    """Every tensor with its dotted path. A pickle may nest deeply, and may hold itself."""
    pending, seen = [("", root)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Tensor):
            yield name or "tensor", value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            prefix = f"{name}." if name else ""
            pending += [(f"{prefix}{key}", item) for key, item in items][::-1]


def _refusal(names: str) -> str:
    return f"holds objects that weights_only loading refuses ({names}); save its tensors alone"


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if named := re.search(r"GLOBAL (\S*\w) ", text):
        return _refusal(named[1])
    # torch wraps the unpickler's own words in a paragraph of advice.
    detail = first_line(text.rpartition("WeightsUnpickler error:")[2])
    return f"cut short, or not readable with weights_only ({detail or type(error).__name__})"
