"""Tables that were filled before the step, from positions that had fallen together.

The step itself then rounds nothing. But such a table's rows repeat exactly where a narrow dtype
cannot tell one row's number from the next.
"""

from __future__ import annotations

import torch
from torch import Tensor

from amp_guard.auditing.by_op.places import Member, Places
from amp_guard.auditing.by_op.suspects import Blame, Kind, Suspect
from amp_guard.float32.widening import NARROW
from amp_guard.vocabulary.names import dtype_name

_LEAST_REPEATS = 16
_MOST_ROWS, _MOST_COLUMNS = 4096, 64


def judge(table: Tensor, member: Member, op: str, places: Places) -> Suspect | None:
    """`table` is as much of `member` as `op` has read."""
    for dim, size in enumerate(table.shape):
        for dtype in NARROW:
            exact = round(2 / torch.finfo(dtype).eps)
            if size >= exact + 2 * _LEAST_REPEATS and _repeats_like(table.movedim(dim, 0), dtype):
                break
        else:
            continue
        (place, site), name = places.here(), dtype_name(dtype)
        distinct = len(torch.arange(size, device="cpu").to(dtype).unique())
        evidence = [
            f"its rows repeat from row {exact:,} on, exactly where positions fall together in "
            f"{name}, which has {distinct:,} values for these {size:,} positions",
            "the table was filled before this step, so the line that did it is not known",
        ]
        advice = [
            f"fill `{member.name}` from float32 positions, with autocast off, and cast nothing but "
            "its sines and cosines (not tried)"
        ]
        event = f"{op} reads `{member.name}`, in which neighbouring positions are equal"
        blame = Blame(place, site, op, dtype)
        return Suspect(Kind.POSITIONS, blame, place, event, evidence, advice=advice, member=member)
    return None


def _repeats_like(table: Tensor, dtype: torch.dtype) -> bool:
    rows = table[:_MOST_ROWS]
    while rows.dim() > 2:
        rows = rows[:, 0]
    rows = rows.reshape(len(rows), -1)[:, :_MOST_COLUMNS]
    repeated = (rows[1:] == rows[:-1]).all(1).cpu()
    positions = torch.arange(len(rows), device="cpu").to(dtype)
    together = positions[1:] == positions[:-1]
    return bool(repeated[together].all() and repeated[~together].float().mean() < 0.1)
