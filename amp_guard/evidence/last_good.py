"""Writes the good weights into the dump of a run that `recover` could not save."""

import os

import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_publishing import draft_folder
from amp_guard.evidence.dump_tensors import MIB
from amp_guard.evidence.dump_writer import write_tensors
from amp_guard.evidence.incidents import add_outcome
from amp_guard.evidence.location import Location, locate
from amp_guard.hooks import compat, model_tree
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Incident

_IN_MEMORY = "catch the error and save a checkpoint"


def save_last_good(incident: Incident, step: FailedStep) -> None:
    """Save the weights, once they are put back, and add the outcome to the incident."""
    config = step.config
    if incident.dump is None or not (config.max_dump_mb and config.save_state is not False):
        return
    try:
        said = _save(locate(incident.dump), step)
    except Exception as error:
        said = f"the good weights could not be written ({first_line(error)}): {_IN_MEMORY}"
    add_outcome(incident, state=[said] if said else [])


def _save(dump: Location, step: FailedStep) -> str | None:
    models = [m for m in step.names.models if any(p.requires_grad for p in m.parameters())]
    if model_tree.needs_all_ranks(models):
        return f"this rank has only its shards of the good weights: {_IN_MEMORY}"
    tensors: dict[str, Tensor] = {}
    for number, model in enumerate(models):
        name = step.names.variable(model)
        prefix = "" if len(models) == 1 else f"{number if name.startswith('<') else name}."
        entries = model.state_dict(prefix=prefix, keep_vars=True).items()
        tensors |= {key: value for key, value in entries if type(value) in compat.PLAIN_TYPES}
    frozen = {k for k, t in tensors.items() if type(t) is not Tensor and not t.requires_grad}
    is_large = sum(tensors[key].nbytes for key in frozen) > step.config.max_dump_mb * MIB
    weights = {key: t for key, t in tensors.items() if type(t) is not Tensor}
    spoilt = [
        key for key, t in weights.items() if t.is_floating_point() and not measure.is_finite(t)
    ]
    if not tensors or not frozen.issuperset(spoilt):
        return None
    with measure.hidden():
        copies = {
            key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for key, tensor in tensors.items()
            if key not in (frozen if is_large else spoilt)
        }
    with draft_folder(dump, names.LAST_GOOD) as draft:
        write_tensors(draft / names.LAST_GOOD, copies)
        publish = os.replace if dump.is_local else dump.fs.put_file
        publish(str(draft / names.LAST_GOOD), (dump / names.LAST_GOOD).path)
    said = f"the good weights are in the dump, as {names.LAST_GOOD}"
    lacks = "the frozen ones" if is_large else listed(spoilt)
    return f"{said}, but for {lacks}" if lacks else said
