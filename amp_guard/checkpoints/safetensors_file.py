"""Lists the tensors of a safetensors file."""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from amp_guard.checkpoints.stored import Record, Stored, View
from amp_guard.vocabulary.errors import DumpError

_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


def is_safetensors(head: bytes) -> bool:
    return head[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{"


def list_safetensors(path: Path) -> list[Stored]:
    """List them in the order of the file, so that reading them is one sequential pass."""
    try:
        # The library checks the header against the file, but does not give out the offsets.
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise DumpError(f"{path}: cut short, or not safetensors ({error})") from None
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    found = []
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
        offset = _LENGTH_BYTES + length + begin
        record = Record(path, offset, end - begin, swapped=sys.byteorder != "little")
        view = View(record, 0, (math.prod(shape),), (1,))
        found.append(Stored(name, _DTYPES.get(entry["dtype"]), shape, (view,)))
    return found
