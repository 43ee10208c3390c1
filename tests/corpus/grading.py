"""Runs a case of the corpus under the guard, and asserts its verdict."""

import importlib.util
from pathlib import Path

import pytest
import torch

import amp_guard
from tests.support import line_of

PATHS = sorted((Path(__file__).parent / "cases").glob("*.py"))
HEALTHY = [path.stem for path in PATHS if path.stem.startswith("healthy")]
FAULTS = [path.stem for path in PATHS if path.stem not in HEALTHY]
# The label names the NaN that backward makes. Blame goes further back, to the inf it is made from.
BORN_ELSEWHERE = {"where_unselected_branch": ("forward", "overflow")}


def load(name):
    spec = importlib.util.spec_from_file_location(name, PATHS[0].with_stem(name))
    case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def fail(case, **options):
    model, train = case.build()
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(**options):
        train()
    return model, info.value.incident


def assert_explained(case, **options):
    model, incident = fail(case, max_dumps=0, **options)
    expected = case.EXPECT
    if getattr(case, "HIDDEN_BY_SCALER", False):
        assert incident.step == 16  # the scale falls from 2^16 to 1
    else:
        assert incident.step == case.BAD_STEP
    assert line_of(incident) == "origin"
    born = BORN_ELSEWHERE.get(case.__name__, (expected["phase"], expected["cause"]))
    assert (incident.phase, incident.cause) == born
    assert (incident.module or None) == expected["module"]
    never_cleared = (incident.phase, incident.cause) == ("optimizer", "scale_collapse")
    assert incident.op is None if never_cleared else incident.op in expected["ops"]
    if expected["phase"] not in ("optimizer", "state"):
        assert amp_guard.all_finite(list(model.parameters()))


def assert_silent(case, **options):
    plain, train = case.build()
    expected = train()
    model, train = case.build()
    with amp_guard.check(max_dumps=0, **options) as guard:
        losses = train()
    assert guard.incidents == []
    assert losses == expected
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    return guard
