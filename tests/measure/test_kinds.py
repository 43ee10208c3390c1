"""Every kind of tensor is measured like a plain one of the same values, or passed over."""

import contextlib
import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch

from amp_guard import measure
from amp_guard.vocabulary.notices import GuardWarning
from tests.measure.kinds import READABLE, UNREADABLE, VALUELESS, every_scan, matrix
from tests.measure.modes import CallLog, OpLog

pytestmark = [
    pytest.mark.usefixtures("either_backend"),
    pytest.mark.filterwarnings("ignore:.*(prototype|beta state|quantize|invariant)"),
]


@pytest.mark.parametrize("bad", [None, math.nan, -math.inf])
@pytest.mark.parametrize("kind", READABLE)
def test_like_a_plain_tensor(kind, bad):
    tensor, plain = READABLE[kind](matrix(bad))
    for scan, expected in zip(every_scan([tensor]), every_scan([plain]), strict=True):
        assert scan.unchecked == {}
        rtol = 1e-6 if scan.kind is measure.Kind.NORM else 1e-12  # squares may add in float32
        np.testing.assert_allclose(scan.rows, expected.rows, rtol=rtol, atol=1e-12)
    np.testing.assert_equal(measure.peak(tensor), measure.peak(plain))


@pytest.mark.parametrize("kind", READABLE)
def test_change(kind):
    (now, plain_now), (before, plain_before) = (READABLE[kind](matrix(x)) for x in (-7.0, -4.0))
    row = measure.scan_change([now], [before], 0, 0).rows[0]
    assert row[measure.SUM_ABS_CHANGE] == (plain_now - plain_before).abs().sum()
    assert row[measure.SUM_ABS_PREVIOUS] == plain_before.abs().sum()
    assert row[measure.NUM_CHANGED] == (plain_now != plain_before).sum()


def test_all_kinds_in_one_batch_keep_their_places():
    pairs = [make(matrix(100.0 + n)) for n, make in enumerate(READABLE.values())]
    scan = measure.scan_stats([VALUELESS["meta"](), *(tensor for tensor, _ in pairs)])
    assert list(scan.unchecked) == [0]
    for index, (_, plain) in enumerate(pairs, 1):
        expected = dataclasses.astuple(measure.scan_stats([plain]).stats(0))
        assert dataclasses.astuple(scan.stats(index)) == pytest.approx(expected)


def test_duplicate_sparse_entries_can_overflow_together():
    values = torch.tensor([60000, 60000], dtype=torch.float16)
    tensor = torch.sparse_coo_tensor([[1, 1]], values, (3,), check_invariants=True)
    assert measure.peak(tensor) == math.inf


def test_a_huge_broadcast_is_read_once():
    stats = measure.scan_stats([torch.tensor([1.0, math.nan]).expand(2**40, 2)]).stats(0)
    assert (stats.numel, stats.num_nan, stats.mean, stats.norm) == (2**41, 2**40, 1, 2**20)


def test_integers_have_no_peak_but_have_statistics():
    tensors = [torch.tensor([3, -9]), torch.tensor([True]), torch.tensor([2.0])]
    assert measure.scan_peaks(tensors).peaks.tolist() == [0, 0, 2]
    assert [measure.peak(tensor) for tensor in tensors] == [0, 0, 2]
    assert measure.scan_stats(tensors).stats(0).min == -9


@pytest.mark.parametrize("kind", [*VALUELESS, *UNREADABLE])
def test_what_cannot_be_read_counts_as_clean(kind):
    tensor = (VALUELESS | UNREADABLE)[kind]()
    tensors = [torch.ones(2), tensor]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert measure.peak(tensor) == 0
        for scan in [*every_scan(tensors), measure.scan_change(tensors, tensors, 0, 0)]:
            assert list(scan.unchecked) == [1]
            assert kind in scan.unchecked[1]
            assert scan.rows[0].any()
            assert not scan.rows[1].any()
    notices = [warning for warning in caught if warning.category is GuardWarning]
    assert len(notices) == (kind in UNREADABLE)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform(transform):
    seen = []

    def function(x):
        y = x * 2
        y[..., 0].mul_(100)
        seen.extend([measure.peak(y), measure.scan_stats([y]).stats(0).numel])
        return y.sum()

    transform(function)(torch.ones(2, 3))
    assert seen == [200, 6]


@pytest.mark.parametrize("deferred", [False, True])
def test_modes_see_nothing(deferred):
    tensors = [make(matrix())[0] for make in READABLE.values()]
    state = torch.get_rng_state()
    with measure.defer_on_cpu() if deferred else contextlib.nullcontext():
        with OpLog() as ops, CallLog() as calls:
            scans = every_scan(tensors) + every_scan(tensors[:3])
            scans.append(measure.scan_change(tensors, tensors, 0, 0))
            measure.read_back(scans)
            peaks = [measure.peak(tensor) for tensor in tensors]
        assert (ops.ops, calls.calls) == ([], [])
    assert peaks == scans[0].peaks.tolist()
    assert not any(scan.unchecked for scan in scans)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.inference_mode,
        lambda: torch.device("meta"),
        torch._subclasses.FakeTensorMode,
    ],
    ids=["autocast", "inference", "default device", "fake"],
)
def test_contexts_change_nothing(context):
    tensors = [make(matrix())[0] for make in READABLE.values()] + [matrix().half()] * 2
    expected = [scan.rows for scan in every_scan(tensors)]
    with context(), measure.defer_on_cpu():
        actual = [scan.rows for scan in every_scan(tensors)]
    np.testing.assert_equal(actual, expected)


def test_from_a_dispatch_handler_through_double_backward():
    peaks = []

    class Scanner(OpLog):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                peaks.append(measure.peak(result))
            return result

    x = torch.tensor([0.0, 4.0], requires_grad=True)
    with Scanner():
        (slope,) = torch.autograd.grad(x.sqrt().sum(), x, create_graph=True)
        slope.sum().backward()
    assert peaks[0] == 2
    assert math.inf in peaks
