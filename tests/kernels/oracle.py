"""Runs any backend to one row for each tensor, and compares rows."""

import numpy as np
import torch

from amp_guard_kernels import reference, rows
from amp_guard_kernels.rows import Kind
from amp_guard_kernels.self_check import rows_from as run

NARROW = torch.float16, torch.bfloat16, torch.float32


def expected_rows(job, tensors, previous=None):
    on_host = [tensor.cpu() for tensor in tensors]
    if job.kind is Kind.NORM:  # the reference sums these types' squares in float32
        on_host = [t.double() if t.dtype in NARROW else t for t in on_host]
    return run(reference.scan, job, on_host, previous and [tensor.cpu() for tensor in previous])


def assert_same_row(kind, actual, expected, dtype, label=""):
    """Counts and extremes must be exact. Sums may be kept in float32 for types that narrow."""
    inexact = {
        Kind.STATS: [rows.MEAN, rows.ABS_MEAN, rows.SPREAD],
        Kind.NORM: [rows.SQUARES],
        Kind.CHANGE: [rows.SUM_ABS_CHANGE, rows.SUM_ABS_PREVIOUS],
    }.get(kind, [])
    exact = [column for column in range(len(expected)) if column not in inexact]
    slack = 1e-15 if dtype.is_complex else 0  # each hypot rounds in its own way
    np.testing.assert_allclose(actual[exact], expected[exact], rtol=slack, err_msg=label)

    rtol, floors = 1e-11, {}
    if kind is Kind.NORM:
        rtol = 4e-6 if dtype in NARROW else rtol
        inexact = inexact if np.isfinite(expected[rows.PEAK]) else []
    if kind is Kind.STATS:
        rtol = 2e-6 if dtype in NARROW else rtol
        size = expected[rows.ABS_MEAN]
        floors = {rows.MEAN: rtol * min(size, expected[rows.SPREAD]), rows.SPREAD: 1e-15 * size}
    for column in inexact:
        np.testing.assert_allclose(
            actual[column],
            expected[column],
            rtol=rtol,
            atol=floors.get(column, 0) + 2e-323,
            err_msg=f"{label} column {column}",
        )
