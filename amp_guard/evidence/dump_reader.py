"""Reads a dump folder. It may come from anyone, so nothing in it is trusted or executed."""

import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_format import Header, Writer
from amp_guard.evidence.dump_json import Malformed, decode
from amp_guard.evidence.dump_tensors import restore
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
    path: Path
    writer: Writer
    format: int


def load_dump(path: str | os.PathLike[str]) -> Dump:
    """Read a dump from its folder, or from the path of any file in it.

    Raises `DumpError`, a `ValueError`, if it is cut, foreign, oversized or of a newer format.
    """
    folder = dump_folder(path)
    incident, header = read_incident(folder)
    return Dump(
        incident=incident,
        tensors=_read_tensors(folder / names.TENSORS, header),
        omitted=header.omitted_tensors,
        message=_read_text(folder / names.MESSAGE).removesuffix("\n"),
        stack=_read_text(folder / names.STACK),
        options=header.options,
        environment={**header.versions, "device": header.device},
        path=folder,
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


def dump_folder(path: str | os.PathLike[str]) -> Path:
    """The dump's folder, if `path` is one or names one of its files."""
    folder = Path(path)
    if not os.path.exists(folder):
        raise DumpError(f"{folder}: no such file or folder")
    if not folder.is_dir():
        if folder.name not in names.SIZE_LIMITS:
            raise DumpError(f"{folder}: not a dump, which is a folder that holds {names.INCIDENT}")
        folder = folder.parent
    if folder.name.startswith(".") and folder.name.endswith(names.PARTIAL):
        raise DumpError(f"{folder}: not a whole dump, as its process did not finish writing it")
    if not os.path.lexists(folder / names.INCIDENT):
        raise DumpError(f"{folder}: not a dump, as it holds no {names.INCIDENT}")
    return folder


def read_incident(folder: Path) -> tuple[Incident, Header]:
    """Only `incident.json`, which is all that a listing needs."""
    path = folder / names.INCIDENT
    text = _read_text(path)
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
    incident.dump = os.path.abspath(folder)
    return incident, header


def _check_size(path: Path) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise DumpError(f"{path}: cannot be read ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):
        raise DumpError(f"{path}: not a regular file")
    require_size(path, status.st_size, names.SIZE_LIMITS[path.name])


def _read_text(path: Path) -> str:
    _check_size(path)
    try:
        return path.read_bytes().decode("utf-8")
    except OSError as error:
        raise DumpError(f"{path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise DumpError(f"{path}: cut short, or not UTF-8 text") from None


def _read_tensors(path: Path, header: Header) -> dict[str, Tensor]:
    _check_size(path)
    try:
        arrays = load_file(path)
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise DumpError(f"{path}: cut short, or not safetensors ({first_line(error)})") from None
    tensors = {}
    for name, saved in header.saved_tensors.items():
        try:
            tensors[name] = restore(name, saved, arrays)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = f"no {error}" if isinstance(error, KeyError) else first_line(error)
            raise DumpError(
                f"{path}: {name!r} is not as {names.INCIDENT} describes it ({reason})"
            ) from None
    return tensors
