"""Finds the objects that modules, hooks and functions can reach. It runs none of their code.

A function's code is asked only for its names, to find more to put back. No verdict rests on that.
"""

import functools
import gc
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import is_users, is_users_class, is_users_namespace
from amp_guard.hooks.model_tree import walk

CONTAINERS = dict, list, set, deque
DEPTH = 6
"""References followed from a module. A hook's list is three away: table, function, list."""
_PLAIN_OBJECTS = nn.Module, SimpleNamespace, threading.local
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_ITEMS = 256
"""Of a container whose items are followed."""


Seen = dict[int, tuple[object, int]]
"""By id, each object that has been found, and how many references were followed from there."""


def reachable(roots: Iterable[object], seen: Seen, depth: int = DEPTH) -> Iterator[Any]:
    """Yield each object that is not in `seen`, and add it there.

    It looks into modules, containers, and the user's own functions, classes and objects. A
    library's object is yielded and not looked into.
    """
    level: list[Any] = list(roots)
    for left in range(depth, 0, -1):
        # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
        new = [each for each in level if type(each) not in _ATOMS and depth_of(each, seen) < left]
        level = []
        for each in new:
            for value in walk(each) if issubclass(type(each), nn.Module) else [each]:
                if (before := depth_of(value, seen)) < left:
                    seen[id(value)] = value, left
                    level += _referents(value)
                    if not before:
                        yield value


def depth_of(value: object, seen: Seen) -> int:
    return seen[id(value)][1] if id(value) in seen else 0


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        items = contents(value)[1::2] if issubclass(kind, dict) else contents(value)
        own = [attributes_of(value)] if is_users_class(kind) else []
        return own + items if len(items) <= _MOST_ITEMS else own
    if issubclass(kind, Tensor):
        with compat.no_torch_function():
            return compat.gradient_hooks(value)
    if issubclass(kind, tuple):
        return list(value[:_MOST_ITEMS])
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if issubclass(kind, BuiltinMethodType | MethodWrapperType):
        return [value.__self__]
    if kind is np.random.Generator:
        return [value.bit_generator.seed_seq]
    if kind is ContextVar:
        return [value.get(None)]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if is_users_function(value):
        named = (each for _, variables in globals_of(value) for each in variables.values())
        return [*cells_of(value).values(), *named, *(value.__defaults__ or ()), vars(value)]
    if issubclass(kind, type):
        return [*value.__bases__, *vars(value).values()] if is_users_class(value) else []
    if is_own_object(value):
        return [kind, *attributes_of(value).values(), *slots_of(value).values()]
    return []


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users(value.__code__.co_filename)


def is_own_object(value: object) -> bool:
    return issubclass(type(value), _PLAIN_OBJECTS) or is_users_class(type(value))


def attributes_of(value: object) -> dict[str, Any]:
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")  # type: ignore[arg-type]
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def slots_of(value: object) -> dict[Any, Any]:
    """Return the values of the filled `__slots__`, by their descriptors."""
    classes = filter(is_users_class, type(value).__mro__)
    slots = (each for kind in classes for each in vars(kind).values())
    return {
        slot: slot.__get__(value)
        for slot in slots
        if type(slot) is MemberDescriptorType and hasattr(value, slot.__name__)
    }


def cells_of(function: FunctionType) -> dict[int, Any]:
    """Return the contents of the closure's filled cells, by their places."""
    cells = enumerate(function.__closure__ or ())
    return {place: cell.cell_contents for place, cell in cells if cell != CellType()}


def globals_of(function: FunctionType) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Return each of the user's namespaces that the function uses, with the variables it names."""
    names, spaces = _names_in(function.__code__), [function.__globals__]
    for value in (*cells_of(function).values(), *map(function.__globals__.get, names)):
        if type(value) is ModuleType and is_users_namespace(vars(value)):
            spaces.append(vars(value))
    return [(space, {name: space[name] for name in names if name in space}) for space in spaces]


def named_by(frame: FrameType) -> list[Any]:
    """Return the objects from outside a running call that its code names."""
    code, variables = frame.f_code, frame.f_locals
    found = [*map(variables.get, code.co_freevars), *map(frame.f_globals.get, code.co_names)]
    for holder in (*variables.values(), *found):
        if not issubclass(type(holder), type):
            found += map(attributes_of(holder).get, code.co_names)
    return found


def builtin_base(container: Any) -> Any:
    """Return the built-in class, whose methods a subclass cannot have changed."""
    return next(kind for kind in (OrderedDict, *CONTAINERS) if issubclass(type(container), kind))


def contents(container: Any) -> list[Any]:
    """Return the items. Those of a dict are its keys and values in turn."""
    base = builtin_base(container)
    if base in (OrderedDict, dict):
        return [each for item in list(base.items(container)) for each in item]
    return list(base.__iter__(container))


def defined_in(code: CodeType) -> list[CodeType]:
    """Return the code of the functions and comprehensions that `code` makes as it runs."""
    return [each for each in code.co_consts if type(each) is CodeType]


def functions_of(frame: FrameType) -> list[FunctionType]:
    """Return the functions that a frame may be running. It takes a search of the heap."""
    if found := [each for each in gc.get_referrers(frame.f_code) if type(each) is FunctionType]:
        return found
    # After `gc.freeze()` the search finds nothing, and a copy leads to the same objects.
    cells = tuple(map(CellType, map(frame.f_locals.get, frame.f_code.co_freevars)))
    return [FunctionType(frame.f_code, frame.f_globals, closure=cells)]


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in defined_in(code) for name in _names_in(each))]
