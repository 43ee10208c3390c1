"""From rows of a statistics scan to what people read."""

import math

import numpy as np
from numpy.typing import ArrayLike

from amp_guard.vocabulary.stats import TensorStats
from amp_guard_kernels import rows as columns
from amp_guard_kernels.rows import Kind, Rows


def merge_stats(rows: ArrayLike) -> Rows:
    """The statistics row of a whole, from the rows of its shards."""
    shards = np.asarray(rows, dtype=np.float64).reshape(-1, columns.WIDTHS[Kind.STATS])
    return columns.merge(Kind.STATS, shards, np.zeros(len(shards), np.int64), 1)[0]


def norms_of_rows(rows: Rows) -> Rows:
    with np.errstate(all="ignore"):
        rms = np.hypot(rows[:, columns.MEAN], rows[:, columns.SPREAD])
        return rms * np.sqrt(columns.count_finite(rows))


def stats_of_row(row: ArrayLike) -> TensorStats:
    values = np.asarray(row, dtype=np.float64).tolist()
    counts = [int(count) for count in values[columns.NAN : columns.POSITIVE + 1]]
    nan, pos_inf, neg_inf, zero, negative, positive = counts
    n = zero + negative + positive
    mean, spread = values[columns.MEAN], values[columns.SPREAD]
    return TensorStats(
        numel=sum(counts),
        num_nan=nan,
        num_inf=pos_inf + neg_inf,
        num_pos_inf=pos_inf,
        num_neg_inf=neg_inf,
        num_zero=zero,
        num_negative=negative,
        num_positive=positive,
        max=_exact(values[columns.MAX], values[columns.MAX_REST]) if n else None,
        min=_exact(values[columns.MIN], values[columns.MIN_REST]) if n else None,
        mean=mean if n else None,
        abs_mean=values[columns.ABS_MEAN] if n else None,
        std=spread * math.sqrt(n / max(n - 1, 1)) if n else None,
        norm=math.hypot(mean, spread) * math.sqrt(n) if n else None,
    )


def _exact(rounded: float, rest: float) -> float:
    # Adding 0.0 turns -0.0 into 0.0: which zero wins a comparison differs between kernels.
    return int(rounded) + int(rest) if rest else rounded + 0.0
