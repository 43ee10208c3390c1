"""The wrappers that report a guarded thread's calls. `patch_table.py` says where they go.

Modules are watched through `Module.__call__` and not through global hooks: hooks get no keyword
arguments, miss `model.compile()`, and make `torch.compile` warn and recompile. The wrappers are
shared by all threads; each thread has its own listener, or none.
"""

import contextlib
import enum
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from amp_guard.hooks import clip_norms, compat, zero
from amp_guard.hooks.hiding import hide_from_dynamo, uncompiled
from amp_guard.hooks.installer import Wrapper
from amp_guard.vocabulary.notices import warn_once

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Event(enum.StrEnum):
    """A kind of wrapped call."""

    MODULE = enum.auto()
    INNER_MODULE = enum.auto()
    FUNCTION = enum.auto()
    """A compiled function, or a method of a model, that is recorded as one call."""
    INNER_FUNCTION = enum.auto()
    BACKWARD = enum.auto()
    SCALE = enum.auto()
    UNSCALE = enum.auto()
    SCALER_STEP = enum.auto()
    OPTIMIZER_STEP = enum.auto()
    ZERO_SCALE = enum.auto()
    ZERO_STEP = enum.auto()
    """These two are of DeepSpeed's ZeRO optimizers."""
    INNER_STEP = enum.auto()
    CLOSURE_CALL = enum.auto()
    CLOSURE_RETURN = enum.auto()
    GRAD_NORM = enum.auto()
    CLIP_NORM = enum.auto()
    CLIP_WITH_NORM = enum.auto()
    CLIP_VALUE = enum.auto()
    ZERO_GRAD = enum.auto()
    NEXT_BATCH = enum.auto()
    CHECKPOINT = enum.auto()
    SAVE = enum.auto()
    """A file is about to be written, where CHECKPOINT only gathers the tensors."""
    LOAD = enum.auto()
    CAST = enum.auto()
    OTHER = enum.auto()
    """Nothing to check, and too slow under the recorder."""


class Listener(Protocol):
    def begin(self, event: Event, function: Any, args: Any, kwargs: Any) -> Any:
        """Before a wrapped call. Unless it returns None, `end` is given that value afterwards."""

    def end(self, token: Any, result: Any, ok: bool) -> None: ...
    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any: ...
    def step_ends(self, frame: FrameType) -> None: ...
    def shielded(self, function: Callable[..., Any], *args: Any) -> None: ...


class Replayer(Protocol):
    def before_module(self, module: nn.Module) -> None: ...
    def after_module(self, module: nn.Module, result: Any) -> None: ...


class _Thread(threading.local):
    """One thread's flags. A device runs backward on a thread of its own, which has none set."""

    listener: Listener | None = None
    reported: frozenset[Event] = frozenset()
    """The events that the listener, or a replay, is to be told of."""
    unobserved = False
    replaying: Replayer | None = None
    compiled: tuple[FrameType, Any] | None = None
    """The frame and token of the compiled function that is running outside any model."""
    norm_reader: Callable[[clip_norms.ClipNorms | None], None] | None = None
    """Is given the gradients' norms, after clipping has taken them and before it scales any."""


thread = _Thread()
_MODULE, _FUNCTION = Event.MODULE, Event.FUNCTION
_IN_REPLAY = frozenset({_MODULE, Event.UNSCALE, Event.SCALER_STEP, Event.NEXT_BATCH})
_TORCH_CALL = getattr(nn.Module, "_wrapped_call_impl", None)


_module_call: Wrapper


def reporting_modules(wrapper: Wrapper) -> Any:
    global _module_call
    _module_call = wrapper
    return _call_module


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _module_call.original(module, *args, **kwargs)
    # This runs for every module of a model, so it does what torch's `__call__` does, in its place.
    if _module_call.original is _TORCH_CALL and module._compiled_call_impl is None:
        call = module._call_impl
    else:
        call = MethodType(_module_call.original, module)
    if _MODULE not in thread.reported:
        return call(*args, **kwargs)
    if thread.replaying:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            # The wrapper would wait for ranks that are not replaying.
            if module.device_ids and (args or kwargs):
                (args,), (kwargs,) = module.to_kwargs(args, kwargs, module.device_ids[0])
            return module.module(*args, **kwargs)
        if isinstance(module, tuple(zero.engine_classes())):
            return module.module(*args, **kwargs)  # type: ignore[operator]
        thread.replaying.before_module(module)
        result = call(*args, **kwargs)
        thread.replaying.after_module(module, result)
        return result
    listener = thread.listener
    if listener is None or (token := listener.begin(_MODULE, module, args, kwargs)) is None:
        return call(*args, **kwargs)
    try:
        result = call(*args, **kwargs)
    except BaseException:
        listener.end(token, None, False)
        raise
    listener.end(token, result, True)
    return result


MODULE_CALL_CODE = _call_module.__code__


def reporting(
    event: Event, *, of_scaler: bool = False, of_clipping: bool = False
) -> Callable[[Wrapper], Any]:
    """Return what makes a wrapper that reports its calls as `event`.

    A disabled scaler's calls are not reported, and clipping's first argument becomes a list.
    """
    bound = event is _FUNCTION  # The listener gets the method with its object, for a replay.

    def wrap(patch: Wrapper) -> Any:
        # Not its `__dict__`, whose marks would tell dynamo that this is the original.
        @functools.wraps(patch.original, updated=())
        def report(*args: Any, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or event not in thread.reported
                or (of_scaler and not getattr(args[0], "_enabled", True))
            ):
                return patch.original(*args, **kwargs)
            function, listener = patch.original, thread.listener
            if listener is None:
                raise RuntimeError("the recorded code moves a scaler or a DataLoader on")
            if bound:
                function, args = function.__get__(args[0]), args[1:]
            elif of_clipping:
                args, kwargs = _with_a_list_first(args, kwargs)
            token = listener.begin(event, function, args, kwargs)
            if token is None:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException:
                listener.end(token, None, False)
                raise
            listener.end(token, result, True)
            return result

        hide_from_dynamo(report.__code__, callees=False)  # type: ignore[attr-defined]
        return report

    return wrap


def reporting_forward(patch: Wrapper) -> Any:
    """Wrap a `forward` that TorchScript may compile."""
    report = reporting(_FUNCTION)(patch)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return report(*args, **kwargs)

    # TorchScript reads the source of the original, and looks its names up in the wrapper's globals.
    names = getattr(patch.original, "__globals__", {})
    scriptable = FunctionType(forward.__code__, names, closure=forward.__closure__)
    return functools.update_wrapper(scriptable, patch.original, updated=())


def reporting_backward(patch: Wrapper) -> Any:
    """Wrap `torch.autograd.backward`, which TorchScript knows by its identity."""
    report = reporting(Event.BACKWARD)(patch)
    compat.script_as_builtin(report, "aten::backward")
    return report


def sharing_norms(patch: Wrapper) -> Any:
    """Wrap `get_total_norm`, and hand the norms of a clipping call to the thread's reader."""
    report = reporting(Event.GRAD_NORM, of_clipping=True)(patch)

    @functools.wraps(patch.original, updated=())
    def get_total_norm(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or thread.norm_reader is None or thread.listener is None:
            return report(*args, **kwargs)
        total, norms = clip_norms.total_norm(patch.original, args, kwargs)
        thread.listener.shielded(thread.norm_reader, norms)
        return total

    return get_total_norm


@uncompiled
def _with_a_list_first(args: Any, kwargs: Any) -> Arguments:
    """Clipping is mostly given a generator, which could be read only once."""
    first = args[0] if args else kwargs.pop("parameters", kwargs.pop("tensors", None))
    if first is None:
        return args, kwargs
    # torch warns of an empty generator, so an empty one is passed on.
    listed = [first] if isinstance(first, torch.Tensor) else list(first) or first
    return (listed, *args[1:]), kwargs


def reporting_compiled_calls(patch: Wrapper) -> Any:
    def switch(callback: Any) -> Any:
        """Dynamo calls this as a compiled function starts and as it ends, from the same frame."""
        # So does each function that is kept from compiling, which is most ops on a DTensor.
        frame, listener = sys._getframe(1), thread.listener
        if listener is None or frame.f_code.co_name != compat.COMPILED_FRAME:
            return patch.original(callback)
        if thread.compiled is None:
            if _FUNCTION in thread.reported and (call := compat.compiled_call(frame)):
                token = listener.begin(_FUNCTION, *call)
                thread.compiled = None if token is None else (frame, token)
        elif thread.compiled[0] is frame:
            token, thread.compiled = thread.compiled[1], None
            try:
                listener.end(token, *compat.compiled_result(frame))
            except BaseException:
                patch.original(callback)
                raise
        return patch.original(callback)

    return switch


# A compiled `step` has a graph break at each end as it is, so these two add no graph.
@uncompiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if thread.replaying:
        raise RuntimeError("the recorded code steps an optimizer")
    if compat.current_node() is not None and not thread.unobserved:
        return warn_once("an optimizer that steps during backward is not checked.")
    if thread.listener is not None:
        return thread.listener.step_begins(optimizer, (args, kwargs), sys._getframe(1))
    if os.getpid() != _process:
        warn_once(
            "an optimizer stepped in a forked process, so it is not checked. "
            "Put `with amp_guard.check():` in the function that the process runs."
        )
    elif not thread.unobserved:
        warn_once(
            "an optimizer stepped in a thread that has no guard, so it is not checked. "
            "A guard covers the thread that entered it."
        )
    return None


@uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if thread.listener is not None:
        thread.listener.step_ends(sys._getframe(1))


def _after_registration(module: nn.Module, name: str, value: Any) -> None:
    global registrations
    if is_dynamo_compiling() or value is None or id(module) not in outlined:
        return
    if compat.member(module._buffers, name) is None:
        registrations += 1


outlined: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
registrations = 0
"""Grows whenever one of the `outlined` modules may have gained a child or a buffer."""

# These leave their fast path, which has other results, when they see a torch function mode.
FAST_PATH_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)

hide_from_dynamo(_after_registration.__code__, callees=True)
GLOBAL_HOOKS = _before_step, _after_step, _after_registration, _after_registration
"""For the tables of `compat.global_hooks`."""
_process = 0
"""The one in which a guard was last entered."""


def is_torchs(function: Any) -> bool:
    """Return whether a reported function is not compiled: a fast path, or `functional_call`."""
    is_method = isinstance(getattr(function, "__self__", None), nn.Module)
    return (
        is_method
        and function.__module__.startswith("torch.nn")
        and (
            function.__name__ == "_functional_call"
            or isinstance(function.__self__, FAST_PATH_MODULES)
        )
    )


def listen(listener: Listener) -> None:
    """Report this thread's calls to `listener`."""
    global _process, registrations
    if _process not in (0, os.getpid()):
        thread.unobserved = False  # A forked child, which had left its parent's guard.
    _process, registrations = os.getpid(), registrations + 1
    thread.listener = listener


def stop_listening() -> None:
    thread.listener, thread.reported, thread.compiled = None, frozenset(), None


@contextlib.contextmanager
def unobserved(*, replaying: Replayer | None = None) -> Iterator[None]:
    """An enclosing guard ignores what runs inside."""
    saved = thread.listener, thread.reported, thread.unobserved, thread.replaying
    thread.listener, thread.reported = None, _IN_REPLAY if replaying else frozenset()
    thread.unobserved, thread.replaying = True, replaying
    try:
        yield
    finally:
        thread.listener, thread.reported, thread.unobserved, thread.replaying = saved
