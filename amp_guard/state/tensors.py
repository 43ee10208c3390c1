"""Writes old values back into tensors, and logs writes so that they can be undone."""

from typing import Any

import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hidden


def is_copyable(value: object) -> bool:
    """Return whether it is a dense tensor with values of its own, which `overwrite` can write."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
        and (value.is_contiguous() or not _is_expanded(value))
        and compat.has_memory(value)
    )


def _is_expanded(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Put values back, without telling a graph that saved `tensor` that it was written."""
    with torch.inference_mode():
        compat.local(tensor).data.copy_(compat.local(values))


class WriteLog(compat.TorchDispatchMode):
    """Copies each tensor before its first write, unless an op has made it since the log began.

    As a mode it sees the writes that ops declare. Another mode can call its methods instead.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.made: set[compat.StorageKey | None] = set()
        self._saved: dict[object, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, compat.schema(op)
        for index, each in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if each.alias_info and each.alias_info.is_write:
                for tensor in _tensors(args[index] if index < len(args) else kwargs.get(each.name)):
                    self.protect(tensor)
        result = op(*args, **kwargs)
        self.note_results([*args, *kwargs.values()], result)
        return result

    def note_results(self, arguments: Any, result: Any) -> None:
        given = set(map(compat.storage_key, _tensors(arguments)))
        self.made.update(set(map(compat.storage_key, _tensors(result))) - given)

    def protect(self, tensor: Tensor) -> None:
        """Save the values of a tensor that is about to be written."""
        key = compat.storage_key(tensor)
        if key in self.made:
            return
        with hidden():
            values = compat.local(tensor).detach()
            if is_copyable(values):
                region = key, values.storage_offset(), values.shape, values.stride()
                if region not in self._saved:
                    self._saved[region] = values, values.clone()

    def undo(self) -> None:
        for tensor, values in reversed(self._saved.values()):
            # FSDP frees its gathered parameters again.
            if tensor.untyped_storage().nbytes():
                overwrite(tensor, values)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
