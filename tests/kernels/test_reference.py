"""The oracle itself, against exact arithmetic and torch's own predicates."""

import math
import statistics

import numpy as np
import pytest
import torch

from amp_guard.measure import stats_of_row
from amp_guard_kernels import reference, rows
from amp_guard_kernels.batch import describe
from amp_guard_kernels.formats import DTYPES
from amp_guard_kernels.rows import Job, Kind
from tests.kernels.oracle import assert_same_row, expected_rows
from tests.kernels.suite import CHANGES, EXPONENTS, JOBS, NORM, PEAK, STATS, any_bits, normal
from tests.measure.modes import OpLog

REAL = [dtype for dtype in DTYPES if not dtype.is_complex]


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_statistics_match_exact_arithmetic(dtype):
    tensor = any_bits(700, dtype)
    values = [int(x) if dtype is torch.bool else x for x in tensor.tolist()]
    finite = [x for x in values if math.isfinite(x)]
    stats = stats_of_row(expected_rows(STATS, [tensor])[0])
    assert stats.numel == len(values)
    assert stats.num_nan == sum(map(math.isnan, values))
    assert stats.num_pos_inf == values.count(math.inf)
    assert stats.num_neg_inf == values.count(-math.inf)
    assert stats.num_zero == values.count(0)
    assert stats.num_negative == sum(x < 0 for x in finite)
    assert (stats.min, stats.max) == (min(finite), max(finite))
    assert stats.mean == pytest.approx(statistics.mean(finite), rel=1e-12)
    assert stats.abs_mean == pytest.approx(statistics.mean(map(abs, finite)), rel=1e-12)
    assert stats.std == pytest.approx(statistics.stdev(finite), rel=1e-12)
    assert stats.norm == pytest.approx(math.hypot(*finite), rel=1e-12)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_exponents_match_frexp(dtype):
    tensor = any_bits(2000, dtype)
    expected = np.zeros(rows.WIDTHS[Kind.EXPONENTS])
    for x in tensor.tolist():
        column = min(max(math.frexp(x)[1] - 1, -149), 127) + rows.EXPONENT_OFFSET
        column = column if x else rows.EXPONENT_ZEROS
        expected[column if math.isfinite(x) else rows.EXPONENT_NON_FINITE] += 1
    np.testing.assert_array_equal(expected_rows(EXPONENTS, [tensor])[0], expected)


@pytest.mark.parametrize("equal_nan", [False, True])
def test_change_matches_isclose(equal_nan):
    values = torch.tensor([0, 1, 1.25, 2, math.nan, math.inf, -math.inf], dtype=torch.float64)
    now, before = torch.meshgrid(values, values, indexing="ij")
    row = expected_rows(Job(Kind.CHANGE, 0.2, 0.1, equal_nan), [now], [before])[0]
    assert row[rows.NUM_CHANGED] == (~now.isclose(before, 0.2, 0.1, equal_nan)).sum()
    assert row[rows.SUM_ABS_CHANGE] == (now - before)[:4, :4].abs().sum()
    assert row[rows.SUM_ABS_PREVIOUS] == before[:4, :4].sum()
    assert row[rows.NON_FINITE_PREVIOUS] == row[rows.NON_FINITE_CURRENT] == 21


@pytest.mark.parametrize("job", [PEAK, NORM], ids=["peak", "norm"])
def test_magnitudes_take_a_few_ops_and_float16_does_not_overflow(job):
    tensors = [torch.full((n + 2,), 60000.0, dtype=torch.float16) for n in range(200)]
    with OpLog() as log:
        result, owners = reference.scan(job, describe(tensors))
    assert (len(log.ops), owners) == (4 if job is PEAK else 8, None)
    expected = [60000, 201 * 60000**2]
    assert result[-1].tolist() == pytest.approx(expected[: result.shape[1]], rel=1e-5)


def test_complex_values_count_as_their_magnitude():
    tensor = torch.tensor([3 + 4j, 0, complex(math.inf, math.nan), complex(1, -math.inf)])
    stats = stats_of_row(expected_rows(STATS, [tensor])[0])
    assert (stats.numel, stats.num_nan, stats.num_inf, stats.num_zero, stats.max) == (4, 1, 1, 1, 5)


def test_cutting_and_stacking_do_not_change_a_row(monkeypatch):
    tensors = [normal(30, 50).t(), normal(2, 700)[:, ::2], *(normal(40, seed=n) for n in range(9))]
    previous = [tensor.round() for tensor in tensors]
    cases = [(job, None) for job in JOBS] + [(CHANGES[0], previous)]
    whole = [expected_rows(job, tensors, other) for job, other in cases]
    monkeypatch.setattr(reference, "BATCH_ELEMENTS", 100)
    for (job, other), expected in zip(cases, whole, strict=True):
        for actual, row in zip(expected_rows(job, tensors, other), expected, strict=True):
            assert_same_row(job.kind, actual, row, torch.float64)


@pytest.mark.parametrize("job", [PEAK, NORM, STATS, EXPONENTS], ids=lambda job: job.kind.name)
def test_no_value_is_needed_on_the_host(job):
    """A meta tensor raises at any op that would make a real device wait."""
    tensors = [torch.empty(5, dtype=dtype, device="meta") for dtype in (torch.half, torch.int64)]
    result, owners = reference.scan(job, describe(tensors))
    assert result.is_meta
    assert result.shape == (len(owners or tensors), rows.WIDTHS[job.kind])
