"""Stops code just before it does something that `isolated` could not put back."""

import _csv
import contextlib
import io
import os
import queue
import socket
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from amp_guard.hooks.call_sites import is_users, is_users_namespace
from amp_guard.state.generators import is_generator
from amp_guard.state.isolation import Isolation
from amp_guard.state.objects import SavedObjects
from amp_guard.state.reach import defined_in, functions_of, named_by

_STREAMS = io.IOBase, _csv.Writer, socket.socket, queue.SimpleQueue
_QUEUES = queue.Queue.put.__code__, queue.Queue.get.__code__
_OPENS = open, os.open, os.write
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Irreversible(BaseException):
    """Says what the code was about to do. An `except Exception` in that code does not catch it."""


@contextlib.contextmanager
def stopping_at_effects(isolation: Isolation) -> Iterator[Callable[[], None]]:
    """Raise `Irreversible` before the code inside uses a file, a socket, a queue or an iterator.

    What a function of the user's can reach is saved as it begins, and a library's object when the
    code first calls its method. Writing to the terminal is let through. Nothing is seen inside a
    C extension, or while a profiler is running.

    Yields:
        A function that watches again after a stop has been caught.
    """
    objects, calls = isolation.objects, _Calls(isolation.objects)

    def watch(frame: FrameType, event: str, function: Any) -> None:
        effect = None
        if event == "c_call":
            effect = _effect_of(function, frame)
            is_unsaved = is_generator(owner := function.__self__) and not objects.covers(owner)
            if is_unsaved and is_users_namespace(frame.f_globals):
                objects.add_used([owner])
        elif event == "call" and frame.f_code in _QUEUES:
            effect = "uses a queue"
        elif event == "call":
            calls.begin(frame)
        if effect is not None and (user := _users_frame(frame)):
            place = f"{os.path.basename(user.f_code.co_filename)}:{user.f_lineno}"
            raise Irreversible(f"it {effect} at {place}, which cannot be undone")

    if sys.getprofile() is not None:
        yield lambda: None
        return
    sys.setprofile(watch)
    try:
        yield lambda: sys.setprofile(watch)
    finally:
        sys.setprofile(None)


class _Calls:
    """Saves what each Python function can change as it begins, whoever has called it."""

    def __init__(self, objects: SavedObjects) -> None:
        self._objects = objects
        self._has_run: set[CodeType] = set()
        self._made: set[int] = set()
        """The ids of objects that the watched code has made, which need no saving."""

    def begin(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        is_own = is_users(code.co_filename) and is_users_namespace(frame.f_globals)
        if is_own and code not in self._has_run and _users_frame(frame):
            known = self._objects.functions
            self._objects.add_used(known.get(code) or functions_of(frame))
            # What it defines has only new variables, and those that have just been saved.
            self._has_run.update([code], (each for each in defined_in(code) if each not in known))
        is_method = code.co_varnames[:1] == ("self",)
        if is_method and (is_own or (caller and is_users(caller.f_code.co_filename))):
            # Not `compat.locals_of`: Python writes this dict back into a profiled frame.
            owner = frame.f_locals.get("self")
            if code.co_name == "__init__":
                self._made.add(id(owner))
            elif not is_own:
                self._objects.add_foreign(owner)
            elif not (id(owner) in self._made or self._objects.covers(owner)) and _users_frame(
                frame
            ):
                self._objects.add_used([owner])


def _effect_of(function: Any, frame: FrameType) -> str | None:
    owner = function.__self__
    if function in _OPENS or (function is print and _refers_to(frame, _is_file)):
        return "uses a file"
    if function is next:
        return "advances an iterator" if _refers_to(frame, _is_iterator) else None
    if issubclass(type(owner), _STREAMS) and not _is_private(owner):
        return "uses a queue" if type(owner) is queue.SimpleQueue else "uses a file"
    return None


def _is_private(stream: object) -> bool:
    """Return whether it is the terminal, or memory such as that into which an object is pickled."""
    is_terminal = any(stream is s for s in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    return is_terminal or issubclass(type(stream), io.BytesIO)


def _is_file(value: object) -> bool:
    return issubclass(type(value), io.IOBase) and not _is_private(value)


def _is_iterator(value: object) -> bool:
    return issubclass(type(value), Iterator)


def _refers_to(frame: FrameType, matches: Callable[[object], bool]) -> bool:
    """Return whether a user's frame names such an object from outside the call.

    Python does not show a profiler the arguments of a built-in function.
    """
    return is_users(frame.f_code.co_filename) and any(map(matches, named_by(frame)))


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """Return the user's frame that led here, or None if the guard, an import or a signal did."""
    found = None
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        if frame.f_code.co_filename.startswith("<frozen importlib") or _handles_signal(frame):
            return None
        if is_users(frame.f_code.co_filename) and (
            found is None or "-packages" in found.f_code.co_filename
        ):
            found = frame
        frame = frame.f_back
    return found


def _handles_signal(frame: FrameType) -> bool:
    """Return whether it was given the frame that it has interrupted, as a signal's handler is."""
    values = list(frame.f_locals.values())
    packed = (item for value in values if type(value) is tuple for item in value)
    return any(each is frame.f_back for each in (*values, *packed))
