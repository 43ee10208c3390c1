"""Lists every sample at fault of a run that goes on, in one file beside its dumps."""

import json
from collections.abc import Hashable

from amp_guard.evidence import dump_format as names
from amp_guard.evidence.dump_json import encode
from amp_guard.evidence.location import locate
from amp_guard.measure.ranks import own_rank
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Incident, Sample


def list_bad_samples(
    incident: Incident, listed: set[Hashable], folder: str, config: GuardConfig
) -> None:
    """Add the samples that `listed` lacks, to it and to the file."""
    if not config.max_dumps or incident.rank != own_rank():
        return
    lines = []
    for sample in incident.samples:
        # A sample comes again in each epoch, where its index can tell that.
        key = incident.stage, sample.index, sample.source_index, repr(sample.fields.get("key"))
        if key not in listed:
            lines.append(_line(incident, sample, config))
            listed.update([key] if sample.index is not None or "key" in sample.fields else [])
    if not lines:
        return
    try:
        with (locate(folder) / names.BAD_SAMPLES).appending() as file:
            file.writelines(lines)
    except Exception as error:
        text = f"cannot list the bad samples in {folder} ({first_line(error)})."
        warn_once(text, key="dump")


def _line(incident: Incident, sample: Sample, config: GuardConfig) -> str:
    fields = {
        name: hide_credentials(value) if isinstance(value, str) else value
        for name, value in (sample.fields if config.max_dump_mb else {}).items()
    }
    entry = {
        "step": incident.step,
        "epoch": incident.epoch,
        "index": sample.index if sample.source is None else sample.source_index,
        "fields": fields,
        "dataset": sample.source or "dataset",
        "stage": incident.stage,
        "row": sample.row,
    }
    return json.dumps(encode(entry), allow_nan=False) + "\n"
