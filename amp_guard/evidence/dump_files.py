"""Reads one file of a dump, within its size limit."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_tensors import Saved, restore
from amp_guard.evidence.location import Location, reading
from amp_guard.vocabulary.errors import DumpError, first_line, require_size


@contextlib.contextmanager
def opened(file: Location) -> Iterator[Path]:
    """One of a dump's files, on the local disk. Any failure in the block is a `DumpError`."""
    with reading(file):
        info = file.fs.info(file.path)
        if info["type"] != "file":
            raise DumpError(f"{file}: not a regular file")
        require_size(file, info["size"] or 0, names.SIZE_LIMITS[file.name])
        with file.on_disk() as path:
            yield path


def read_text(file: Location) -> str:
    with opened(file) as path:
        try:
            return path.read_bytes().decode("utf-8")
        except UnicodeDecodeError:
            raise DumpError(f"{file}: cut short, or not UTF-8 text") from None


def read_tensors(file: Location, described: Mapping[str, Saved]) -> dict[str, Tensor]:
    with opened(file) as path:
        try:
            arrays = load_file(path)
        except (SafetensorError, ValueError) as error:
            reason = first_line(error)
            raise DumpError(f"{file}: cut short, or not safetensors ({reason})") from None
    tensors = {}
    for name, saved in described.items():
        try:
            tensors[name] = restore(name, saved, arrays)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = f"no {error}" if isinstance(error, KeyError) else first_line(error)
            index = names.INCIDENT if file.name == names.TENSORS else names.STEP
            raise DumpError(f"{file}: {name!r} is not as {index} describes it ({reason})") from None
    return tensors
