"""The allow-list of tensors that kernels may read as they are. Nothing here runs a torch op.

A tensor with no memory (meta, ZeroTensor, freed by FSDP) still has an address: that of its
offset from null. One with no storage at all (sparse, MKL-DNN, functorch) raises when asked.
"""

from typing import Any

from torch import Tensor

from amp_guard.hooks.compat import PLAIN_TYPES, is_dtensor, local
from amp_guard_kernels.batch import Batch, describe
from amp_guard_kernels.formats import CODES

WIDEST_ELEMENT = max(dtype.itemsize for dtype in CODES)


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


def plain_batch(tensors: list[Any], *, signed: bool) -> Batch | None:
    """The tensors as a batch, or None if any needs unwrapping. `signed`: whether signs matter."""
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        tensors = [local(t) if is_dtensor(t) else t for t in tensors]
        if not PLAIN_TYPES.issuperset(map(type, tensors)):
            return None
    try:
        batch = describe(tensors)
        offsets = list(map(Tensor.storage_offset, tensors))
    except (RuntimeError, KeyError):
        return None
    if not tensors or (signed and any(map(Tensor.is_neg, tensors))):
        return None
    if min(batch.addresses) <= max(offsets) * WIDEST_ELEMENT or not all(batch.contiguous):
        columns = zip(tensors, batch.addresses, offsets, batch.contiguous, strict=True)
        for tensor, address, offset, contiguous in columns:
            if address <= offset * WIDEST_ELEMENT and (tensor.numel() or tensor.is_meta):
                return None
            if not contiguous and (tensor.is_nested or 0 in tensor.stride()):
                return None
    return batch
