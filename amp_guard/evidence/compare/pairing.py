"""Lines up two logs of one program, although casts, scaling and skipped updates differ.

Pairing each op's nth line with its nth goes wrong at the first skipped update. So the surest lines
are paired first, and the rest only within the gaps between those, as in a patience diff.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from amp_guard.evidence.compare.reading import Entry

_CASTS = {"cast", "cast_", "_to_copy", "to", "transfer_dtype"}
_CAST_SUFFIX = re.compile(r"\.cast_(?:fp16|bf16|fp32)(?:_\d+)?")

Pair = tuple[int, int]


class _Key(NamedTuple):
    op: str
    name: str
    numel: int


def is_cast(entry: Entry) -> bool:
    return entry.op.removesuffix("_grad") in _CASTS


def pair_entries(
    first: Sequence[Entry], second: Sequence[Entry]
) -> Iterator[tuple[Entry | None, Entry | None]]:
    """Every entry of both logs, in order, beside its partner or beside None."""
    keys = [
        {
            index: _Key(entry.op, _CAST_SUFFIX.sub("", entry.name), entry.numel)
            for index, entry in enumerate(log)
            if not is_cast(entry)
        }
        for log in (first, second)
    ]
    pairs: list[Pair] = []
    end = len(first), len(second)
    gaps = [((-1, -1), end)]
    while gaps:
        start, stop = gaps.pop()
        if anchors := _in_order(_candidates(keys, start, stop)):
            pairs += anchors
            spans = zip([start, *anchors], [*anchors, stop], strict=True)
            gaps += [(a, b) for a, b in spans if b[0] - a[0] > 1 and b[1] - a[1] > 1]

    last = -1, -1
    for left, right in [*sorted(pairs), end]:
        yield from ((entry, None) for entry in first[last[0] + 1 : left])
        yield from ((None, entry) for entry in second[last[1] + 1 : right])
        if (left, right) != end:
            yield first[left], second[right]
        last = left, right


def _is_backward(key: _Key) -> bool:
    return key.op.endswith("_grad")


def _candidates(keys: list[dict[int, _Key]], start: Pair, stop: Pair) -> list[Pair]:
    places: dict[_Key, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        for index in range(start[side] + 1, stop[side]):
            if index in keys[side]:
                places[keys[side][index]][side].append(index)
    # Between backward and a later forward op, the spare lines are the update's, and come first.
    before, after = keys[0].get(start[0]), keys[0].get(stop[0])
    from_end = before and after and _is_backward(before) and not _is_backward(after)
    way = -1 if from_end else 1
    by_doubt: dict[tuple[bool, bool], list[Pair]] = defaultdict(list)
    for key, (left, right) in places.items():
        if left and right:
            # Backward runs once a step in both runs, whatever becomes of the update.
            doubt = not _is_backward(key), len(left) != len(right)
            by_doubt[doubt] += zip(left[::way], right[::way], strict=False)
    return sorted(by_doubt[min(by_doubt)]) if by_doubt else []


def _in_order(pairs: list[Pair]) -> list[Pair]:
    """The longest subsequence in which the second indices rise too."""
    tails: list[int] = []
    lengths = []
    for _, right in pairs:
        length = bisect.bisect_left(tails, right)
        tails[length : length + 1] = [right]
        lengths.append(length)
    kept: list[Pair] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tails) - len(kept) - 1:
            kept.append(pair)
    return kept[::-1]
