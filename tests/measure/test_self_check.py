"""The check of a device's kernels at their first use, with the CPU in the part of a CUDA device."""

import types

import numpy as np
import pytest
import torch

from amp_guard import measure
from amp_guard.measure import backends
from amp_guard.vocabulary.notices import GuardWarning
from amp_guard_kernels import cpu, self_check
from amp_guard_kernels.cuda import launch
from amp_guard_kernels.rows import MAGNITUDES, Kind
from tests.kernels import shim
from tests.measure.modes import CallLog, OpLog

CPU = torch.device("cpu")
FAULTS = {
    "a missing barrier": (
        "  }\n  __syncthreads();\n  if (threadIdx.x < N)",
        "  }\n  if (threadIdx.x < N)",
    ),
    "subnormals are flushed": (
        "widen(float x) { return x; }",
        "widen(float x) { return fabsf(x) < 1.17549435e-38f ? 0 : x; }",
    ),
    "a vector in four is skipped": ("at[2 * THREADS], at[3 * THREADS]", "at[0], at[3 * THREADS]"),
}


@pytest.fixture
def launches(monkeypatch):
    names, run = [], shim.launch
    monkeypatch.setattr(shim, "launch", lambda name, *rest: names.append(name) or run(name, *rest))
    monkeypatch.setattr(backends, "loaded", {"cpu": types.SimpleNamespace(scan=shim.scan)})
    monkeypatch.setattr(backends, "reasons", {})
    monkeypatch.setattr(backends, "trusted", set())
    monkeypatch.setattr(backends, "_CHECKED_TYPES", ("cpu",))
    shim.library()
    with measure.defer_on_cpu():
        yield names


def peak():
    return measure.scan_peaks([torch.tensor([1.0, -2.0])]).peak


def test_the_first_scan_checks_every_kernel_and_leaves_no_trace(launches, monkeypatch):
    uploads, upload = [], launch.upload
    monkeypatch.setattr(launch, "upload", lambda *args: uploads.append(1) or upload(*args))
    tensor, states = torch.ones(2), (torch.get_rng_state(), np.random.get_state())
    with OpLog() as ops, CallLog() as calls:
        assert measure.scan_peaks([tensor]).peak == 1
    assert (ops.ops, calls.calls) == ([], [])
    np.testing.assert_equal(np.random.get_state(), states[1])
    assert torch.equal(torch.get_rng_state(), states[0])
    merges = {f"merge_{kind.name.lower()}" for kind in Kind if kind not in MAGNITUDES}
    assert set(launches) == {f"scan_{kind.name.lower()}" for kind in Kind} | merges
    assert len(uploads) == len(Kind)  # of the two tables for each kind
    launches.clear()
    assert (peak(), launches) == (2, ["scan_peak"])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_is_given_up(launches, monkeypatch, tmp_path, fault):
    source, (right, wrong) = launch.SOURCE.read_text(), FAULTS[fault]
    assert source.count(right) == 1
    (tmp_path / "scan.cu").write_text(source.replace(right, wrong))
    broken = shim.build(tmp_path)
    monkeypatch.setattr(shim, "library", lambda: broken)
    with pytest.warns(GuardWarning, match="in the self-check, column") as caught:
        assert peak() == 2
    launches.clear()
    assert (peak(), launches, len(caught)) == (2, [], 1)


def test_a_kernel_that_raises_is_given_up(launches, monkeypatch):
    monkeypatch.setattr(shim, "launch", lambda *args: 1 / 0)
    with pytest.warns(GuardWarning, match="ZeroDivisionError") as caught:
        assert (peak(), peak()) == (2, 2)
    assert len(caught) == 1


def test_nothing_is_checked_or_launched_during_a_capture(launches, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backends, "capturing", lambda: True)
        assert (peak(), launches, backends.trusted) == (2, [], set())
    assert (peak(), backends.trusted) == (2, {CPU})


def test_the_cpu_kernels_pass():
    self_check.check(cpu.scan, CPU)


def test_a_host_that_flushes_subnormals_is_no_fault_of_the_kernels():
    shim.library()
    torch.set_flush_denormal(True)
    try:
        self_check.check(shim.scan, CPU)
    finally:
        torch.set_flush_denormal(False)
