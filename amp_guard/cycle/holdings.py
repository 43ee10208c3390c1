"""A model's buffers as they were before the step: for replay, and for dropping the step."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.hooks.model_tree import walk
from amp_guard.replay.player import OldBuffer
from amp_guard.replay.state import is_copyable, overwrite

Place = tuple[dict[str, Any], str]
"""A module's `_buffers` or `_parameters`, and a name in it."""

_LEAST_BUDGET = 2**23
_BUDGET_SHARE = 0.02


class Holdings:
    """Covers what no optimizer updates: buffers, and parameters that need no gradient.

    The copies are kept from step to step, so that taking them allocates nothing.
    """

    def __init__(self) -> None:
        self.places: list[Place] = []
        self.old: list[OldBuffer] = []
        self.complete = True
        """Every buffer has a copy from before the step."""
        self._buffers = 0
        self._accumulating: tuple[int, ...] | None = None
        self._layout: list[object] | None = None
        self._batches: list[tuple[list[Place], list[torch.Tensor]]] = []

    def find(self, model: nn.Module) -> None:
        """List the places, without copies."""
        self._list(walk(model))
        self.old, self._batches, self._layout = [], [], None
        self.complete = not self._buffers

    def take(self, model: nn.Module, *, every_buffer: bool) -> None:
        accumulating, self._accumulating = self._accumulating, None
        if accumulating is not None and accumulating == _progress(model):
            return
        parts = walk(model)
        self._list(parts)
        if not self.places:
            self.old = []
            return
        tensors = [table[name] for table, name in self.places]
        layout = [every_buffer, *((t.shape, t.dtype, t.device) for t in tensors)]
        layout += [(id(table), name) for table, name in self.places]
        with measure.hidden(), torch.inference_mode(False), torch.no_grad():
            if layout != self._layout:
                self._plan(parts, tensors, every_buffer)
                self._layout = layout
            for places, copies in self._batches:
                torch._foreach_copy_(copies, [table[name] for table, name in places])

    def keep_while_accumulating(self, model: nn.Module) -> None:
        """A block ends before the update. If the next adds to these gradients, it is one step."""
        self._accumulating = _progress(model)

    def restore(self) -> None:
        for table, name, values in self.old:
            current = table.get(name)
            if current is None or (current.shape, current.dtype) != (values.shape, values.dtype):
                table[name] = values.clone()
            else:
                overwrite(current, values)

    def _list(self, parts: list[nn.Module]) -> None:
        self.places = [
            (part._buffers, name)
            for part in parts
            for name, buffer in part._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        self._buffers = len(self.places)
        self.places += [
            (part._parameters, name)
            for part in parts
            for name, parameter in part._parameters.items()
            if parameter is not None
            and not parameter.requires_grad
            and not nn.parameter.is_lazy(parameter)
        ]

    def _plan(
        self, parts: list[nn.Module], tensors: list[torch.Tensor], every_buffer: bool
    ) -> None:
        """Small tensors first: running statistics are small, and big tables seldom change."""
        weights = (p for part in parts for p in part._parameters.values() if p is not None)
        total = sum(_size(weight) for weight in weights if not nn.parameter.is_lazy(weight))
        budget = max(_LEAST_BUDGET, _BUDGET_SHARE * total)
        batches: dict[object, tuple[list[Place], list[torch.Tensor]]] = {}
        self.old, self.complete = [], True
        order = sorted(range(len(tensors)), key=lambda i: (i >= self._buffers, _size(tensors[i])))
        for index in order:
            tensor, is_buffer = tensors[index], index < self._buffers
            budget -= _size(tensor)
            wanted = budget >= 0 or (is_buffer and every_buffer)
            if wanted and is_copyable(tensor.detach() if type(tensor) is nn.Parameter else tensor):
                places, copies = batches.setdefault((tensor.device, tensor.dtype), ([], []))
                places.append(self.places[index])
                copies.append(torch.empty_like(tensor))
                self.old.append((*self.places[index], copies[-1]))
            elif is_buffer and type(tensor) is not torch.Tensor:
                self.complete = False
        self._batches = list(batches.values())


_holdings: WeakKeyDictionary[nn.Module, Holdings] = WeakKeyDictionary()


def holdings_of(model: nn.Module) -> Holdings:
    if model not in _holdings:
        _holdings[model] = Holdings()
    return _holdings[model]


def _progress(model: nn.Module) -> tuple[int, ...] | None:
    """Changes when the weights are updated or the gradients are cleared."""
    for parameter in model.parameters():
        if (gradient := parameter.grad) is not None:
            return id(gradient), compat.version(gradient), compat.version(parameter)
    return None


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
