"""A plan gives what a fresh scan gives, whatever has happened to the tensors since its last."""

import contextlib
import copy
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from amp_guard import measure
from amp_guard.measure import plain, plan
from amp_guard_kernels import table
from amp_guard_kernels.batch import describe
from amp_guard_kernels.cuda import launch
from tests.kernels import shim
from tests.kernels.device import cuda_host_code, without_cupy
from tests.kernels.suite import PEAK, normal
from tests.measure.kinds import READABLE, UNREADABLE, VALUELESS, matrix
from tests.measure.modes import CallLog, OpLog

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(prototype|beta state|quantize|invariant|cannot read)"
)
BACKENDS = {"cpu": contextlib.nullcontext, "cuda": cuda_host_code, "plain torch": without_cupy}


@pytest.fixture(params=BACKENDS)
def backend(request):
    with BACKENDS[request.param]():
        yield


def some_tensors(count):
    return [normal(4, 6, seed=n).float() for n in range(count)]


def assert_fresh(scan_plan, tensors):
    for kept, fresh in (scan_plan.peaks, measure.scan_peaks), (scan_plan.norms, measure.scan_norms):
        actual, expected = kept(tensors), fresh(tensors)
        np.testing.assert_equal(actual.peak, expected.peaks.max(initial=0))
        np.testing.assert_array_equal(actual.rows, expected.rows)
        assert actual.unchecked == expected.unchecked


def set_data(tensors, make):
    tensors[1].data = make(tensors[1].data)


CHANGES = {
    "values": lambda ts: ts[1].fill_(-9),
    "to": lambda ts: set_data(ts, lambda t: t.to(torch.float16)),
    "to meta": lambda ts: ts.__setitem__(1, ts[1].to("meta")),
    "same address, another type": lambda ts: set_data(ts, lambda t: t.view(torch.int32)),
    "grown": lambda ts: ts[1].resize_(100_000).fill_(7),
    "shrunk": lambda ts: ts[1].resize_(2),
    "emptied": lambda ts: ts[1].resize_(0),
    "set_": lambda ts: ts[1].set_(torch.full((4, 6), 8.0)),
    "data": lambda ts: set_data(ts, lambda t: t * 3),
    "replaced": lambda ts: ts.__setitem__(1, ts[1] * 5),
    "swapped": lambda ts: ts.reverse(),
    "strides": lambda ts: ts[1].as_strided_((4, 6), (1, 2)),
    "broadcast": lambda ts: ts[1].as_strided_((4, 6), (0, 1)),
    "more": lambda ts: ts.append(torch.full((3,), math.inf)),
    "fewer": lambda ts: ts.pop(),
    "none": lambda ts: ts.clear(),
}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("count", [3, 14], ids=["inline table", "uploaded table"])
@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change(change, count):
    scan_plan, tensors = measure.ScanPlan(), some_tensors(count)
    assert_fresh(scan_plan, tensors)
    old = tensors[1].detach()
    CHANGES[change](tensors)
    if not any(t.untyped_storage() is old.untyped_storage() for t in tensors):
        old.fill_(math.nan)
    assert_fresh(scan_plan, tensors)
    assert_fresh(scan_plan, tensors)


@pytest.mark.usefixtures("backend")
def test_gaps_that_change_at_the_same_address():
    scan_plan, base = measure.ScanPlan(), torch.arange(100.0)
    for shape, strides in ((3, 4), (20, 2)), ((3, 4), (20, 3)), ((4, 3), (20, 3)):
        view = base.as_strided(shape, strides)
        assert scan_plan.peaks([view]).peak == view.max()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("offset", [0, 10, 1 << 22])
@pytest.mark.parametrize("addresses_are_low", [False, True])
def test_a_shard_that_is_freed_and_comes_back(monkeypatch, offset, addresses_are_low):
    if addresses_are_low:
        monkeypatch.setattr(plain, "_BEYOND_ANY_OFFSET", 1 << 63)
    scan_plan, shard = measure.ScanPlan(), torch.empty(offset + 50)[offset:].fill_(2)
    tensors = [torch.zeros(0), shard, *some_tensors(12)]
    assert scan_plan.norms(tensors).squares[1] == pytest.approx(200)
    shard.untyped_storage().resize_(0)
    assert list(scan_plan.norms(tensors).unchecked) == [1]
    shard.untyped_storage().resize_(4 * (offset + 50))
    shard.fill_(3)
    assert scan_plan.norms(tensors).squares[1] == pytest.approx(450)


@pytest.mark.usefixtures("backend")
def test_any_kind_of_tensor_in_place_of_a_plain_one():
    scan_plan = measure.ScanPlan()
    others = [make(matrix(-50.0))[0] for make in READABLE.values()]
    others += [make() for make in (VALUELESS | UNREADABLE).values()]
    others.append(normal(2, 3, 2, 2).float().contiguous(memory_format=torch.channels_last))
    for other in others:
        assert_fresh(scan_plan, [torch.arange(3), matrix()])
        assert_fresh(scan_plan, [torch.arange(3), other])


@pytest.mark.usefixtures("backend")
def test_tensors_in_several_groups(monkeypatch):
    """As with several devices, which a CPU alone cannot have."""
    monkeypatch.setattr(plan, "by_device", lambda _: [[0, 2], [1]])
    scan_plan = measure.ScanPlan()
    for scale in 1, 2:
        tensors = [torch.full((size,), scale * size / 4) for size in (8, 4, 300_000)]
        assert scan_plan.peaks(tensors).peaks.tolist() == [2 * scale, scale, 75_000 * scale]


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_table_is_built_once_while_only_addresses_move(monkeypatch, name):
    built, build = [], table._build
    monkeypatch.setattr(table, "_build", lambda *args: built.append(1) or build(*args))
    scan_plan = measure.ScanPlan()
    steps = [[torch.full((2, 3), float(n)).t() for _ in range(20)] for n in range(3)]
    with BACKENDS[name]():
        assert [scan_plan.peaks(tensors).peak for tensors in steps] == [0, 1, 2]
    assert built == [1]


def test_a_table_is_uploaded_once_for_each_stream_and_set_of_addresses(monkeypatch):
    uploads, upload = [], launch.upload
    monkeypatch.setattr(launch, "upload", lambda *args: uploads.append(1) or upload(*args))
    kept, first, second = {}, some_tensors(20), some_tensors(20)
    seen = []
    for tensors, stream in (first, 1), (first, 1), (first, 2), (first, 1), (second, 2), (second, 1):
        launch.queue_scan(PEAK, describe(tensors)._replace(kept=kept), None, shim.launch, stream)
        seen.append(len(uploads))
    assert seen == [1, 1, 2, 2, 3, 4]


@pytest.mark.usefixtures("backend")
def test_a_plan_holds_no_tensor_and_a_result_outlives_the_next_call():
    scan_plan, tensor = measure.ScanPlan(), torch.ones(3, 2).t()
    first = scan_plan.peaks([tensor])
    second = scan_plan.peaks([tensor.mul_(2)])
    assert weakref.getweakrefcount(tensor) == 0
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None
    assert (first.peak, second.peak) == (1, 2)
    assert copy.deepcopy(scan_plan).peaks([torch.ones(1)]).peak == 1


def test_one_plan_on_several_threads():
    scan_plan = measure.ScanPlan()
    lists = [[torch.full((200_000,), float(n))] * 3 for n in range(4)] * 25
    with ThreadPoolExecutor(4) as pool:
        peaks = list(pool.map(lambda tensors: scan_plan.peaks(tensors).peaks.tolist(), lists))
    assert peaks == [[n] * 3 for n in range(4)] * 25


@pytest.mark.usefixtures("backend")
def test_modes_see_nothing():
    scan_plan, tensors = measure.ScanPlan(), some_tensors(14)
    with OpLog() as ops, CallLog() as calls:
        assert all(scan_plan.norms(tensors).finite for _ in range(2))
    assert (ops.ops, calls.calls) == ([], [])
