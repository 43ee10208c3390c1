"""Writes an incident's dump, so that the folder is either whole or not there."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from amp_guard.diagnose.diagnosis import Diagnosis
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_command import command_for
from amp_guard.evidence.dump_format import Header, Writer
from amp_guard.evidence.dump_json import encode
from amp_guard.evidence.dump_publishing import draft_folder, free_names, publish
from amp_guard.evidence.dump_step import WEIGHTS, StepDraft
from amp_guard.evidence.dump_tensors import MIB, Selection, select
from amp_guard.evidence.incidents import add_outcome, set_dump, without_rows
from amp_guard.evidence.location import Address, locate
from amp_guard.evidence.message import render_message
from amp_guard.evidence.places import stacks_of
from amp_guard.evidence.step_capture import capture_step
from amp_guard.measure import hidden
from amp_guard.trace.nested import map_tensors
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.notices import own_failure, warn_once
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Incident

# Their versions are recorded if the run has imported them.
_LIBRARIES = ("numpy", "numba", "cupy", "lightning", "pytorch_lightning", "transformers")
_LARGEST_SAFETENSORS_HEADER = 100 * MIB


def dump_incident(
    incident: Incident, found: Diagnosis, step: FailedStep, folder: str, lost_device: str | None
) -> bool:
    """Return whether the dump was written. With a `lost_device`, it holds nothing of the step."""
    draft = None
    if lost_device:
        draft = StepDraft.without_values("the device was lost")
    else:
        try:
            draft = capture_step(found, step)
        except Exception as error:
            own_failure("the step's batches and state could not be put in its dump", error)
    try:
        write_dump(incident, found.tensors, folder, step.config, render_message, draft, lost_device)
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        where = f"{hide_credentials(folder)} ({hide_credentials(reason)})"
        add_outcome(incident, notes=[f"no dump could be written in {where}"])
        warn_once(f"cannot write a dump in {where}.", key="dump")
        return False
    return True


def write_dump(
    incident: Incident,
    tensors: Mapping[str, torch.Tensor],
    folder: Address,
    options: GuardConfig,
    render: Callable[[Incident], str],
    step: StepDraft | None = None,
    device: str | None = None,
) -> None:
    """Write a new dump under `folder`, and set `incident.dump` to its path or URL.

    `tensors` is in order of priority, and `device` is by default that of the incident's tensors.
    On any failure nothing is left behind, `incident.dump` is None, and the error goes on to the
    caller.
    """
    parent = locate(folder).absolute
    writer = _this_process()
    stem = f"step-{incident.step}-rank-{writer.rank}"
    try:
        with draft_folder(parent, stem) as draft:
            _write_text(draft / names.STACK, _stack_text(incident))
            chosen, keeps_rows = _write_values(draft, incident, tensors, step, options)
            why_not = "the dump lacks it" if step is None else step.saved.why_not_again()
            if step and not why_not and (reason := step.saved.omitted.get(WEIGHTS)):
                note = f"the dump holds no weights from before the step: {reason}"
                add_outcome(incident, notes=[note])
            header = Header(
                format=names.FORMAT,
                versions=_versions(),
                device=device or _device(incident),
                writer=writer,
                options=options.to_dict(),
                saved_tensors=chosen.saved,
                omitted_tensors=chosen.omitted,
            )
            for final in free_names(parent, stem):
                command = None if why_not else command_for(str(final))
                set_dump(incident, str(final), command, why_not)
                stored = incident if keeps_rows else without_rows(incident)
                _write_text(draft / names.MESSAGE, render(stored) + "\n")
                # Last, so that a folder with this file has all the others.
                _write_text(draft / names.INCIDENT, _incident_text(stored, header))
                if publish(draft, final):
                    return
    except BaseException:
        set_dump(incident, None)
        raise


def _write_values(
    draft: Path,
    incident: Incident,
    tensors: Mapping[str, torch.Tensor],
    step: StepDraft | None,
    options: GuardConfig,
) -> tuple[Selection, bool]:
    """Spend `max_dump_mb`. Return the tensors that were written, and whether the rows fit."""
    readable = names.SIZE_LIMITS[names.TENSORS] - _LARGEST_SAFETENSORS_HEADER
    room = min(options.max_dump_mb * MIB, readable)
    fields = [sample.fields for sample in incident.samples if sample.fields]
    size = len(json.dumps(fields)) if fields else 0
    if keeps_rows := size <= room:
        room -= size
    # The harmed gradients are as large as the weights, and of less use.
    last = set(incident.harmed_names[1:])
    chosen = select({name: t for name, t in tensors.items() if name not in last}, room)
    room -= chosen.nbytes
    if step is not None:
        size = _write_step(draft, step, math.inf if options.save_state else room)
        room -= 0 if options.save_state else size
    chosen.add(select({name: t for name, t in tensors.items() if name in last}, room))
    write_tensors(draft / names.TENSORS, chosen.arrays)
    return chosen, keeps_rows


def _write_step(draft: Path, step: StepDraft, room: float) -> int:
    """Write the step, and return its size. A disk too full for its tensors loses only those."""
    batches, state, size = step.select(room)
    try:
        for name, chosen in (names.BATCHES, batches), (names.STATE, state):
            if chosen.arrays:
                write_tensors(draft / name, chosen.arrays)
    except (OSError, SafetensorError) as error:
        for name in names.BATCHES, names.STATE:
            (draft / name).unlink(missing_ok=True)
        step.saved.omitted = dict.fromkeys(step.groups, f"writing failed ({first_line(error)})")
        _, _, size = step.select(room)
    _write_text(draft / names.STEP, json.dumps(encode(step.saved), allow_nan=False) + "\n")
    return size


def _write_text(path: Path, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_tensors(path: Path, arrays: dict[str, torch.Tensor]) -> None:
    """Write a safetensors file in a draft folder, for all who may read that folder."""
    with hidden():
        save_file(arrays, path)
    # safetensors ignores the umask. A mounted bucket may refuse a mode, or to open a file again.
    with contextlib.suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)
    with contextlib.suppress(PermissionError, NotImplementedError), open(path, "r+b") as file:
        os.fsync(file.fileno())


def _incident_text(incident: Incident, header: Header) -> str:
    # The format and the incident's main fields come first, where `head` shows them.
    data = {"format": header.format, **encode(incident), **encode(header)}
    return json.dumps(map_tensors(hide_credentials, data, str), allow_nan=False, indent=1) + "\n"


def _stack_text(incident: Incident) -> str:
    lines = []
    for title, frames in stacks_of(incident).items():
        lines.append(f"{title} (most recent call last):")
        for frame in frames:
            lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
            if frame.source:
                lines.append(f"    {frame.source.strip()}")
        lines.append("")
    return "\n".join(lines) or "No stack was recorded.\n"


def _this_process() -> Writer:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    if dist.is_available() and dist.is_initialized():
        return Writer(dist.get_rank(), dist.get_world_size(), time)
    # A launcher's word, for a fault found before the process group is made or after it is gone.
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return Writer(int(rank), int(world_size), time)
    return Writer(time=time)


def _versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("amp-guard")
    except importlib.metadata.PackageNotFoundError:
        own = "unknown"
    versions = {"amp_guard": own, "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    system = f"{platform.system()} {platform.machine()}"
    return {**versions, "python": platform.python_version(), "platform": system}


def _device(incident: Incident) -> str:
    infos = [*incident.outputs, *incident.inputs, *incident.harmed]
    device = next((info.device for info in infos if info.device not in (None, "cpu")), "cpu")
    if device.startswith("cuda") and torch.cuda.is_initialized():
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return device
