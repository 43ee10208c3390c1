"""What a model's call depends on besides its arguments, weights and buffers.

That is its generators, its modules' plain attributes and the globals that its code reads, which may
change between two calls. To take all at every call would cost too much, so it is watched at times.
"""

import dataclasses
import functools
import sys
import weakref
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from itertools import chain, compress, filterfalse, repeat
from operator import call, ne
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, dtype, is_grad_enabled, nn

from amp_guard.hooks.call_sites import is_users_class, is_users_namespace
from amp_guard.hooks.model_tree import LARGEST_ATTRIBUTE, own_attributes, walk
from amp_guard.state.generators import RandomState, has_drawn_on_host, is_generator
from amp_guard.state.reach import attributes_of, globals_of, is_users_function, reachable
from amp_guard.trace.nested import fields_of

_SCALARS = frozenset({bool, int, float, str, type(None), dtype})
_CONTAINERS = frozenset({list, set, dict})
_MOST_ITEMS = 256
"""Of a container or a configuration that is copied."""
_FIRST_CALLS = frozenset([*range(16), *range(18, 61, 7)])
"""The numbers of the early calls that are watched."""
_CALLS_BETWEEN_WATCHES = 61
"""A prime, so that each of a step's several calls has its turn."""
_WATCHES_BETWEEN_ASKING = 7
"""Under `no_grad`, where calls are short. To ask Python's and NumPy's generators takes 160 µs."""
_WATCHES_BETWEEN_SEARCHES = 16
_FEW_PLACES = 64
"""So many attributes are taken at every call, whether or not they were seen to change."""
_MOST_GENERATORS = 16
_NOT_KEPT = object()
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodType, functools.partial

Holder = nn.Module | ModuleType
"""A Python module's attributes are its globals."""


class Contents(NamedTuple):
    """What a container or a configuration held. The loop may edit either in place."""

    owner: Any
    container: Any
    """The owner itself, or its `__dict__`."""
    copy: Any


class Attributes(NamedTuple):
    """The values that some attributes of a model's modules had as a call began."""

    modules: list[weakref.ref[Holder]]
    names: list[str]
    values: list[Any]

    def items(self) -> Iterator[tuple[Holder, str, Any]]:
        for reference, name, value in zip(*self, strict=True):
            if value is not _NOT_KEPT and (module := reference()) is not None:
                yield module, name, value


class CallStatePlan:
    """Owns what has been learnt of one model's calls. It holds the model's modules weakly.

    A generator or an attribute that comes into use in mid-run is noticed only at a later watch.
    """

    def __init__(self) -> None:
        self.is_watching = False
        """The running call is watched, so `end_watch` is due."""
        self._calls = 0
        self._generators: list[Any] = []
        self._draws_on_host = False
        self._places: list[tuple[weakref.ref[Holder], str]] = []
        self._last_values: list[Any] = []
        self._changing: set[tuple[weakref.ref[Holder], str]] = set()
        self._modules: list[weakref.ref[Holder]] = []
        self._names: list[str] = []
        """These two are of the places that are taken at every call."""

    def capture(self, model: nn.Module, given: list[Any]) -> tuple[RandomState, Attributes]:
        """Call before the model runs. `given` are its arguments that are not tensors."""
        calls, self._calls = self._calls, self._calls + 1
        if calls in _FIRST_CALLS or not calls % _CALLS_BETWEEN_WATCHES:
            if calls < 2 or not calls % (_CALLS_BETWEEN_WATCHES * _WATCHES_BETWEEN_SEARCHES):
                self._search(model, given)
            self._compare(model)
            is_due = calls in _FIRST_CALLS or not calls % _WATCHES_BETWEEN_ASKING
            self.is_watching = not self._draws_on_host and (is_due or is_grad_enabled())
        host = self.is_watching or self._draws_on_host
        values = list(map(getattr, map(call, self._modules), self._names, repeat(_NOT_KEPT)))
        if not _SCALARS.issuperset(map(type, values)):
            values = list(map(_kept, values))
        attributes = tuple.__new__(Attributes, (self._modules, self._names, values))
        own = *self._generators, *filter(is_generator, given)
        return RandomState.capture(*own, host=host), attributes

    def end_watch(self, before: RandomState | None) -> None:
        self.is_watching = False
        if before is not None and before.host is not None:
            self._draws_on_host = has_drawn_on_host(before.host)

    def _search(self, model: nn.Module, given: list[Any]) -> None:
        found = list(reachable([model, *filterfalse(is_generator, given)], {}))
        self._generators = list(filter(is_generator, found))[:_MOST_GENERATORS]
        places: list[tuple[weakref.ref[Holder], str]] = [
            (weakref.ref(module), name)
            for module in walk(model)
            for name in ("training", *own_attributes(module))
            if _is_place(module, name, vars(module).get(name, _NOT_KEPT))
        ]
        places += dict.fromkeys(_scalar_globals(filter(is_users_function, found)))
        if places != self._places:
            self._places, self._last_values = places, []
            self._changing.intersection_update(places)
            self._choose(model)

    def _compare(self, model: nn.Module) -> None:
        """Find the attributes that differ from the last watch."""
        if len(self._places) <= _FEW_PLACES:
            return
        references, names = zip(*self._places, strict=True)
        values = list(map(getattr, map(call, references), names, repeat(None)))
        # A mode that follows the model's own is replayed with that.
        values = [
            (value == model.training if name == "training" else value)
            if type(value) in _SCALARS
            else _summary(value)
            for name, value in zip(names, values, strict=True)
        ]
        changed = set(compress(self._places, map(ne, values, self._last_values)))
        self._last_values = values
        if not changed <= self._changing:
            self._changing |= changed
            self._choose(model)

    def _choose(self, model: nn.Module) -> None:
        is_small = len(self._places) <= _FEW_PLACES
        own = {name for name, value in vars(model).items() if _container_of(value) is None}
        chosen = [
            place
            for place in self._places
            if is_small or place in self._changing or (place[0]() is model and place[1] in own)
        ]
        self._modules, self._names = [each[0] for each in chosen], [each[1] for each in chosen]


def _scalar_globals(functions: Iterable[FunctionType]) -> Iterator[tuple[weakref.ref[Holder], str]]:
    for space, variables in chain.from_iterable(map(globals_of, functions)):
        module = sys.modules.get(space.get("__name__", ""))
        if module is not None and vars(module) is space and is_users_namespace(space):
            scalars = (name for name, value in variables.items() if type(value) in _SCALARS)
            yield from zip(repeat(weakref.ref(module)), scalars)


def _is_place(module: nn.Module, name: str, value: object) -> bool:
    if type(value) in _FUNCTIONS:
        # One that stands in for a method is a wrapper's, such as that of `keep_float32`.
        return not hasattr(type(module), name)
    # The tuples and lists of torch's own layers are their sizes.
    is_size = type(value) in (tuple, list) and type(module).__module__.startswith("torch.nn.")
    return not is_size and _kept(value) is not _NOT_KEPT


def _kept(value: Any) -> Any:
    """Return the value, its `Contents`, or `_NOT_KEPT`."""
    kind = type(value)
    if kind is Tensor:
        is_small = not value.requires_grad and value.numel() <= LARGEST_ATTRIBUTE
        return value if is_small else _NOT_KEPT
    is_constant = kind in _SCALARS or kind in _FUNCTIONS or issubclass(kind, Enum)
    if is_constant or (kind is tuple and _are_scalars(value)):
        return value
    container = _container_of(value)
    return _NOT_KEPT if container is None else Contents(value, container, container.copy())


def _container_of(value: Any) -> Any:
    """Return a short container of scalars, or the `__dict__` of a configuration; else None."""
    kind = type(value)
    if kind in _CONTAINERS:
        return value if _are_scalars(value.values() if kind is dict else value) else None
    if (
        kind in (SimpleNamespace, Namespace)
        or dataclasses.is_dataclass(kind)
        or is_users_class(kind)
    ):
        fields = attributes_of(value)
        if len(fields) <= _MOST_ITEMS and not (callable(value) or _holds_tensor(fields)):
            return fields
    return None


def _holds_tensor(value: Any, depth: int = 3) -> bool:
    """Return whether a tensor lies near. A long container, such as a vocabulary, is not read."""
    if isinstance(value, Tensor):
        return True
    held = value if isinstance(value, dict | list | tuple) else fields_of(value) or ()
    items = held.values() if isinstance(held, dict) else held
    if not depth or len(items) > _MOST_ITEMS:
        return False
    return any(_holds_tensor(item, depth - 1) for item in items if type(item) not in _SCALARS)


def _are_scalars(items: Collection[Any]) -> bool:
    return len(items) <= _MOST_ITEMS and _SCALARS.issuperset(map(type, items))


def _summary(value: Any) -> object:
    """Return what differs if the attribute has been assigned, or edited in place."""
    if (container := _container_of(value)) is None:
        return id(value)
    items = container.values() if type(container) is dict else container
    return [item for item in items if type(item) in _SCALARS]
