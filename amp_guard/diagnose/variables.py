"""Looks through the user's variables, after a failure. It runs no code of the objects it meets."""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

from amp_guard.hooks import call_sites, compat

_DEPTH, _WIDEST, _MOST_VALUES = 3, 256, 50_000


def find(is_it: Callable[[object], bool], first: Mapping[str, Any]) -> str | None:
    """The shortest expression for such a value, among `first` and the running functions' names."""
    frames, frame = [], inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if call_sites.is_users(frame.f_code.co_filename):
            frames.append(frame)
    scopes = [first, *map(compat.locals_of, frames), *(frame.f_globals for frame in frames[:1])]
    names = (each for scope in scopes for each in scope.items())
    return next((name for name, value in reachable(names, _DEPTH) if is_it(value)), None)


def in_frames(frames: Iterable[FrameType]) -> Iterator[Any]:
    """The frames' locals, and what those hold."""
    names = (each for frame in frames for each in compat.locals_of(frame).items())
    return (value for _, value in reachable(names, 1))


def reachable(names: Iterable[tuple[str, Any]], depth: int) -> Iterator[tuple[str, Any]]:
    """Breadth first, through containers and attributes."""
    queue = deque((name, value, depth) for name, value in names if not name.startswith("__"))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_VALUES:
        name, value, left = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            parts = islice(_parts(value), _WIDEST) if left else ()
            queue += ((name + suffix, part, left - 1) for suffix, part in parts)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    for container in (list, tuple, deque):
        if issubclass(kind, container):
            return ((f"[{n}]", item) for n, item in enumerate(container.__iter__(value)))
    if issubclass(kind, dict):
        keys = ((repr(k) if type(k) in (str, int) else "...", v) for k, v in dict.items(value))
        return ((f"[{key}]", item) for key, item in keys)
    if issubclass(kind, Tensor | nn.Module | ModuleType | type):
        return ()
    attributes = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return ((f".{key}", item) for key, item in attributes.items())
