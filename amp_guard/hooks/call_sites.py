"""Where an op was called from: cheap to take on every op, and spelt out only after a failure."""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_guard.hooks.patches import MODULE_CALL_CODE
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.records import Frame

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPPERS = (
    _OURS,
    f"{_TORCH}overrides.py",
    f"{_TORCH}_tensor.py",
    f"{_TORCH}utils{os.sep}_device.py",
)
_STDLIB = sysconfig.get_paths()["stdlib"] + os.sep
_TRAINERS = (
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "accelerate",
    "deepspeed",
)


class Site(NamedTuple):
    """Both are innermost first."""

    stack: list[tuple[CodeType, int]]
    modules: list[weakref.ref[nn.Module]]

    def within(self, outer: "Site") -> "Site":
        return Site(self.stack + outer.stack, self.modules + outer.modules)


NOWHERE = Site([], [])


def call_from(site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` so that sites taken inside it continue at `site`, as in a replay."""
    return function(*args, **kwargs)


_RESUME_CODE = call_from.__code__
_new = tuple.__new__  # a NamedTuple's own constructor is a Python function


def here(skip: int = 0, *, frame: FrameType | None = None, in_backward: bool = False) -> Site:
    """The current site, less `skip` callers that are our own. With `in_backward`, only its part
    inside the autograd engine."""
    frame = frame or sys._getframe(1 + skip)
    stack: list[tuple[CodeType, int]] = []
    modules = []
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL_CODE:
            modules.append(weakref.ref(frame.f_locals["module"]))
        elif code is _RESUME_CODE:
            return Site(stack, modules).within(frame.f_locals["site"])
        elif in_backward and code.co_name == "_engine_run_backward":
            break
        else:
            stack.append((code, frame.f_lasti))
        frame = frame.f_back
    return _new(Site, (stack, modules))


def outermost_call() -> tuple[nn.Module, Any, Any] | None:
    """The outermost running module, with its arguments."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _RESUME_CODE:
        if frame.f_code is MODULE_CALL_CODE:
            names = frame.f_locals
            found = names["module"], names["args"], names["kwargs"]
        frame = frame.f_back
    return found


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """A library's model code counts as the user's; torch, trainers and this package do not."""
    parts = PurePath(file).parts
    if file.startswith((_OURS, _TORCH, "<frozen ")) or "amp_guard_kernels" in parts:
        return False
    for packages in ("site-packages", "dist-packages"):
        if packages in parts[:-1]:
            package, *rest = parts[parts.index(packages) + 1 :]
            plumbing = ("trainer", "utils", "modeling_layers")
            if package == "transformers" and rest and rest[0].startswith(plumbing):
                return False
            return package not in _TRAINERS
    return not file.startswith(_STDLIB)


def is_users_namespace(variables: dict[str, Any]) -> bool:
    """Return whether these globals are of the user's own script or module, and not a library's."""
    if not isinstance(file := variables.get("__file__"), str):
        return variables.get("__name__") == "__main__"
    return "-packages" not in file and is_users(file)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return is_users_namespace(getattr(module, "__dict__", {}))


def is_call_wrapper(file: str) -> bool:
    return file.startswith(_WRAPPERS)


def calling_frame(skip: int) -> FrameType | None:
    """The frame that called a torch function. `skip` is as for `here`."""
    frame: FrameType | None = sys._getframe(1 + skip)
    while frame is not None and is_call_wrapper(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def has_user_code(site: Site) -> bool:
    return any(is_users(code.co_filename) for code, _ in site.stack)


def user_frame(site: Site) -> Frame | None:
    """The innermost line that is the user's own."""
    return next((_frame(*entry) for entry in site.stack if is_users(entry[0].co_filename)), None)


def frames(site: Site, depth: int) -> list[Frame]:
    """The innermost `depth` frames, outermost first, less our own and torch's call plumbing."""
    shown = (entry for entry in site.stack if not _is_plumbing(entry[0]))
    return [_frame(*entry) for entry in itertools.islice(shown, depth)][::-1]


def surroundings(frame: Frame, reach: int = 5) -> list[Frame]:
    lines = linecache.getlines(frame.file)
    first = max(frame.line - reach, 1)
    return [
        frame if number == frame.line else Frame(frame.file, number, frame.function, _shown(text))
        for number, text in enumerate(lines[first - 1 : frame.line + reach], first)
    ]


@functools.lru_cache(maxsize=4096)
def _shown(line: str) -> str:
    return hide_credentials(line.rstrip())


def _is_plumbing(code: CodeType) -> bool:
    file = code.co_filename
    if file.startswith(_TORCH):
        inner = file.removeprefix(_TORCH)
        calls = ("_call_impl", "_wrapped_call_impl")
        return code.co_name in calls or inner.startswith(("_dynamo", "_compile", "overrides"))
    return file.startswith((_OURS, "<frozen runpy>")) or file.endswith(f"{os.sep}amp-guard")


def _frame(code: CodeType, instruction: int) -> Frame:
    positions = itertools.islice(code.co_positions(), max(instruction, 0) // 2, None)
    line, last_line, start, end = next(positions, (None, None, None, None))
    line = line or code.co_firstlineno
    source = _shown(linecache.getline(code.co_filename, line)) or None
    if source is None or start is None or end is None:
        return Frame(code.co_filename, line, code.co_qualname, source)
    # Positions count UTF-8 bytes.
    raw = source.encode()
    start, end = (len(raw[:offset].decode(errors="ignore")) for offset in (start, end))
    end = end if last_line == line else len(source)
    return Frame(code.co_filename, line, code.co_qualname, source, start, end)
