"""Finds the tensors in what `torch.save` pickled, from the calls that would rebuild them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from amp_guard.checkpoints.inert_pickle import Inert
from amp_guard.checkpoints.stored import Record, Stored, View

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Long": torch.int64,
    "Int": torch.int32,
    "QInt32": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Bool": torch.bool,
}
_CONTAINERS = (Inert, dict, list, tuple, set, frozenset)
# Left out of names, so that a whole module's tensors are called as in its state_dict.
_UNNAMED = ("_modules", "_parameters", "_buffers", "_local_tensor")
# Lightning's callbacks start their best score at infinity, and that is no fault.
_BOOKKEEPING = ("callbacks.", "loops.")
_MOST_REPEATED_ELEMENTS = 2**30


def storage_dtype(kind: Inert) -> torch.dtype:
    """The storage classes that are not listed hold bytes."""
    return _STORAGES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), torch.uint8)


def tensors_in(root: Any, records: Mapping[str, Record], prefix: str = "") -> list[Stored]:
    """Every tensor with its dotted path. A pickle may nest deeply, and may hold itself."""
    lightning = isinstance(root, dict) and "pytorch-lightning_version" in root
    found, pending, seen = [], [(prefix, root)], set()
    while pending:
        name, value = pending.pop()
        if stored := _tensor(name or "tensor", value, records):
            if not (lightning and name.startswith(_BOOKKEEPING) and not stored.shape):
                found.append(stored)
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(list(_named_children(name, value)))
    return found


def shape_of(size: Any) -> tuple[int, ...]:
    """Return the counts in a tuple or a pickled `torch.Size`."""
    shape = tuple(size.args[0] if isinstance(size, Inert) else size)
    if not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("a tensor's size, stride or offset is not a count")
    return shape


def _named_children(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    for position, (key, child) in enumerate(_children(value)):
        if isinstance(child, _CONTAINERS):
            part = str(key) if isinstance(key, str | int | float) else str(position)
            yield ".".join(filter(None, (name, "" if part in _UNNAMED else part))), child


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return keys and children, with the key "" for a child that takes its parent's name."""
    if isinstance(value, dict):
        return value.items()
    if not isinstance(value, Inert):
        return enumerate(value)
    args, state = value.args, value.state
    if value.name == "collections.OrderedDict" and args:  # as Python 2 wrote it
        return args[0]
    if _function(value).startswith("_rebuild_from_type"):  # a subclass that wraps other tensors
        args, state = (), value.args[3]
    # A class with slots has two dicts of attributes.
    paired = isinstance(state, tuple) and all(isinstance(part, dict | None) for part in state)
    parts = [value.items, value.elements, *(state if paired else [state]), args]
    return [("", part) for part in parts if part]


def _function(value: Inert) -> str:
    module, _, name = value.name.rpartition(".")
    return (
        name if value.args and module in ("torch._utils", "torch._tensor", "torch.tensor") else ""
    )


def _tensor(name: str, value: Any, records: Mapping[str, Record]) -> Stored | None:
    if not isinstance(value, Inert):
        return None
    args = value.args
    match _function(value):
        case "_rebuild_tensor" | "_rebuild_tensor_v2":
            return _strided(name, records, *args[:4])
        case "_rebuild_tensor_v3":
            return _strided(name, records, *args[:4], args[6])
        case "_rebuild_from_type" | "_rebuild_from_type_v2":
            return _tensor(name, args[0](*args[2]), records)
        case (
            "_rebuild_parameter"
            | "_rebuild_parameter_with_state"
            | "_rebuild_nested_tensor"
            | "_rebuild_device_tensor_from_cpu_tensor"
        ):
            return _tensor(name, args[0], records)
        case "_rebuild_sparse_tensor":
            layout, parts = args
            values, size = parts[1:3] if layout.args == ("torch.sparse_coo",) else parts[2:4]
            stored = _tensor(name, values, records)
            return stored and replace(stored, shape=shape_of(size))
        case "_rebuild_qtensor":
            return Stored(name, None, shape_of(args[2]))
        case "_rebuild_meta_tensor_no_storage":
            return Stored(name, unreadable="a meta tensor, which has no values")
        case other if other.startswith("_rebuild") and other != "_rebuild_wrapper_subclass":
            return Stored(name, unreadable=f"saved in a way that the scan does not know ({other})")
    return None


def _strided(name: str, records: Mapping[str, Record], *args: Any) -> Stored:
    storage, offset, size, stride, *given_dtype = args
    if storage.name != "persistent":
        return Stored(name, unreadable="stored inside the pickle, not by torch.save")
    _, kind, key, _, _, *more = storage.args[0]
    dtype = _DTYPES.get(given_dtype[0].name) if given_dtype else storage_dtype(kind)
    if dtype is None:
        return Stored(name)
    if more and more[0]:  # before torch 1.0, a storage could be a slice of another
        offset += more[0][1]
    view = View(records[key], shape_of([offset])[0], shape_of(size), shape_of(stride))
    if view.numel and (view.start + view.span) * dtype.itemsize > view.record.size:
        return Stored(name, unreadable="larger than the storage that was saved for it")
    if view.numel > max(view.span, _MOST_REPEATED_ELEMENTS):
        return Stored(name, unreadable=f"a view that repeats its values to {view.numel:,} elements")
    return Stored(name, dtype, view.shape, (view,))
