"""The few places where torch is wrapped while a guard is active.

Modules are watched through `Module.__call__` and not through global hooks: hooks get no keyword
arguments, miss `model.compile()`, and make `torch.compile` warn and recompile. The wrappers are
shared by all threads; each thread has its own listener, or none.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import uncompiled
from amp_guard.vocabulary.notices import warn_once

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Finish = Callable[[Any, bool], None]
"""Called with a wrapped function's result, and whether it returned at all."""


class Listener(Protocol):
    """Told before each wrapped call. It may return what to call afterwards."""

    def module_call(self, module: nn.Module, args: Any, kwargs: Any) -> Finish | None: ...
    def backward(self, function: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def scale(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def unscale(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def scaler_step(self, scaler: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def compiled_call(self, function: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def zero_grad(self, owner: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def load(self, iterator: Any, args: Any, kwargs: Any) -> Finish | None: ...
    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any: ...
    def step_ends(self, optimizer: Optimizer, frame: FrameType) -> None: ...


class Replayer(Protocol):
    def before_module(self, module: nn.Module) -> None: ...
    def after_module(self, module: nn.Module, result: Any) -> None: ...


class _Thread(threading.local):
    listener: Listener | None = None
    deaf = False
    """Module calls are not reported: a root is running, and its insides are of no interest."""
    unobserved = False
    replaying: Replayer | None = None
    compiled: tuple[FrameType, Finish] | None = None
    """The compiled function that is running outside any model."""


thread = _Thread()


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or thread.deaf:
        return _MODULE_CALL.original(module, *args, **kwargs)
    if thread.replaying:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            # The wrapper would wait for ranks that are not replaying.
            if module.device_ids and (args or kwargs):
                (args,), (kwargs,) = module.to_kwargs(args, kwargs, module.device_ids[0])
            return module.module(*args, **kwargs)
        thread.replaying.before_module(module)
        result = _MODULE_CALL.original(module, *args, **kwargs)
        thread.replaying.after_module(module, result)
        return result
    finish = thread.listener and thread.listener.module_call(module, args, kwargs)
    if not finish:
        return _MODULE_CALL.original(module, *args, **kwargs)
    try:
        result = _MODULE_CALL.original(module, *args, **kwargs)
    except BaseException:
        finish(None, False)
        raise
    finish(result, True)
    return result


MODULE_CALL_CODE = _call_module.__code__


def _switch_compiler(callback: Any) -> Any:
    """Dynamo calls this as a compiled function starts and as it ends, from the same frame."""
    frame = sys._getframe(1)
    if thread.compiled is not None:
        if thread.compiled[0] is frame:
            finish, thread.compiled = thread.compiled[1], None
            try:
                finish(*compat.compiled_result(frame))
            except BaseException:
                _compiler_switch[0].original(callback)
                raise
    elif thread.listener and not thread.deaf and (call := compat.compiled_call(frame)):
        started = thread.listener.compiled_call(*call)
        thread.compiled = (frame, started) if started else None
    return _compiler_switch[0].original(callback)


class _Patch:
    def __init__(self, owner: Any, name: str, event: str, wrapper: Any = None) -> None:
        self.owner, self.name, self.event = owner, name, event
        self.original: Any = getattr(owner, name)
        self.wrapper: Any = wrapper or self._reporter()
        self.buried = False

    def _reporter(self) -> Callable[..., Any]:
        # Not its `__dict__`, whose marks would tell dynamo that this is the original.
        @functools.wraps(self.original, updated=())
        def report(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return self.original(*args, **kwargs)
            if thread.replaying and self.event in ("unscale", "scaler_step", "load"):
                raise RuntimeError("the recorded code moves a scaler or a DataLoader on")
            if thread.listener is None:
                return self.original(*args, **kwargs)
            tell = getattr(thread.listener, self.event)
            if self.event == "backward":
                finish = tell(self.original, args, kwargs)
            else:
                finish = tell(args[0], args[1:], kwargs)
            if not finish:
                return self.original(*args, **kwargs)
            try:
                result = self.original(*args, **kwargs)
            except BaseException:
                finish(None, False)
                raise
            finish(result, True)
            return result

        return report

    def install(self) -> None:
        current = getattr(self.owner, self.name)
        if current is not self.wrapper and (not self.buried or current is self.original):
            self.original = current
            setattr(self.owner, self.name, self.wrapper)
        compat.hide_from_dynamo(self.wrapper.__code__, callees=False)

    def remove(self) -> None:
        # Someone who wrapped us in turn still calls us. We stay, and only pass calls on.
        self.buried = getattr(self.owner, self.name) is not self.wrapper
        if not self.buried:
            setattr(self.owner, self.name, self.original)


# A compiled `step` has a graph break at each end as it is, so these two add no graph.
@uncompiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if thread.replaying:
        raise RuntimeError("the recorded code steps an optimizer")
    if compat.current_node() is not None and not thread.unobserved:
        return warn_once("an optimizer that steps during backward is not checked.")
    if thread.listener is not None:
        return thread.listener.step_begins(optimizer, (args, kwargs), sys._getframe(1))
    if not thread.unobserved:
        warn_once(
            "an optimizer stepped in a thread that has no guard, so it is not checked. "
            "A guard covers the thread that entered it."
        )
    return None


@uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if thread.listener is not None:
        thread.listener.step_ends(optimizer, sys._getframe(1))


_MODULE_CALL = _Patch(nn.Module, "__call__", "module_call", _call_module)
_PATCHES = (
    _MODULE_CALL,
    _Patch(torch.autograd, "backward", "backward"),
    _Patch(torch.amp.GradScaler, "scale", "scale"),
    _Patch(torch.amp.GradScaler, "unscale_", "unscale"),
    _Patch(torch.amp.GradScaler, "step", "scaler_step"),
    _Patch(Optimizer, "zero_grad", "zero_grad"),
    _Patch(nn.Module, "zero_grad", "zero_grad"),
    *(_Patch(iterator, "__next__", "load") for iterator in compat.loader_iterators()),
)
_compiler_switch: list[_Patch] = []
_HOOK_KEY = -0xA3B
_lock = threading.Lock()
_users = 0


def attach(listener: Listener) -> None:
    """Report this thread's calls to `listener`. The first thread to ask installs the wrappers."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            for patch in (*_PATCHES, *_compiler_switch):
                patch.install()
            hooks = (_before_step, _after_step)
            for table, hook in zip(compat.optimizer_hooks(), hooks, strict=True):
                table[_HOOK_KEY] = hook
    thread.listener = listener
    notice_compiler()


def notice_compiler() -> None:
    """Dynamo takes seconds to import, so it is wrapped only once the run has imported it."""
    if not _compiler_switch and (switch := compat.compiler_switch()) is not None:
        with _lock:
            if _users and not _compiler_switch:
                _compiler_switch.append(_Patch(*switch, "compiled_call", _switch_compiler))
                _compiler_switch[0].install()


def detach() -> None:
    global _users
    thread.listener = None
    thread.deaf, thread.compiled = False, None
    with _lock:
        _users -= 1
        if _users == 0:
            for patch in (*_PATCHES, *_compiler_switch):
                patch.remove()
            for table in compat.optimizer_hooks():
                table.pop(_HOOK_KEY, None)


@contextlib.contextmanager
def unobserved(*, replaying: Replayer | None = None) -> Iterator[None]:
    """An enclosing guard ignores what runs inside."""
    saved = thread.listener, thread.deaf, thread.unobserved, thread.replaying
    thread.listener, thread.deaf, thread.unobserved, thread.replaying = None, False, True, replaying
    try:
        yield
    finally:
        thread.listener, thread.deaf, thread.unobserved, thread.replaying = saved
