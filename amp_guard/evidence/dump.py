"""Reads a dump folder. It may come from anyone, so nothing in it is trusted or executed."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_guard.evidence import dump_format as names
from amp_guard.evidence import dump_step as parts
from amp_guard.evidence.dump_files import read_tensors, read_text
from amp_guard.evidence.dump_format import Header, Writer
from amp_guard.evidence.dump_json import Malformed, decode
from amp_guard.evidence.dump_restore import Restorer, StoredStep
from amp_guard.evidence.location import Address, Location, locate, reading
from amp_guard.hooks.model_tree import unwrap
from amp_guard.vocabulary.errors import DumpError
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
    stored_step: StoredStep = field(repr=False)

    @functools.cached_property
    def batches(self) -> list[Any]:
        """The step's micro-batches as the loop got them, on the CPU. Empty if none was saved."""
        return self._read_batches()

    def restore(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scaler: GradScaler | None = None,
        *,
        strict: bool = True,
    ) -> list[Any]:
        """Put back weights, buffers, optimizer state, loss scale and RNG from before the step.

        Returns a new copy of `batches`. Raises `DumpError`, and changes nothing, if the model or
        optimizer does not match or, with `strict`, if the dump lacks a part of the step.
        """
        models = _each("model", model, nn.Module)
        optimizers = [] if optimizer is None else _each("optimizer", optimizer, Optimizer)
        if scaler is not None:
            _each("scaler", [scaler], GradScaler)
        batches, step = self._read_batches(), self.stored_step
        saved, restorer = step.saved, Restorer(step)
        needed = [parts.WEIGHTS, parts.BATCHES, parts.BUFFERS, parts.FROZEN]
        if optimizers:
            needed.append(parts.OPTIMIZER)
        if strict and (part := next((p for p in needed if p in saved.omitted), None)):
            raise DumpError(
                f"{step.folder}: it holds no {part} from before the step: {saved.omitted[part]}. "
                "restore(..., strict=False) puts back what it does hold."
            )
        if saved.models:
            for each in models:
                restorer.pair_model(unwrap(each))
        if saved.optimizers:
            for each in optimizers:
                restorer.pair_optimizer(each)
        for module in restorer.models:
            restorer.put_model(module)
            module.zero_grad()
        for paired, number in restorer.optimizers.items():
            restorer.put_parameters(paired, saved.optimizers[number])
            restorer.put_optimizer(paired)
            paired.zero_grad()
        if scaler is not None:
            step.set_scale(scaler)
        step.set_random(saved.batches[0].random if saved.batches else None)
        return batches

    def _read_batches(self) -> list[Any]:
        return [self.stored_step.value(batch.data) for batch in self.stored_step.saved.batches]


def _each(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must be a torch {kind.__name__}, not {type(item).__name__}.")
    return items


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
        stored_step=StoredStep(folder.absolute),
    )


def why_missing(dump: Dump, name: str) -> str:
    """Return why a tensor that the incident describes has no values in the dump."""
    if name in dump.omitted:
        return dump.omitted[name]
    if dump.writer.world_size > 1 and dump.incident.rank != dump.writer.rank:
        return f"see the dump of rank {dump.incident.rank}, where the fault was born"
    return "the guard did not keep its values"


def dump_folder(path: Address) -> Location:
    """Return the dump's folder, if `path` is one or names one of its files."""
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
    """Read only `incident.json`, which is all that a listing needs."""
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
    return replace(incident, dump=str(folder.absolute)), header
