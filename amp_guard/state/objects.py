"""Saves the Python objects that modules, hooks and functions can reach, and puts them back."""

import contextlib
import functools
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import is_users_class
from amp_guard.hooks.hiding import hidden
from amp_guard.state import reach
from amp_guard.state.generators import is_generator, set_state, state_of
from amp_guard.state.reach import CONTAINERS, attributes_of, contents
from amp_guard.state.tensors import is_copyable, overwrite

_LARGEST_ARRAY, _ALL_ARRAYS = 2**24, 2**28
"""Bytes. A larger array is likely to be a data set."""
_NEAR = 4
"""References followed from a running function: itself, an object, its attribute, and an item."""
_ABSENT = object()


class SavedObjects:
    """Holds what the objects were when they were added. Restoring writes only what has changed.

    It looks into modules, containers, arrays, generators, and the user's own functions and
    objects. A library's objects, which its threads may be using, wait for `add_foreign`.
    Tensors keep their memory and lose their gradients; their values are left to a `WriteLog`.
    """

    def __init__(self) -> None:
        self._foreign: dict[int, object] = {}
        self._undos: list[Callable[[], object]] = []
        self._seen: reach.Seen = {}
        self._array_bytes = 0
        self.functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        """The user's functions that have been saved."""
        self.used: list[object] = []
        """What `add_used` was given. The next run of the same code can start from these."""

    def add(self, roots: Iterable[object], depth: int = reach.DEPTH) -> None:
        for value in reach.reachable(roots, self._seen, depth):
            self._save(value)

    def add_foreign(self, value: object) -> None:
        """Save a library's object whose method the user's code is calling, if it was reached."""
        attributes = attributes_of(self._foreign.pop(id(value), None))
        if not any(
            type(each).__module__ in ("_thread", "threading") for each in attributes.values()
        ):
            self.add([attributes], depth=2)

    def add_entry(self, table: dict[str, Any], name: str) -> None:
        """Save one variable of a namespace that is not saved whole."""
        self._later(table.__setitem__, name, table[name])

    def covers(self, value: object) -> bool:
        """Return whether it has been saved, with what a function that is given it may change."""
        return reach.depth_of(value, self._seen) >= _NEAR

    def add_used(self, used: Sequence[object]) -> None:
        """Save objects that the running code is about to use."""
        self.used += used
        self.add(used, _NEAR)

    def restore(self) -> None:
        while self._undos:
            self._undos.pop()()

    def _later(self, undo: Callable[..., object], *args: Any) -> None:
        self._undos.append(functools.partial(undo, *args))

    def _save(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._save_tensor(value)
        elif issubclass(kind, CONTAINERS):
            self._later(refill, value, contents(value))
        elif is_generator(value):
            self._later(set_state, value, state_of(value))
        elif kind is np.ndarray:
            room = min(_LARGEST_ARRAY, _ALL_ARRAYS - self._array_bytes)
            if value.flags.writeable and value.nbytes <= room:
                self._array_bytes += value.nbytes
                self._later(_refill_array, value, value.copy())
        elif kind in (array, bytearray) and len(value) <= _LARGEST_ARRAY:
            self._later(_refill_bytes, value, value[:])
        elif kind is ContextVar:
            with contextlib.suppress(LookupError):  # It has neither a value nor a default.
                self._later(value.reset, value.set(value.get()))
        elif reach.is_users_function(value):
            self.functions[value.__code__].append(value)
            self._save_variables(value)
        elif issubclass(kind, type):
            if is_users_class(value):
                self._later(_refill_class, value, dict(vars(value)))
        elif reach.is_own_object(value):
            self._later(refill, attributes_of(value), contents(attributes_of(value)))
            for slot, held in reach.slots_of(value).items():
                self._later(slot.__set__, value, held)
        elif kind not in (ModuleType, FunctionType):
            self._foreign[id(value)] = value

    def _save_tensor(self, tensor: Tensor) -> None:
        with hidden():
            if type(tensor) in compat.PLAIN_TYPES and is_copyable(data := tensor.data):
                self._later(_point_back, tensor, data)
            if tensor.is_leaf and tensor.requires_grad:
                self._later(setattr, tensor, "grad", tensor.grad)
                self._later(tensor.requires_grad_)
                tensor.grad = None

    def _save_variables(self, function: Any) -> None:
        for place, value in reach.cells_of(function).items():
            self._later(setattr, function.__closure__[place], "cell_contents", value)
        for space, variables in reach.globals_of(function):
            self._later(space.update, variables)


class OptimizerCopy:
    """Copies the containers and tensors that parameters and optimizers lead to, on their device."""

    def __init__(self, *roots: object) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        waiting: list[Any] = list(roots)
        seen = set()
        while waiting:
            if id(value := waiting.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self._tensors.append((value, value.detach().clone()))
            elif isinstance(value, Optimizer):
                waiting.append(vars(value))
            elif isinstance(value, CONTAINERS):
                self._containers.append((value, contents(value)))
                waiting += value.values() if isinstance(value, dict) else value
            elif type(value) is tuple:
                waiting += value

    def restore(self) -> None:
        for container, items in self._containers:
            refill(container, items)
        for tensor, values in self._tensors:
            if tensor.shape == values.shape:
                overwrite(tensor, values)
            else:
                tensor.data = values


def refill(container: Any, items: list[Any]) -> None:
    """Give a container the items that `contents` returned."""
    now, base = contents(container), reach.builtin_base(container)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    base.clear(container)
    if base in (OrderedDict, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _refill_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


def _refill_array(target: Any, values: Any) -> None:
    if target.shape == values.shape and target.tobytes() != values.tobytes():
        target[...] = values


def _refill_bytes(target: Any, values: Any) -> None:
    if bytes(target) != bytes(values):
        target[:] = values


def _point_back(tensor: Tensor, data: Tensor) -> None:
    """Undo an assignment to `.data`, unless the old memory has been freed, as FSDP does."""
    with hidden():
        moved = compat.storage_key(tensor) != compat.storage_key(data) or not tensor.is_set_to(data)
        if moved and compat.has_memory(data):
            tensor.data = data
