"""The conditions that compare a tensor's statistics with limits, all judged in one pass."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from amp_guard.vocabulary.records import Hit
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch.matching import Mask, hit_of
from amp_guard_kernels import rows as columns
from amp_guard_kernels.rows import Rows

_COUNTS = {"has_nan": "nan", "has_inf": "inf", "overflow": "non_finite"}
_STATISTICS = (
    *_COUNTS.values(),
    *("max", "min", "max_min", "mean", "abs_mean", "sd", "zero_percentage", "range_percentage"),
)


class _Test(NamedTuple):
    watch: int
    parameter: str | None
    statistic: str
    relation: str
    limit: float


def _tests_of(index: int, watch: Watch) -> Iterator[_Test]:
    if watch.condition in _COUNTS:
        yield _Test(index, None, _COUNTS[watch.condition], "gt", 0.0)
    for parameter, limit in watch.limits.items():
        statistic, _, relation = parameter.rpartition("_")
        yield _Test(index, parameter, statistic, relation, limit)


class LimitTable:
    """Every limit of some watches, as arrays, so that twenty cost about as much as one."""

    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        tests = self._tests = [t for i, watch in enumerate(watches) for t in _tests_of(i, watch)]
        self._owners = np.array([test.watch for test in tests], int)
        self._statistics = np.array([_STATISTICS.index(test.statistic) for test in tests], int)
        self._signs = np.array([-1.0 if test.relation == "lt" else 1.0 for test in tests])[:, None]
        self._limits = np.array([test.limit for test in tests])[:, None] * self._signs
        self._inclusive = np.array([test.relation == "ge" for test in tests], bool)[:, None]
        self._ranged = [i for i, test in enumerate(tests) if test.statistic == "range_percentage"]
        self.ranged_watches = sorted({tests[row].watch for row in self._ranged})
        """Those for which `judge` needs counts."""

    def judge(
        self,
        step: int,
        names: Sequence[str],
        rows: Rows,
        scales: Rows,
        in_range: Mapping[int, Rows],
        mask: Mask,
        obstacles: Mapping[int, str],
    ) -> Iterator[Hit]:
        """`rows` are of tensors multiplied by `scales`; `in_range` holds counts, by watch."""
        numel = rows[:, columns.NAN : columns.POSITIVE + 1].sum(1)
        with np.errstate(all="ignore"):
            table = _statistics(rows, numel, scales)
            values = table[self._statistics]
            for row in self._ranged:
                if (counts := in_range.get(self._tests[row].watch)) is not None:
                    values[row] = np.where(rows[:, columns.NAN], np.nan, 100 * counts / numel)
        values[:, list(obstacles)] = np.nan
        signed = values * self._signs
        # Asked this way round, a NaN is never a pass.
        passed = np.where(self._inclusive, signed < self._limits, signed <= self._limits)
        for tensor, row in np.argwhere((mask[self._owners] & ~passed).T).tolist():
            test, value = self._tests[row], float(values[row, tensor])
            hit = partial(hit_of, self._watches[test.watch], names[tensor], step)
            if value == value:
                limit = test.limit if test.parameter else None
                yield hit(parameter=test.parameter, value=value, limit=limit)
            elif reason := obstacles.get(tensor) or _obstacle(rows[tensor], scales[tensor]):
                yield hit(not_evaluated=reason)
            else:
                reason = f"an infinity leaves {test.statistic} undefined"
                yield hit(parameter=test.parameter, limit=test.limit, not_evaluated=reason)


def _statistics(rows: Rows, numel: Rows, scales: Rows) -> Rows:
    """`[statistics, tensors]`, NaN where undefined. An infinity takes part: it is too large."""
    nan, above, below = (rows[:, c] for c in (columns.NAN, columns.POS_INF, columns.NEG_INF))
    finite = numel - nan - above - below
    high, low, mean, abs_mean, spread = rows[:, columns.MAX : columns.SPREAD + 1].T / scales
    sd = spread * np.sqrt(finite / np.maximum(finite - 1, 1))
    if (above + below).any():
        high = np.where(above, np.inf, np.where(finite, high, -np.inf))
        low = np.where(below, -np.inf, np.where(finite, low, np.inf))
        mean = mean + np.where(above, np.inf, 0) - np.where(below, np.inf, 0)
        abs_mean = np.where(above + below, np.inf, abs_mean)
        sd = np.where(above + below, np.nan, sd)
    zeros = 100 * rows[:, columns.ZERO] / numel
    counts, in_range = (nan, above + below, numel - finite), np.full(len(rows), np.nan)
    table = np.array([*counts, high, low, high - low, mean, abs_mean, sd, zeros, in_range])
    table[len(_COUNTS) :, (nan > 0) | (numel == 0) | ~(scales > 0)] = np.nan
    return table


def _obstacle(row: Rows, scale: float) -> str | None:
    if row[columns.NAN]:
        return "it holds NaN"
    if not row[columns.NAN : columns.POSITIVE + 1].any():
        return "it is empty"
    return None if scale > 0 else f"the loss scale is {scale:g}"
