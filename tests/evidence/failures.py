"""Dumps that real failures make."""

import json
import runpy
from pathlib import Path

import pytest

import amp_guard

CASES = Path(__file__).parents[1] / "corpus" / "cases"


def dump_from(train, folder, model=None, **options):
    guard = amp_guard.check(model, dump_dir=str(folder), **options)
    with pytest.raises(amp_guard.NumericsError) as caught, guard:
        train()
    return Path(caught.value.incident.dump)


def dump_of(case, folder, **options):
    model, train = runpy.run_path(str(CASES / f"{case}.py"))["build"]()
    return dump_from(train, folder, model, **options)


def edit(dump, **fields):
    """Change keys of a dump's `incident.json`."""
    path = dump / "incident.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
