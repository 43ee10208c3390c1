"""Finds the step of one record at which the other begins."""

import math
import re
from operator import methodcaller
from statistics import median
from typing import NamedTuple

from amp_guard.diffing.distances import distance, in_both, is_same, update_size
from amp_guard.diffing.folder import RunRecord
from amp_guard.diffing.steps import Step, Table
from amp_guard.vocabulary.errors import DumpError

_ROUNDING = 1e-6


class _Match(NamedTuple):
    """The better one is the larger. A skipped step repeats its weights, so the batch decides."""

    equal: float
    """The share of the weights with the same hash."""
    nearness: float
    same_batch: bool
    same_number: bool
    is_near: bool
    """Nearer than the step's own update would leave them."""


def align(a: RunRecord, b: RunRecord) -> tuple[int, int]:
    """Return the indices of the first step that both have. One of them is 0."""
    _match_names(a, b)
    first_a, first_b = a[0], b[0]
    matches = {(0, 0): (best := _match(first_a, first_b))}
    if not (best.equal == 1 and best.same_batch):
        matches |= {(index, 0): _match(a[index], first_b) for index in range(1, len(a))}
        matches |= {(0, index): _match(first_a, b[index]) for index in range(1, len(b))}
    place, best = max(matches.items(), key=lambda each: each[1][:4])
    for early, late in (a, b), (b, a):
        if best.equal < 1 and _share_equal(early[-1].updated, late[0].weights) == 1:
            raise DumpError(f"the records share no step: {late.label} begins where the other ends")
    if best.is_near or (best.same_batch and best.nearness > -0.5):
        return place
    # Weights that are far apart, as from another seed, are a difference if the steps are the same.
    ahead = first_b.number - first_a.number
    place = max(ahead, 0), max(-ahead, 0)
    if place[0] < len(a) and place[1] < len(b):
        x, y = a[place[0]], b[place[1]]
        if (x.number, x.counts, bool(x.state)) == (y.number, y.counts, bool(y.state)):
            return place
    spans = (f"{r.label} has steps {r[0].number:,} to {r[-1].number:,}" for r in (a, b))
    raise DumpError(f"the records share no step: {', '.join(spans)}, and no weights match")


def _match_names(a: RunRecord, b: RunRecord) -> None:
    """See through a prefix, such as the attribute under which a LightningModule has its model."""
    names = [list(record[0].weights) for record in (a, b)]
    if set(names[0]) & set(names[1]):
        return
    for record, own, other in (a, names[0], names[1]), (b, names[1], names[0]):
        for end in (match.end() for name in own[:1] for match in re.finditer(r"\.", name)):
            if own[0][end:] in other:
                record.rename = methodcaller("removeprefix", own[0][:end])
                return
    raise DumpError(f"the records share no step: {a.label} and {b.label} have no weight in common")


def _share_equal(a: Table, b: Table) -> float:
    same = [is_same(x, y) for _, x, y in in_both(a, b)]
    return sum(same) / len(same) if same else 0.0


def _match(a: Step, b: Step) -> _Match:
    trained = {name: each for name, each in a.weights.items() if name in a.updated}
    pairs = list(in_both(trained, b.weights))
    apart = median([distance(x, y) for _, x, y in pairs] or [math.inf])
    updates = in_both({name: x for name, x, _ in pairs}, a.updated)
    moved = median([update_size(before, after) for _, before, after in updates] or [0.0])
    same_batch = _share_equal(a.table("batch rows"), b.table("batch rows")) == 1
    is_near = apart <= max(moved / 2, _ROUNDING)
    equal = _share_equal(trained, b.weights)
    return _Match(equal, -apart, same_batch, a.number == b.number, is_near)
