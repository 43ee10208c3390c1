"""Positions that had fallen together before the step, which itself then rounds nothing.

A table that was filled from them has rows that repeat exactly where a narrow dtype cannot tell one
row's number from the next. Timesteps that arrive in a narrow dtype make angles too large for it.
"""

import itertools
import math

import torch
from torch import Tensor

from amp_guard.auditing.by_op.places import Blame, Member, Place, Places
from amp_guard.auditing.by_op.shadows import Arrival
from amp_guard.auditing.by_op.suspects import Kind, Suspect
from amp_guard.float32.widening import NARROW
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import figure

_LEAST_REPEATS = 16
_MOST_ROWS, _MOST_COLUMNS = 4096, 64


def last_whole_number(dtype: torch.dtype) -> int:
    """Up to which the dtype holds them all."""
    return round(2 / torch.finfo(dtype).eps)


def arrival(tensor: Tensor, member: Member | None, op: str, places: Places) -> Arrival | None:
    if tensor.dtype not in NARROW:
        return None
    peak = float(tensor.max())
    if not last_whole_number(tensor.dtype) < peak < math.inf:
        return None
    return Arrival(*places.here(), op, tensor.dtype, peak, member)


def judge_angles(angles: Tensor, source: Arrival, wave: str, place: Place) -> Suspect | None:
    """`angles` were made from `source`, and `wave` takes them."""
    peak, name = float(angles.abs().max()), dtype_name(source.dtype)
    if angles.requires_grad or not last_whole_number(source.dtype) < peak < math.inf:
        return None
    spacing = 2 ** math.floor(math.log2(source.peak)) * torch.finfo(source.dtype).eps
    what = f"`{source.member.name}`" if source.member else "these values"
    evidence = [
        f"they reach {figure(source.peak)}, where the values of {name} are {figure(spacing)} apart",
        f"they become angles of up to {figure(peak)} for {place.of(wave)}",
        "their cast was not recorded, so its line is not known",
    ]
    advice = [f"keep {what} in float32 or as integers, from where they are made (not tried)"]
    event = f"{source.op} reads positions that are in {name} already"
    return Suspect(Kind.POSITIONS, source, place, event, evidence, {}, advice, source.member)


def judge(table: Tensor, member: Member | None, op: str, places: Places) -> Suspect | None:
    """`table` is as much of a tensor from before the step as `op` has read."""
    table = torch.view_as_real(table.resolve_conj()) if table.is_complex() else table
    for dim, dtype in itertools.product(range(table.dim()), NARROW):
        size, exact = table.shape[dim], last_whole_number(dtype)
        if size >= exact + 2 * _LEAST_REPEATS and _repeats_like(table.movedim(dim, 0), dtype):
            break
    else:
        return None
    distinct = len(torch.arange(size, device="cpu").to(dtype).unique())
    evidence = [
        f"its rows repeat from row {exact:,} on, exactly where positions fall together in "
        f"{dtype_name(dtype)}, which has {distinct:,} values for these {size:,} positions",
        "the table was filled before this step, so the line that did it is not known",
    ]
    what = f"`{member.name}`" if member else "a table"
    advice = [
        f"fill {what if member else 'it'} from float32 positions, with autocast off, and cast "
        "nothing but its sines and cosines (not tried)"
    ]
    event = f"{op} reads {what}, in which neighbouring positions are equal"
    blame = Blame(*places.here(), op, dtype)
    return Suspect(Kind.POSITIONS, blame, blame.place, event, evidence, {}, advice, member)


def _repeats_like(table: Tensor, dtype: torch.dtype) -> bool:
    rows = table[:_MOST_ROWS]
    while rows.dim() > 2:
        rows = rows[:, 0]
    rows = rows.reshape(len(rows), -1)[:, :_MOST_COLUMNS]
    repeated = (rows[1:] == rows[:-1]).all(1).cpu()
    positions = torch.arange(len(rows), device="cpu").to(dtype)
    together = positions[1:] == positions[:-1]
    return bool(repeated[together].all() and repeated[~together].float().mean() < 0.1)
