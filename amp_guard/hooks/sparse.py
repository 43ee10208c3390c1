"""The values that a sparse tensor stores."""

import math

import torch
from torch import Tensor


def stored_values(tensor: Tensor) -> Tensor:
    """At most one value for each of the tensor's elements; the remaining elements are zero."""
    if tensor.layout is not torch.sparse_coo:
        return tensor.values()
    values = tensor._values()
    if tensor.is_coalesced() or len(values) < 2:
        return values
    # Duplicates add up, and finite ones can overflow in doing so. `coalesce` would wait for the
    # device to learn its result's size, so sum into a buffer of known size: the rest stays zero.
    sizes = tensor.shape[: tensor.sparse_dim()]
    position = torch.zeros(len(values), dtype=torch.int64, device=values.device)
    for size, index in zip(sizes, tensor._indices(), strict=True):
        position = position * size + index
    position, order = position.sort(stable=True)
    slot = (position.diff(prepend=position[:1]) != 0).cumsum(0)
    summed = values.new_zeros(min(len(values), math.prod(sizes)), *values.shape[1:])
    return summed.index_add_(0, slot, values[order])
