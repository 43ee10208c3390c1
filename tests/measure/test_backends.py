"""Loading the kernels, doing without them, and living in a process that forks."""

import subprocess
import sys
import types

import pytest
import torch

from amp_guard import measure
from amp_guard.measure import backends, single
from amp_guard.vocabulary.notices import GuardWarning
from amp_guard_kernels.batch import describe
from amp_guard_kernels.rows import Job, Kind


@pytest.fixture(autouse=True)
def _unloaded(monkeypatch):
    monkeypatch.setattr(backends, "loaded", {})
    monkeypatch.setattr(single, "_kernel", None)


def test_without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_guard_kernels.cpu", None)
    with pytest.warns(GuardWarning, match="Numba kernels cannot run") as caught:
        assert [measure.peak(torch.tensor([-2.0])) for _ in range(2)] == [2, 2]
    assert len(caught) == 1


@pytest.mark.parametrize("find", [measure.peak, lambda t: measure.scan_peaks([t]).peaks[0]])
def test_a_kernel_that_does_not_compile(find):
    def fail(*args):
        raise RuntimeError("LLVM said no\nat great length")

    backends.loaded["cpu"] = types.SimpleNamespace(scan=fail, load_peak=fail)
    with pytest.warns(GuardWarning, match=r"\(RuntimeError: LLVM said no\)") as caught:
        assert [find(torch.tensor([-2.0])) for _ in range(2)] == [2, 2]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("device_type", "notice"),
    [("cuda", r"pip install 'amp-guard\[cuda13\]'"), ("xpu", "no kernels for this xpu")],
)
def test_an_accelerator_without_kernels(monkeypatch, device_type, notice):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    batch = describe([torch.tensor([-2.0])])
    with pytest.warns(GuardWarning, match=notice) as caught:
        segments = [backends._run_on(device_type, Job(Kind.PEAK), batch, None) for _ in range(2)]
    assert [segment.rows.item() for segment in segments] == [2, 2]
    assert len(caught) == 1


_LIFE_OF_A_PROCESS = """
import multiprocessing, os, signal, sys, threading, torch
import amp_guard, amp_guard.measure as measure
assert not {"numba", "cupy"} & set(sys.modules)
measure.capturing()
assert not torch.cuda.is_initialized()

torch.set_num_threads(3)
x = torch.ones(1 << 22)  # starts torch's threads, which a child does not have


def works_in_a_child():
    if (child := os.fork()) == 0:
        signal.alarm(150)
        os._exit(int(measure.peak(x) != 1 or threading.active_count() != 3))
    return os.waitpid(child, 0)[1] == 0


assert works_in_a_child()  # which is the first to import the kernels
assert measure.peak(x) == measure.peak(x[:5]) == 1
assert torch.get_num_threads() == 3
assert multiprocessing.get_start_method(allow_none=True) is None
assert measure.peak(x[: 1 << 21]) == 1  # too few for all of torch's threads
assert {t.daemon for t in threading.enumerate() if t.name == "amp_guard"} == {True}
assert "cupy" not in sys.modules
assert works_in_a_child()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_lazy_imports_threads_and_fork():
    command = [sys.executable, "-c", _LIFE_OF_A_PROCESS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "GuardWarning" not in done.stderr
