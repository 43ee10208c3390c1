"""Results, deferred read-back, and merging."""

import math
import random
import weakref

import numpy as np
import pytest
import torch

from amp_guard import measure
from amp_guard.measure import result
from amp_guard_kernels.rows import Kind
from tests.kernels.oracle import assert_same_row
from tests.kernels.suite import any_bits, normal


def test_a_scan_is_ready_on_the_cpu():
    before = measure.read_back_count()
    scan = measure.scan_stats(iter([torch.tensor([3.0, -4.0, math.inf]), torch.zeros(0)]))
    measure.read_back([scan])
    assert (len(scan), scan.ready, scan.finite) == (2, True, False)
    assert scan.peaks.tolist() == [math.inf, 0]
    assert scan.norms == pytest.approx([5, 0])
    assert scan.stats(0).peak == 4
    assert measure.read_back_count() == before
    assert not measure.is_deferred(torch.ones(1))
    assert not measure.capturing()


def test_no_tensors():
    scan = measure.scan_peaks([])
    assert (len(scan), scan.ready, scan.finite, scan.rows.shape) == (0, True, True, (0, 1))


def test_a_scan_refuses_what_it_did_not_measure():
    with pytest.raises(ValueError, match="peak scan"):
        measure.scan_peaks([torch.ones(1)]).stats(0)


def test_change_refuses_another_shape():
    with pytest.raises(ValueError, match=r"tensor 0 has shape \[\(2,\)\], but had \[\(3,\)\]"):
        measure.scan_change([torch.ones(2)], [torch.ones(3)], 0, 0)


@pytest.mark.usefixtures("either_backend")
def test_any_number_of_scans_take_one_transfer():
    before = measure.read_back_count()
    with measure.defer_on_cpu():
        assert measure.is_deferred(torch.ones(1))
        singles = [measure.scan_peaks([torch.tensor(float(n))]) for n in range(500)]
        stats = measure.scan_stats([torch.eye(3).to_sparse(), torch.ones(2).half()])
        exponents = measure.scan_exponents([torch.tensor([0.75, 0.0])])
    scans = [*singles, stats, exponents, stats]
    assert not any(scan.ready for scan in scans)
    measure.read_back(iter(scans))
    assert all(scan.ready for scan in scans)
    assert [scan.peaks[0] for scan in singles] == list(range(500))
    assert (stats.stats(0).num_zero, stats.stats(1).mean) == (6, 1)
    assert exponents.rows[0].nonzero()[0].tolist() == [
        measure.EXPONENT_OFFSET - 1,
        measure.EXPONENT_ZEROS,
    ]
    measure.read_back(scans)
    assert measure.read_back_count() == before + 1


def test_touching_the_numbers_and_peak_each_read_back():
    before = measure.read_back_count()
    with measure.defer_on_cpu():
        assert measure.scan_peaks([torch.ones(2)]).finite
        assert measure.peak(torch.ones(2)) == 1
    assert measure.read_back_count() == before + 2


@pytest.mark.usefixtures("either_backend")
def test_a_scan_has_read_the_data_and_lets_the_tensor_go():
    tensor = torch.ones(4)
    with measure.defer_on_cpu():
        scan = measure.scan_stats([tensor])
    tensor.fill_(math.nan)
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None
    assert scan.finite


def test_read_back_waits_once_for_each_side_stream(monkeypatch):
    waited = []

    class Stream:
        def wait_stream(self, other):
            waited.append(other)

    current, side = Stream(), Stream()
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: current)
    segments = [result.Segment(torch.ones(1, 1), None, stream=s) for s in (side, current, side)]
    measure.read_back(measure.Scan(Kind.PEAK, 1, [segment], {}) for segment in segments)
    assert waited == [side]


@pytest.mark.parametrize("seed", range(5))
def test_shards_merge_to_the_whole(seed):
    choose = random.Random(seed)
    wholes = [
        any_bits(3000, torch.float64, seed),
        any_bits(3000, torch.int64, seed),
        1e4 + 1e-2 * normal(3000, seed=seed),
        torch.full((3000,), 0.1, dtype=torch.float64),
        torch.full((3000,), math.nan),
    ]
    for whole in wholes:
        shards = whole.tensor_split([0, *sorted(choose.sample(range(3000), 4))])
        merged = measure.merge_stats(measure.scan_stats(shards).rows)
        assert_same_row(Kind.STATS, merged, measure.scan_stats([whole]).rows[0], whole.dtype)
        for scan in measure.scan_exponents, lambda tensors: measure.scan_range(tensors, 0, 1e4):
            np.testing.assert_array_equal(scan(shards).rows.sum(0), scan([whole]).rows[0])


def test_merging_nothing_gives_an_empty_tensor():
    stats = measure.stats_of_row(measure.merge_stats([]))
    assert (stats.numel, stats.mean, stats.peak, stats.finite) == (0, None, None, True)
