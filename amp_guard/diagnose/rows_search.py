"""Finds the rows that make a micro-batch fail, by putting copies of good rows in others' places.

Shapes and positions stay as they were, and so do the dropout masks. Rows are at fault if the
micro-batch is finite without them, and fails with any one of them.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from amp_guard.diagnose.rows_layout import Rows
from amp_guard.diagnose.rows_trial import OverBudget, Trial
from amp_guard.replay.recording import Slot

Row = tuple[Rows, int]


class Search:
    def __init__(self, trial: Trial, layout: list[Rows]) -> None:
        self._trial, self._layout = replace(trial, at_models=layout[0].at_models), layout
        self._all = [(rows, row) for rows in layout for row in range(rows.size)]
        self._good: dict[Rows, list[int]] = {}
        self.is_partial = False
        """The budget ran out before every suspect had been tried."""

    def run(self, suspects: list[Row]) -> list[Row]:
        """`suspects` are tried first. They spare most of the replays if they are right."""
        if suspects and self._is_cured_without(suspects):
            found = self._confirmed(suspects)
            if found == suspects or self.is_partial:
                return found
            return found if found and self._is_cured_without(found) else []
        donors = self._donors()
        found = self._halving(self._all, donors) if donors else []
        if not found or not self._is_cured_without(found):
            return []
        # A sum that only just overflows is cured by leaving out any large row.
        others = {
            rows: [r for r in good if r not in donors[rows]][-1:]
            for rows, good in self._good.items()
        }
        if all(others.values()) and not self._fails(found[:1], others):
            return []
        confirmed = self._confirmed(found) if len(found) > 1 else found
        return found if confirmed == found or self.is_partial else []

    def rows_commute(self, watched: list[Slot]) -> bool:
        """Moving samples about changes only the results' order. Moving time steps does more."""
        plain, moved = self._evaluate(watched, list), self._evaluate(watched, _rotated)
        return len(plain) == len(moved) > 0 and all(
            self._agree(_sorted(left), _sorted(right))
            for left, right in zip(plain, moved, strict=True)
        )

    def rows_are_independent(self, watched: list[Slot]) -> bool:
        """Another first sample changes only the first result. This holds under added noise too."""
        plain, changed = self._evaluate(watched, list), self._evaluate(watched, _first_replaced)
        size = self._layout[0].size
        return len(plain) == len(changed) > 0 and all(
            left.shape[:1] == (size,)
            and self._agree(left[1:], right[1:])
            and not self._agree(left[:1], right[:1])
            for left, right in zip(plain, changed, strict=True)
        )

    def _evaluate(
        self, watched: list[Slot], arrange: Callable[[list[int]], list[int]]
    ) -> list[Tensor]:
        """With good rows only."""
        replaced: dict[int, Tensor] = {}
        for rows, good in self._good.items():
            order = arrange([good[row % len(good)] for row in range(rows.size)])
            replaced |= rows.reordered(order, self._trial.source.recording)
        return [each.detach() for each in self._trial.evaluate(replaced, watched)]

    def _agree(self, left: Tensor, right: Tensor) -> bool:
        if left.shape != right.shape or not left.numel():
            return left.shape == right.shape
        is_reduced = left.element_size() < 4 or any(c.modes.autocast for c in self._trial.calls)
        left, right = left.float(), right.float()
        allowed = (1e-2 if is_reduced else 1e-5) * float(left.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(left, right, rtol=0, atol=allowed)

    def _fails(self, kept: Collection[Row], fillers: dict[Rows, list[int]]) -> bool:
        replaced: dict[int, Tensor] = {}
        kept = set(kept)
        for rows in self._layout:
            filler = itertools.cycle(fillers[rows])
            order = [row if (rows, row) in kept else next(filler) for row in range(rows.size)]
            replaced |= rows.reordered(order, self._trial.source.recording)
        return self._trial.fails(replaced)

    def _is_cured_without(self, suspects: list[Row]) -> bool:
        rest = set(self._all).difference(suspects)
        self._good = {
            rows: [row for row in range(rows.size) if (rows, row) in rest] for rows in self._layout
        }
        return all(self._good.values()) and not self._fails(rest, self._good)

    def _confirmed(self, suspects: list[Row]) -> list[Row]:
        rest, found = set(self._all).difference(suspects), []
        try:
            for suspect in suspects:
                if self._fails(rest | {suspect}, self._good):
                    found.append(suspect)
        except OverBudget:
            self.is_partial = True
        return found

    def _donors(self) -> dict[Rows, list[int]]:
        """For each batch, a row whose copies alone are finite."""
        tried = []
        for share in (0, 1, 0.5, 0.25):
            donors = {rows: [round(share * (rows.size - 1))] for rows in self._layout}
            if donors not in tried and not self._fails((), donors):
                return donors
            tried.append(donors)
        return {}

    def _halving(self, rows: list[Row], donors: dict[Rows, list[int]]) -> list[Row]:
        """These are taken to fail together. The answer is confirmed afterwards."""
        if len(rows) == 1:
            return rows
        left, right = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        found = self._halving(left, donors) if self._fails(left, donors) else []
        if (found or len(right) == 1) and not self._fails(right, donors):
            return found
        return found + self._halving(right, donors)


def _rotated(order: list[int]) -> list[int]:
    return order[1:] + order[:1]


def _first_replaced(order: list[int]) -> list[int]:
    return order[1:2] + order[1:]


def _sorted(tensor: Tensor) -> Tensor:
    return tensor.flatten().sort().values
