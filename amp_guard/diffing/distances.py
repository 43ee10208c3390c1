"""Relative distances between the tensors that two sketches stand for."""

import math
from collections.abc import Iterable, Iterator

from amp_guard.diffing.folder import OF_A_RANK
from amp_guard.diffing.steps import BATCH, HASHES, RAGGED, SHARD, WHOLE, Pair, Sketch, Step, Table

_EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_LEAST = 1e-18
"""The distance of tensors that differ too little for their sums to show it."""


def dtype_eps(*sketches: Sketch) -> float:
    """Return that of the coarsest dtype: 0 for integers, and float8's for one that is not known."""
    dtypes = (each.dtype.replace("complex64", "float32") for each in sketches)
    return max(_EPS.get(each, 0.125 if "float" in each else 0.0) for each in dtypes)


def is_same(a: Sketch, b: Sketch) -> bool:
    return a.hash == b.hash and a.shape == b.shape


def in_both(a: Table, b: Table) -> Iterator[Pair]:
    """Yield the tensors that can be compared. A rank with no entry of its own has the first's."""
    for name in a | b:
        first = name.partition(OF_A_RANK)[0]
        x, y = a.get(name) or a.get(first), b.get(name) or b.get(first)
        if x and y and (x.layout == y.layout or {x.layout, y.layout} <= {WHOLE, SHARD}):
            yield name, x, y


def apart(a: Sketch, b: Sketch) -> float:
    return max(math.dist(a.sums, b.sums), abs(a.norm - b.norm))


def distance(a: Sketch, b: Sketch, least_norm: float = 0.0) -> float:
    if is_same(a, b) and (a.squares == b.squares or not math.isfinite(a.squares)):
        return 0.0
    if a.shape != b.shape or math.isfinite(a.squares) != math.isfinite(b.squares):
        return math.inf
    size = max(a.norm, b.norm, least_norm)
    found = apart(a, b) / size if 0 < size < math.inf else 0.0
    # The same values may have been summed in another order.
    return 0.0 if is_same(a, b) and found < 1e-12 else max(found, _LEAST)


def pooled(pairs: Iterable[Pair]) -> float:
    """Return the distance of all the finite tensors, taken as one."""
    gaps = squares = 0.0
    for _, a, b in pairs:
        if a.shape == b.shape and math.isfinite(size := max(a.squares, b.squares)):
            gaps, squares = gaps + distance(a, b) ** 2 * size, squares + size
    return math.sqrt(gaps / squares) if squares else 0.0


def with_floors(pairs: list[Pair]) -> Iterator[tuple[Pair, float, bool]]:
    """Yield each distance against at least the tensors' mean size, and whether it is mere noise.

    A key's bias, or a bias before a batch norm, has a gradient of nothing but rounding.
    """
    finite = [a for _, a, _ in pairs if math.isfinite(a.squares)]
    mean = sum(a.squares for a in finite) / max(sum(math.prod(a.shape) for a in finite), 1)
    for name, a, b in pairs:
        least = math.sqrt(mean * math.prod(a.shape))
        yield (name, a, b), distance(a, b, least), min(a.norm, b.norm) < 0.01 * least


def update_size(before: Sketch, after: Sketch) -> float:
    return apart(before, after) / (max(before.norm, after.norm) or 1.0)


def of_calls(a: Step, b: Step, table: str, *, in_order: bool) -> Iterator[tuple[str, float | None]]:
    """Yield the distances of tensors that calls were given or returned. None cannot be told.

    Where the order of the rows may differ, the distance is a lower bound.
    """
    others = b.table(table)
    for name, x in a.table(table).items():
        if (y := others.get(name)) is None:
            continue
        rows = a.table(f"{table} rows")[name], b.table(f"{table} rows")[name]
        is_alike = (x.calls, a.ranks) == (y.calls, b.ranks)
        if RAGGED in (x.layout, y.layout) or x.shape[1:] != y.shape[1:]:
            # Micro-batches may be padded by themselves, or cut along another dimension.
            yield name, distance(x, y) if is_alike and in_order else None
        elif x.shape == y.shape:
            # Inside a model, the first dimension need not be the samples'.
            is_ordered = in_order and a.ranks == b.ranks and (is_alike or table != "modules")
            yield name, distance(x, y) if is_ordered else _unordered(*rows)
        elif x.layout == BATCH and x.shape[0] * y.calls == y.shape[0] * x.calls:
            yield name, _repeated(*rows)
        else:
            yield name, math.inf


def _unordered(a: Sketch, b: Sketch) -> float:
    """What all rows share adds up in their sums, by as much as the root of their number."""
    found = distance(a, b)
    return found / math.sqrt(a.shape[0]) if dtype_eps(a, b) and a.shape[0] else found


def _repeated(a: Sketch, b: Sketch) -> float:
    """Every call may get the same tensor, such as a causal mask."""
    return 0.0 if (a.hash * b.calls - b.hash * a.calls) % HASHES == 0 else math.inf
