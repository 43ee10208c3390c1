"""The allow-list of tensors that kernels may read as they are. Nothing here runs a torch op.

A tensor with no memory (meta, ZeroTensor, freed by FSDP) still has an address: that of its
offset from null. One with no storage at all (sparse, MKL-DNN, functorch) raises when asked.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from amp_guard.hooks.compat import PLAIN_TYPES, is_dtensor, local_parts
from amp_guard_kernels.batch import Batch, describe
from amp_guard_kernels.formats import CODES

WIDEST_ELEMENT = max(dtype.itemsize for dtype in CODES)
# No offset from null comes near this, and most real addresses lie above it.
_BEYOND_ANY_OFFSET = 1 << 44


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements are simply the memory at `data_ptr()`. May say no to be safe."""
    try:
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.is_contiguous()
            and tensor.data_ptr() > tensor.storage_offset() * WIDEST_ELEMENT
            and not tensor.is_neg()
            and not tensor.is_nested
        )
    except RuntimeError:
        return False


def have_memory(tensors: Sequence[Tensor], addresses: list[int], numels: list[int]) -> bool:
    """Whether each tensor that has elements has memory. May say no to be safe."""
    lowest = min(addresses) or min(compress(addresses, numels), default=_BEYOND_ANY_OFFSET)
    if lowest >= _BEYOND_ANY_OFFSET:
        return True
    offsets = list(map(Tensor.storage_offset, tensors))
    return lowest > max(offsets) * WIDEST_ELEMENT or all(
        address > offset * WIDEST_ELEMENT or not numel
        for address, offset, numel in zip(addresses, offsets, numels, strict=True)
    )


def of_plain_type(tensors: list[Any]) -> list[Tensor] | None:
    """The tensors, with a DTensor's local part in its place; None if any is of another class."""
    if PLAIN_TYPES.issuperset(map(type, tensors)):
        return tensors
    one_of_each = dict(zip(map(type, tensors), tensors, strict=True))
    if not all(kind in PLAIN_TYPES or is_dtensor(one) for kind, one in one_of_each.items()):
        return None
    parts = local_parts(tensors)
    return parts if PLAIN_TYPES.issuperset(map(type, parts)) else None


def plain_batch(given: list[Any], *, signed: bool) -> Batch | None:
    """The tensors as a batch, or None if any needs unwrapping. `signed`: whether signs matter."""
    if not (tensors := of_plain_type(given)):
        return None
    try:
        batch = describe(tensors)
    except (RuntimeError, KeyError):
        return None
    if signed and any(map(Tensor.is_neg, tensors)):
        return None
    if not have_memory(tensors, batch.addresses, batch.numels):
        return None
    if not (all(batch.contiguous) and all(batch.numels)):
        for tensor, contiguous in zip(tensors, batch.contiguous, strict=True):
            if tensor.is_meta or (not contiguous and (tensor.is_nested or 0 in tensor.stride())):
                return None
    return batch
