"""Puts back the Python objects that a model's forward methods and hooks can reach.

`preserved` knows a module's own attributes. A hook that fills a list, a meter or a private
generator lies further off, and a healthy run must not find them changed after an audit.
"""

import contextlib
import copy
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import nn

from amp_guard.hooks.call_sites import is_users
from amp_guard.hooks.model_tree import walk
from amp_guard.replay.state import CONTAINERS, refill

_TORCHS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DEPTH = 3
_MOST_ITEMS = 256
"""Of a container whose items are followed."""
_UNBOUND = object()


@contextlib.contextmanager
def user_state_kept(models: Iterable[nn.Module]) -> Iterator[None]:
    """Only what has changed is written, and only the user's own classes are looked into."""
    state = _UserState()
    for module in {part for model in models for part in walk(model)}:
        attributes = vars(module)
        hooks = (hook for name in _HOOKS for hook in attributes.get(name, {}).values())
        own = (value for name, value in attributes.items() if name not in _TORCHS)
        for value in inspect.getattr_static(type(module), "forward", None), *hooks, *own:
            state.save(value, _DEPTH)
    try:
        yield
    finally:
        for undo in state.undos:
            undo()


class _UserState:
    def __init__(self) -> None:
        self.undos: list[Callable[[], None]] = []
        self._seen: dict[int, object] = {}

    def save(self, value: Any, depth: int) -> None:
        if depth >= 0 and id(value) not in self._seen:
            self._seen[id(value)] = value
            for inner in self._save(value):
                self.save(inner, depth - 1)

    def _save(self, value: Any) -> list[Any]:
        """Returns what it leads to."""
        kind = type(value)
        if kind in CONTAINERS:
            contents = copy.copy(value)
            self.undos.append(functools.partial(_refill_if_changed, value, contents))
            items = contents.values() if isinstance(contents, dict) else contents
            return list(items) if len(contents) <= _MOST_ITEMS else []
        if kind is random.Random:
            self.undos.append(functools.partial(value.setstate, value.getstate()))
        elif kind is np.random.RandomState:
            self.undos.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif kind is np.random.Generator:
            bits = value.bit_generator
            self.undos.append(functools.partial(setattr, bits, "state", bits.state))
        elif kind is MethodType:
            return [value.__self__, value.__func__]
        elif kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        elif kind is FunctionType:
            return self._save_variables(value) if is_users(value.__code__.co_filename) else []
        elif _is_users_class(kind) and not issubclass(kind, nn.Module | type):
            return self._save(vars(value)) if kind.__dictoffset__ else []
        return []

    def _save_variables(self, function: FunctionType) -> list[Any]:
        cells, space = function.__closure__ or (), function.__globals__
        held = list(map(_contents, cells))
        named = {name: space[name] for name in function.__code__.co_names if name in space}

        def undo() -> None:
            for cell, value in zip(cells, held, strict=True):
                if value is not _UNBOUND and _contents(cell) is not value:
                    cell.cell_contents = value
            space.update({k: value for k, value in named.items() if space.get(k) is not value})

        self.undos.append(undo)
        return [*held, *named.values(), *(function.__defaults__ or ())]


def _is_users_class(kind: type) -> bool:
    """An installed library's objects, such as a logger's, may be in use by its own threads."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not isinstance(file, str):
        return kind.__module__ == "__main__"
    return is_users(file) and "-packages" not in file


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _refill_if_changed(container: Any, contents: Any) -> None:
    def items(of: Any) -> list[int]:
        return [*map(id, of), *map(id, of.values() if isinstance(of, dict) else ())]

    if items(container) != items(contents):
        refill(container, contents)
