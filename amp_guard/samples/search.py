"""Finds the rows that make a micro-batch fail, by putting copies of good rows in others' places.

Shapes and positions stay as they were, and so do the dropout masks. Rows are at fault if the
micro-batch is finite without them, and fails with any one of them.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from amp_guard.experiments import OverBudget
from amp_guard.replay.calls import Slot
from amp_guard.samples.layout import Rows, sorted_values
from amp_guard.samples.trial import Trial

Row = tuple[Rows, int]

_ABOVE_NOISE = 4
"""Results agree within this many times the distance between two runs of the same rows."""
_MOST_NOISE = 0.05
"""Of the largest value. A wider allowance would let any two results agree."""


class RowSearch:
    """Owns which rows of one layout are known to be good."""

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

        def commutes(plain: Tensor, moved: Tensor, noise: float) -> bool:
            return self._agree(sorted_values(plain), sorted_values(moved), noise)

        return self._holds(commutes, watched, _shuffled)

    def rows_are_independent(self, watched: list[Slot]) -> bool:
        """Another first sample changes only the first result. This holds under added noise too."""

        def is_independent(plain: Tensor, changed: Tensor, noise: float) -> bool:
            return (
                plain.shape[:1] == (self._layout[0].size,)
                and self._agree(plain[1:], changed[1:], noise)
                and not self._agree(plain[:1], changed[:1], noise)
            )

        return self._holds(is_independent, watched, _first_replaced)

    def _holds(
        self,
        test: Callable[[Tensor, Tensor, float], bool],
        watched: list[Slot],
        arrange: Callable[[list[int]], list[int]],
    ) -> bool:
        """Return whether each result passes `test` against that of the rearranged rows."""
        plain, other = self._evaluate(watched, list), self._evaluate(watched, arrange)
        if not len(plain) == len(other) > 0:
            return False
        if all(map(test, plain, other, itertools.repeat(0.0))):
            return True
        # On a GPU two runs of the same rows differ too, because atomics add in any order.
        noise = list(map(_distance, plain, self._evaluate(watched, list)))
        return len(noise) == len(plain) and all(map(test, plain, other, noise))

    def _evaluate(
        self, watched: list[Slot], arrange: Callable[[list[int]], list[int]]
    ) -> list[Tensor]:
        """Return the results for good rows only, in eval mode so that no dropout is drawn."""
        replaced: dict[int, Tensor] = {}
        for rows, good in self._good.items():
            order = arrange([good[row % len(good)] for row in range(rows.size)])
            replaced |= rows.reordered(order, self._trial.runner.recording)
        values = self._trial.values(replaced, watched, evaluating=True)
        return [values[id(slot)].detach() for slot in watched if id(slot) in values]

    def _agree(self, left: Tensor, right: Tensor, noise: float) -> bool:
        if left.shape != right.shape or not left.numel():
            return left.shape == right.shape
        is_reduced = left.element_size() < 4 or any(c.modes.autocast for c in self._trial.calls)
        left, right = left.float(), right.float()
        peak = float(left.nan_to_num(0, 0, 0).abs().max())
        rounding = (1e-2 if is_reduced else 1e-5) * peak
        allowed = max(rounding, min(_ABOVE_NOISE * noise, _MOST_NOISE * peak))
        return torch.allclose(left, right, rtol=0, atol=allowed)

    def _fails(self, kept: Collection[Row], fillers: dict[Rows, list[int]]) -> bool:
        replaced: dict[int, Tensor] = {}
        kept = set(kept)
        for rows in self._layout:
            filler = itertools.cycle(fillers[rows])
            order = [row if (rows, row) in kept else next(filler) for row in range(rows.size)]
            replaced |= rows.reordered(order, self._trial.runner.recording)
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


def _shuffled(order: list[int]) -> list[int]:
    # No mere rotation, which a loop that rolls its batch would leave unnoticed.
    return order[2:] + order[1::-1]


def _first_replaced(order: list[int]) -> list[int]:
    return order[1:2] + order[1:]


def _distance(left: Tensor, right: Tensor) -> float:
    if left.shape != right.shape or not left.numel():
        return 0.0
    return float((left.float() - right.float()).nan_to_num(0, 0, 0).abs().max())
