"""Questions about tensors, answered at once and in one batched pass."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from amp_guard.hooks.compat import PLAIN_TYPES
from amp_guard.hooks.hiding import uncompiled
from amp_guard.measure import Scan, hidden, scan_peaks, scan_stats, stats_of_row
from amp_guard.measure.mesh import merge_across_ranks, without_partial
from amp_guard.measure.single import quick_peak
from amp_guard.vocabulary.stats import TensorStats
from amp_guard_kernels.rows import NEG_INF, POS_INF, Rows

Key = TypeVar("Key")
Tensors = Tensor | Sequence["Tensors"] | Mapping[Any, "Tensors"] | Iterator[Tensor]


@overload
def tensor_stats(tensors: Tensor) -> TensorStats: ...
@overload
def tensor_stats(tensors: Mapping[Key, Tensor]) -> dict[Key, TensorStats]: ...
@overload
def tensor_stats(tensors: Sequence[Tensor] | Iterator[Tensor]) -> list[TensorStats]: ...
@uncompiled
def tensor_stats(tensors: Any) -> Any:
    """The `TensorStats` of a tensor; of a list or dict of tensors, a list or dict of them.

    >>> print(tensor_stats(torch.tensor([1.0, 3.0, float("nan")])))
    n=3 min=1 max=3 mean=2 std=1.41421 norm=3.16228 nan=1

    A DTensor is measured whole, so every rank of its mesh must make the call. Raises `TypeError`
    for what is not a tensor, and `ValueError` for a tensor whose values cannot be read.
    """
    tensors = _map(lambda tensor: tensor, tensors)  # An iterator can be read only once.
    rows = iter(_measure(scan_stats, _leaves(tensors)))
    return _map(lambda tensor: stats_of_row(next(rows)), tensors)


@uncompiled
def all_finite(tensors: Tensors) -> bool:
    """Whether a tensor, or every tensor in a list or dict, is free of NaN and infinities.

    For a DTensor, every rank of its mesh must make the call, and all get the same answer.
    """
    return math.isfinite(_peak(tensors))


@uncompiled
def has_nan(tensors: Tensors) -> bool:
    """Whether a tensor, or any tensor in a list or dict, holds a NaN.

    For a DTensor, every rank of its mesh must make the call, and all get the same answer.
    """
    return math.isnan(_peak(tensors))


@uncompiled
def has_inf(tensors: Tensors) -> bool:
    """Whether a tensor, or any tensor in a list or dict, holds an infinity of either sign.

    For a DTensor, every rank of its mesh must make the call, and all get the same answer.
    """
    leaves = _leaves(tensors)
    if not math.isnan(peak := _peak(leaves)):
        return peak == math.inf
    # In a peak, a NaN hides any infinity.
    rows = _measure(scan_stats, [_parts_apart(leaf) for leaf in leaves])
    return bool(rows[:, POS_INF].any() or rows[:, NEG_INF].any())


def _parts_apart(tensor: Tensor) -> Tensor:
    """`complex(nan, inf)` is counted as a NaN, but it does hold an infinity."""
    with hidden():
        if type(tensor) in PLAIN_TYPES and tensor.is_complex() and tensor.layout is torch.strided:
            return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor


def _peak(tensors: Any) -> float:
    if (quick := quick_peak(tensors)) is not None:
        return quick
    return float(np.max(_measure(scan_peaks, _leaves(tensors)), initial=0.0))


def _measure(scan: Callable[[list[Tensor]], Scan], tensors: list[Tensor]) -> Rows:
    tensors = [without_partial(tensor) for tensor in tensors]
    result = scan(tensors)
    # Before raising, so that a rank with an unreadable shard does not leave its peers waiting.
    rows = merge_across_ranks(result.kind, tensors, result.rows)
    for index, reason in result.unchecked.items():
        where = f" (tensor {index} of {len(tensors)})" if len(tensors) > 1 else ""
        raise ValueError(f"cannot read the values of {reason}{where}")
    return rows


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the same structure, in dicts and lists, with the function's result for each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator | ValuesView | torch.nn.ParameterList):
        return [_map(function, item) for item in value]
    raise TypeError(f"expected a tensor, or a list or dict of tensors, not {type(value).__name__}")


def _leaves(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, value)
    return found
