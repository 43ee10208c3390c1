import sys
import types

import pytest
import torch

from amp_guard.cli import doctor_timing
from amp_guard.measure import backends, devices, single
from amp_guard_kernels import cpu


@pytest.fixture(autouse=True)
def _short_and_on_the_cpu(monkeypatch):
    for name in "LAYERS", "ROUNDS", "WARM_UP", "STEPS":
        monkeypatch.setattr(doctor_timing, name, 1)
    monkeypatch.setattr(devices, "accelerators", list)
    monkeypatch.setattr(backends, "loaded", {})
    monkeypatch.setattr(backends, "reasons", {})
    monkeypatch.setattr(backends, "trusted", set())
    monkeypatch.setattr(single, "_kernel", None)


def test_a_healthy_machine(cli, tmp_path):
    state = torch.get_rng_state()
    outcome = cli("doctor")
    assert (outcome.code, outcome.err) == (0, "")
    for word in torch.__version__.partition("+")[0], "Numba", "passed", "the guard adds", " ms":
        assert word in outcome.out
    assert list(tmp_path.iterdir()) == []
    assert torch.equal(torch.get_rng_state(), state)


def test_json(cli):
    result = cli("doctor", "--json").json
    (facts,) = result["devices"]
    assert (facts["device"], facts["kernels"], facts["self_check_passed"]) == ("cpu", "Numba", True)
    assert facts["ratio"] == pytest.approx(1 + facts["added_ms"] / facts["step_ms"])
    assert result["versions"]["amp-guard"]
    assert result["errors"] == []


def test_kernels_that_disagree(cli):
    def doubled(*args):
        rows, owners = cpu.scan(*args)
        return 2 * rows, owners

    backends.loaded["cpu"] = types.SimpleNamespace(scan=doubled)
    outcome = cli("doctor")
    assert outcome.code == 1
    for word in "plain torch", "failed", "should be", "the guard adds":
        assert word in outcome.out


def test_a_missing_package_is_a_reason_and_no_failure(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_guard_kernels.cpu", None)
    outcome = cli("doctor", "--json")
    (facts,) = outcome.json["devices"]
    assert (outcome.code, facts["kernels"], facts["self_check_passed"]) == (0, "plain torch", None)
    assert "ModuleNotFoundError" in facts["why"]


def test_a_failing_part_does_not_end_the_rest(cli, monkeypatch):
    def fail(*args):
        raise RuntimeError("no driver\nat great length")

    monkeypatch.setattr(devices, "accelerators", fail)
    monkeypatch.setattr(doctor_timing, "step_times", fail)
    outcome = cli("doctor")
    assert (outcome.code, "passed" in outcome.out) == (1, True)
    assert outcome.err.splitlines() == [
        "amp-guard: finding the devices failed: RuntimeError: no driver",
        "amp-guard: timing a step on cpu failed: RuntimeError: no driver",
    ]


def test_help_does_not_import_torch(process):
    code = (
        "import sys, amp_guard.cli as c\ntry: c.main()\nfinally: assert 'torch' not in sys.modules"
    )
    outcome = process("doctor", "--help", launcher=("-c", code))
    assert (outcome.code, outcome.err) == (0, "")
