"""Batches and optimizer state as JSON data beside named tensors, and back. No class is imported."""

import collections
import copy
import dataclasses
import enum
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DEEPEST = 16
_COLLECTIONS = {"tuple": tuple, "set": set}


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """Stands where a batch held something that is not data, such as an open file."""

    type: str


def pack(value: Any, name: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    """JSON data for `value`. Its tensors go in `tensors`, under names that start with `name`."""

    def inner(key: object, item: Any) -> Any:
        return pack(item, f"{name}/{key}", tensors, depth + 1)

    def stored(tensor: Tensor) -> str:
        key = f"{name} #{len(tensors)}" if name in tensors else name
        tensors[key] = tensor
        return key

    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biufc":
            array = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            return {"array" if isinstance(value, np.ndarray) else "number": stored(array)}
        if value.dtype.kind == "U" and isinstance(value, np.ndarray):
            return {"strings": value.tolist()}
        return inner("items", value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": stored(value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, os.PathLike):
        return {"path": os.fsdecode(value)}
    if depth < _DEEPEST:
        if isinstance(value, Mapping):
            return {"dict": [[inner("key", key), inner(key, item)] for key, item in value.items()]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            names = value._fields
            return {"namedtuple": dict(zip(names, map(inner, names, value), strict=True))}
        if isinstance(value, list | tuple | set):
            items = [inner(index, item) for index, item in enumerate(value)]
            tag = next((tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)
            return items if tag is None else {tag: items}
        if fields := _fields(value):
            return {"object": {key: inner(key, item) for key, item in fields.items()}}
    return {"not_saved": type(value).__name__}


def unpack(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack`. Any mapping comes back as a dict, and any object as a namespace."""
    if isinstance(data, list):
        return [unpack(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, held),) = data.items()
    match tag:
        case "tensor":
            return tensors[held].clone()
        case "array":
            return tensors[held].clone().numpy()
        case "number":
            return tensors[held].numpy()[()]
        case "strings":
            return np.array(held, str)
        case "bytes":
            return bytes.fromhex(held)
        case "path":
            return Path(held)
        case "dict":
            return dict(unpack(held, tensors))
        case "tuple" | "set":
            return _COLLECTIONS[tag](unpack(held, tensors))
        case "namedtuple":
            kind: Any = collections.namedtuple("Batch", list(held), rename=True)  # type: ignore[misc]
            return kind(*unpack(list(held.values()), tensors))
        case "object":
            return SimpleNamespace(**{key: unpack(item, tensors) for key, item in held.items()})
    return NotSaved(str(held))


def resembles(saved: Any, live: Any) -> bool:
    """Whether two batches could be from one loader: the same keys, and tensors of the same rank."""
    if isinstance(saved, Tensor):
        return isinstance(live, Tensor) and live.dim() == saved.dim()
    if isinstance(saved, SimpleNamespace):
        return bool(vars(saved).keys() & _fields(live).keys())
    if isinstance(saved, dict):
        shared = saved.keys() & live.keys() if isinstance(live, Mapping) else ()
        return bool(shared) and all(resembles(saved[key], live[key]) for key in shared)
    if isinstance(saved, list | tuple):
        return isinstance(live, list | tuple) and all(map(resembles, saved, live))
    return True


def shaped_like(saved: Any, live: Any) -> Any:
    """The values of an unpacked batch, in the classes and on the devices of a live one."""
    if isinstance(saved, NotSaved) or (saved is None and isinstance(live, Tensor)):
        return live
    if isinstance(saved, Tensor):
        return saved.to(live.device) if isinstance(live, Tensor) else saved
    if isinstance(saved, SimpleNamespace) and (fields := _fields(live)):
        twin = copy.copy(live)
        for key, item in vars(saved).items():
            if key in fields or not hasattr(type(live), key):
                object.__setattr__(twin, key, shaped_like(item, fields.get(key)))
        return twin
    if isinstance(saved, dict) and isinstance(live, Mapping):
        items = {key: shaped_like(item, live.get(key)) for key, item in saved.items()}
        if not isinstance(live, collections.abc.MutableMapping):
            return items
        twin = copy.copy(live)
        for key in live.keys() - items.keys():
            del twin[key]
        for key, item in items.items():
            twin[key] = item
        return twin
    if isinstance(saved, list | tuple) and isinstance(live, list | tuple) and live:
        # A list may have an item for each row, and the live batch may have fewer rows.
        parts = [shaped_like(item, live[min(n, len(live) - 1)]) for n, item in enumerate(saved)]
        if hasattr(live, "_fields"):
            return tuple.__new__(type(live), parts)  # type: ignore[type-var]
        return parts if isinstance(saved, list) else tuple(parts)
    return saved


def not_saved_in(data: Any) -> set[str]:
    """The types that `pack` had to leave out of `data`."""
    if isinstance(data, dict) and isinstance(data.get("not_saved"), str):
        return {data["not_saved"]}
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return set().union(*map(not_saved_in, items))


def _fields(value: Any) -> dict[str, Any]:
    """Those of an object that only holds data. A batch may also refer to its tokenizer or model."""
    if callable(value) or isinstance(value, enum.Enum | Tensor | torch.utils.data.Dataset):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))
