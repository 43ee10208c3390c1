"""Float32 copies of a module's inputs and weights, for the length of one call."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.hooks.model_tree import buffer_table, parameter_table
from amp_guard.trace.nested import map_tensors

NARROW = (torch.float16, torch.bfloat16)


def widen(value: Any) -> Any:
    """Return `value` with float32 in the place of each narrow tensor and dtype in it."""
    return map_tensors(_widen, value, (Tensor, torch.dtype))


def _widen(value: Tensor | torch.dtype) -> Tensor | torch.dtype:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    return torch.float32 if value in NARROW else value


def wide_copy(tensor: Tensor) -> Tensor:
    """Return a detached copy, in float32 if the tensor is narrow."""
    return tensor.detach().to(widen(tensor.dtype), copy=True)


class Widening:
    """The float32 copies that one call computes on."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._swaps: list[tuple[Any, Any, Any, Any]] = []
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self._input_dtypes: list[torch.dtype] = []
        self._weight_dtypes: list[torch.dtype] = []

    def inputs(self, value: Any) -> Any:
        return _convert(value, self._widen_input, self._swaps)[0]

    def _widen_input(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            self._input_dtypes.append(tensor.dtype)
        if tensor.dtype not in NARROW:
            return tensor
        # Attention picks its path by `query is key`.
        for narrow, wide in self._copies:
            if narrow is tensor:
                return wide
        self._copies.append((tensor, tensor.float()))
        return self._copies[-1][1]

    def weights(self, module: nn.Module) -> None:
        for part in module.modules():
            for name, weight in list(parameter_table(part).items()):
                if weight is not None and weight.is_floating_point():
                    self._weight_dtypes.append(weight.dtype)
                    if weight.dtype in NARROW:
                        self._swap(parameter_table(part), name)
            for name, buffer in list(buffer_table(part).items()):
                if buffer is not None and buffer.dtype in NARROW:
                    wide = self._swap(buffer_table(part), name)
                    if part.training:
                        self._buffers.append((buffer, wide))

    @property
    def has_narrow_weights(self) -> bool:
        return any(dtype in NARROW for dtype in self._weight_dtypes)

    def _swap(self, table: dict[str, Any], name: str) -> Tensor:
        narrow = table[name]
        wide = table[name] = narrow.float()
        self._swaps.append((table, name, narrow, wide))
        return wide

    def output(self, value: Any) -> Any:
        """Cast back to the narrow dtype that the module would have returned by itself, if any."""
        dtype = self._output_dtype()
        if dtype is None:
            return value
        return _convert(value, lambda t: t.to(dtype) if t.dtype == torch.float32 else t, [])[0]

    def _output_dtype(self) -> torch.dtype | None:
        if self._weight_dtypes and not self.has_narrow_weights:
            return None
        narrow = [dtype for dtype in self._input_dtypes or self._weight_dtypes if dtype in NARROW]
        return narrow[0] if narrow else None

    def undo(self) -> None:
        for container, key, old, new in self._swaps:
            present = key in container if isinstance(container, dict) else key < len(container)
            if present and _same(container[key], new):
                container[key] = old
        # Running statistics were updated in the copy.
        for buffer, wide in self._buffers:
            buffer.data.copy_(wide.detach())


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_same(x, y) for x, y in zip(a, b, strict=True))
    return a is b


def _convert(value: Any, cast: Callable[[Tensor], Tensor], swaps: list[Any]) -> tuple[Any, bool]:
    """Cast the tensors in `value`, and say whether the result is another object.

    A module may write to a list or dict that it is handed, such as a cache. So those are changed
    in place, and each change is noted in `swaps`. Other containers are copied if they change.
    `torch.compile` must be able to trace this, and knows neither `list | dict` nor `is` on tuples.
    """
    if isinstance(value, Tensor):
        new = cast(value)
        return new, new.dtype != value.dtype
    if isinstance(value, tuple):
        results = [_convert(item, cast, swaps) for item in value]
        if not any(changed for _, changed in results):
            return value, False
        items = [item for item, _ in results]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
    copied = False
    if isinstance(value, (list, dict)):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            new, changed = _convert(old, cast, swaps)
            if changed:
                value[key] = new
                swaps.append((value, key, old, new))
    elif hasattr(type(value), "__dataclass_fields__"):
        for field in dataclasses.fields(value):
            new, changed = _convert(getattr(value, field.name, None), cast, swaps)
            if changed:
                value, copied = value if copied else _shallow_copy(value), True
                object.__setattr__(value, field.name, new)
    return value, copied


def _shallow_copy(record: Any) -> Any:
    """Older releases of `torch.compile` cannot trace `copy.copy`."""
    if not torch.compiler.is_compiling():
        return copy.copy(record)
    given = (field.name for field in dataclasses.fields(record) if field.init)
    return type(record)(**{name: getattr(record, name) for name in given})
