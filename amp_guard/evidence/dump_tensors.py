"""Which tensors go in a dump, and how those that safetensors cannot hold are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.hooks.tensor_parts import Unreadable, is_dtensor, leaves_of
from amp_guard.measure import hidden
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.names import dtype_name

MIB = 2**20

_INDICES = "::indices"
_DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
# The one-byte types that every supported safetensors knows. The others are stored as their bits.
_NATIVE_BYTES = (torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Saved:
    """A tensor whose values are in the dump."""

    dtype: str
    shape: tuple[int, ...]
    stored_as: str = "values"
    """`values`, `pairs` (complex), `bits` (as uint8) or `coo` (sparse, beside `name::indices`)."""
    note: str | None = None


@dataclass
class Selection:
    arrays: dict[str, Tensor] = field(default_factory=dict)
    """What safetensors writes: contiguous, on the CPU, and sharing no memory."""
    saved: dict[str, Saved] = field(default_factory=dict)
    omitted: dict[str, str] = field(default_factory=dict)
    """Why each of the other tensors is not there."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def add(self, other: "Selection") -> None:
        self.arrays |= other.arrays
        self.saved |= other.saved
        self.omitted |= other.omitted


class _NoRoom(Exception):
    """A tensor does not fit. The message gives both sizes."""


def select(tensors: Mapping[str, Tensor], room: float) -> Selection:
    """Copy the tensors, in order, that fit in `room` bytes. One that fails loses only itself."""
    if room == 0:
        return Selection(omitted=dict.fromkeys(tensors, "max_dump_mb is 0"))
    chosen = Selection()
    for name, tensor in tensors.items():
        try:
            name.encode()
            if name == "__metadata__" or name.endswith(_INDICES):
                raise Unreadable("a tensor whose name the file format reserves")
            with hidden():
                copy, note = _copy(tensor, room)
                arrays, stored_as = _to_arrays(name, copy)
                saved = Saved(dtype_name(copy.dtype), tuple(copy.shape), stored_as, note)
                room -= sum(array.nbytes for array in arrays.values())
        except _NoRoom as error:
            chosen.omitted[name] = str(error)
        except Unreadable as error:
            chosen.omitted[name] = f"it is {error}"
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            chosen.omitted[name] = f"it could not be copied ({reason})"
        else:
            chosen.arrays |= arrays
            chosen.saved[name] = saved
    return chosen


def stored_bytes(tensor: Tensor) -> int:
    """Return what `select` would take for a tensor, or 0 if it cannot read it."""
    try:
        with hidden():
            return sum(map(_stored_bytes, leaves_of(tensor)))
    except Unreadable:
        return 0


def restore(name: str, saved: Saved, arrays: Mapping[str, Tensor]) -> Tensor:
    """The inverse of `select`, for one tensor. Raises if the arrays are not what `saved` says."""
    tensor, dtype = arrays[name], _DTYPES[saved.dtype]
    if saved.stored_as == "bits":
        tensor = tensor.view(dtype)
    elif dtype.is_complex:
        tensor = torch.view_as_complex(tensor)
    if saved.stored_as == "coo":
        indices = arrays[name + _INDICES]
        tensor = torch.sparse_coo_tensor(indices, tensor, saved.shape, check_invariants=True)
    if tensor.dtype != dtype or tensor.shape != saved.shape:
        raise ValueError(f"it is {dtype_name(tensor.dtype)}{list(tensor.shape)}")
    return tensor


def _copy(tensor: Tensor, room: float) -> tuple[Tensor, str | None]:
    if tensor.is_quantized:
        _require(tensor.numel() * torch.float32.itemsize, room)
        return tensor.cpu().dequantize(), "dequantized"
    leaves = leaves_of(tensor)
    # Judged before anything is copied, so that no more than the cap ever leaves a device.
    _require(sum(_stored_bytes(leaf) for leaf in leaves), room)
    copies = [_copy_leaf(leaf) for leaf in leaves]
    if len(copies) == 1:
        return copies[0], "this rank's shard" if is_dtensor(tensor) else None
    joined = torch.cat([copy.flatten() for copy in copies])
    _require(joined.nbytes, room)  # parts of several dtypes were widened
    return joined, f"its {len(copies)} parts, flattened and joined"


def _require(size: int, room: float) -> None:
    if size > room:
        raise _NoRoom(f"it takes {size_text(size)}, and max_dump_mb left {size_text(room)}")


def _stored_bytes(leaf: Tensor) -> int:
    if leaf.layout is torch.strided:
        return leaf.numel() * leaf.itemsize
    index = torch.int64.itemsize
    if leaf.layout is torch.sparse_coo:
        indices, values = compat.coo_parts(leaf)
        return values.nbytes + indices.numel() * index
    return leaf.values().numel() * (leaf.itemsize + leaf.dim() * index)


def _copy_leaf(leaf: Tensor) -> Tensor:
    if leaf.layout is not torch.strided:
        return leaf.detach().cpu().to_sparse_coo()
    if compat.is_zero_tensor(leaf):
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")
    # A fresh buffer resolves views, expansion, lazy negation and conjugation, and sharing.
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())


def _to_arrays(name: str, copy: Tensor) -> tuple[dict[str, Tensor], str]:
    if copy.is_sparse:
        indices, values = (
            part.clone(memory_format=torch.contiguous_format) for part in compat.coo_parts(copy)
        )
        values = torch.view_as_real(values) if values.is_complex() else values
        return {name: values, name + _INDICES: indices}, "coo"
    if copy.is_complex():
        return {name: torch.view_as_real(copy)}, "pairs"
    if copy.itemsize == 1 and copy.dtype not in _NATIVE_BYTES:
        return {name: copy.view(torch.uint8)}, "bits"
    return {name: copy.contiguous()}, "values"


def size_text(count: float) -> str:
    return f"{count / MIB:,.1f} MiB" if count >= MIB else f"{count:,.0f} bytes"
