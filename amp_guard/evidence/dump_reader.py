"""Reads a dump folder. It may come from anyone, so nothing in it is trusted or executed."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_format import Header, Writer
from amp_guard.evidence.dump_json import Malformed, decode
from amp_guard.evidence.dump_tensors import Saved, restore
from amp_guard.evidence.location import Address, Location, locate, reading
from amp_guard.vocabulary.errors import DumpError, first_line, require_size
from amp_guard.vocabulary.records import Incident


@dataclass(frozen=True, eq=False)
class Dump:
    """A dump, read back by `load_dump`."""

    incident: Incident = field(repr=False)
    """Its `dump` is where the folder is now."""
    tensors: dict[str, Tensor] = field(repr=False)
    """On the CPU, under the names that `incident.inputs`, `outputs` and `harmed` give them."""
    omitted: dict[str, str] = field(repr=False)
    """The tensors that were not saved, and why."""
    message: str = field(repr=False)
    stack: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    """Versions, the platform and the device."""
    path: Path | str
    """The folder: a `Path` on the local disk, and a URL anywhere else."""
    writer: Writer
    format: int


def load_dump(path: Address) -> Dump:
    """Read a dump from its folder, or from any file in it, by a path or an fsspec URL.

    Raises `DumpError`, a `ValueError`, if it is cut, foreign, oversized or of a newer format.
    """
    folder = dump_folder(path)
    incident, header = read_incident(folder)
    return Dump(
        incident=incident,
        tensors=read_tensors(folder / names.TENSORS, header.saved_tensors),
        omitted=header.omitted_tensors,
        message=read_text(folder / names.MESSAGE).removesuffix("\n"),
        stack=read_text(folder / names.STACK),
        options=header.options,
        environment={**header.versions, "device": header.device},
        path=folder.address,
        writer=header.writer,
        format=header.format,
    )


def why_missing(dump: Dump, name: str) -> str:
    """Why a tensor that the incident describes has no values in the dump."""
    if name in dump.omitted:
        return dump.omitted[name]
    if dump.writer.world_size > 1 and dump.incident.rank != dump.writer.rank:
        return f"see the dump of rank {dump.incident.rank}, where the fault was born"
    return "the guard did not keep its values"


def dump_folder(path: Address) -> Location:
    """The dump's folder, if `path` is one or names one of its files."""
    folder = locate(path)
    with reading(folder):
        if (kind := folder.kind()) is None:
            raise DumpError(f"{folder}: no such file or folder")
        if kind != "directory":
            if folder.name not in names.SIZE_LIMITS:
                raise DumpError(
                    f"{folder}: not a dump, which is a folder that holds {names.INCIDENT}"
                )
            folder = folder.parent
        has_incident = (folder / names.INCIDENT).kind() is not None
        if _is_partial(folder) or (not has_incident and any(map(_is_partial, folder.children()))):
            raise DumpError(f"{folder}: not a whole dump, as its process did not finish writing it")
    if not has_incident:
        raise DumpError(f"{folder}: not a dump, as it holds no {names.INCIDENT}")
    return folder


def _is_partial(entry: Location) -> bool:
    return entry.name.startswith(".") and entry.name.endswith(names.PARTIAL)


def read_incident(folder: Location) -> tuple[Incident, Header]:
    """Only `incident.json`, which is all that a listing needs."""
    path = folder / names.INCIDENT
    text = read_text(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DumpError(f"{path}: cut short, or not JSON ({error})") from None
    number = data.get("format") if isinstance(data, dict) else None
    if type(number) is not int or number < 1:
        raise DumpError(f"{path}: not written by amp_guard, as it has no format number")
    if number > names.FORMAT:
        raise DumpError(
            f"{path}: format {number} is newer than this amp_guard reads "
            f"(up to {names.FORMAT}); upgrade amp_guard"
        )
    try:
        incident, header = decode(Incident, data), decode(Header, data)
    except (Malformed, RecursionError) as error:
        raise DumpError(f"{path}: damaged, as {error}") from None
    incident.dump = str(folder.absolute)
    return incident, header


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
            raise DumpError(
                f"{file}: {name!r} is not as {names.INCIDENT} describes it ({reason})"
            ) from None
    return tensors
