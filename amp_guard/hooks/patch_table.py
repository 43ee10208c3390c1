"""Every place in which the package wraps a function, by how long the wrapper stays.

Nothing is in place until an installer is acquired. A place that this torch lacks is left out.
"""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils import checkpoint

from amp_guard.hooks import compat, lasting_refs, loaders, patches, unseen, zero
from amp_guard.hooks.installer import Installer, Patch, Place, Wrapper
from amp_guard.hooks.patches import Event, reporting

Places = Callable[[], list[Place]]
_HOOK_KEY = -0xA3B


def _on(owner: Any, *names: str) -> Places:
    return lambda: [(owner, name) for name in names]


def _imported(module: str, name: str) -> Places:
    """Return the place in a module that is not ours to import: dynamo takes seconds."""
    return lambda: [(sys.modules.get(module), name)]


def _defined(classes: Callable[[], list[Any]], *names: str) -> Places:
    """Return the methods of those classes, each in the class that defines it."""
    return lambda: [
        next(((base, name) for base in kind.__mro__ if name in vars(base)), (None, name))
        for kind in classes()
        for name in names
    ]


def _clipping(name: str) -> Places:
    return lambda: [compat.body_of(nn.utils, name)]


def _scalers() -> list[type]:
    scalers: list[type] = [GradScaler]
    for scaler in scalers:
        scalers += scaler.__subclasses__()
    return scalers


def _noticing_subclasses(wrapper: Wrapper) -> Any:
    """Lightning and Accelerate import `ShardedGradScaler` only when they need it."""

    @functools.wraps(wrapper.original)
    def init(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        wrapper.original(scaler, *args, **kwargs)
        GUARD.wrappers()

    return init


def _through_arounds(wrapper: Wrapper) -> Any:
    """Make a wrapper that passes each call through its list `arounds`, the last outermost."""
    arounds: list[Callable[..., Any]] = []

    @functools.wraps(wrapper.original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        function = wrapper.original
        if not is_dynamo_compiling():
            for around in tuple(arounds):
                function = functools.partial(around, function)
        return function(*args, **kwargs)

    call.arounds = arounds  # type: ignore[attr-defined]
    return call


def _through_class_arounds(wrapper: Wrapper) -> Any:
    """The same for a class method, whose arounds get the class as their first argument."""
    arounds: list[Callable[..., Any]] = []

    def original(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper.original.__get__(None, kind)(*args, **kwargs)

    def call(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] = original
        for around in tuple(arounds):
            function = functools.partial(around, function)
        return function(kind, *args, **kwargs)

    method: Any = classmethod(call)
    method.arounds = arounds
    return method


def native_writers() -> list[Place]:
    """Return the functions that write a file without Python's `open`."""
    scripts = (torch._C.ScriptModule, torch._C.ScriptFunction)
    places: list[Place] = [
        (torch._C.PyTorchFileWriter, "__init__"),
        *((kind, name) for kind in scripts for name in ("save", "_save_for_mobile")),
        *((import_module(f"safetensors.{name}"), "serialize_file") for name in ("torch", "numpy")),
    ]
    return [place for place in places if hasattr(*place)]


_loaders, _zeros, _engines = compat.loader_iterators, zero.optimizer_classes, zero.engine_classes
_of_scaler = functools.partial(reporting, of_scaler=True)
_of_clipping = functools.partial(reporting, of_clipping=True)

GUARD = Installer(
    [
        Patch(_on(nn.Module, "__call__"), patches.reporting_modules),
        Patch(_defined(lambda: [*patches.FAST_PATH_MODULES], "forward"), patches.reporting_forward),
        Patch(
            _imported("torch._dynamo.eval_frame", "_maybe_set_eval_frame"),
            patches.reporting_compiled_calls,
            may_grow=True,
        ),
        Patch(_on(nn.utils.stateless, "_functional_call"), reporting(Event.FUNCTION)),
        Patch(_on(torch.autograd, "backward"), patches.reporting_backward),
        Patch(_on(Tensor, "backward"), reporting(Event.BACKWARD)),
        Patch(_defined(lambda: [nn.Module, Optimizer], "zero_grad"), reporting(Event.ZERO_GRAD)),
        Patch(_defined(lambda: [nn.Module, Optimizer], "load_state_dict"), reporting(Event.LOAD)),
        Patch(_on(nn.Module, "half", "to", "type"), reporting(Event.CAST)),
        # The scaler and clipping
        Patch(_on(GradScaler, "__init__"), _noticing_subclasses),
        Patch(_defined(_scalers, "scale"), _of_scaler(Event.SCALE), may_grow=True),
        Patch(_defined(_scalers, "unscale_"), _of_scaler(Event.UNSCALE), may_grow=True),
        Patch(_defined(_scalers, "step"), _of_scaler(Event.SCALER_STEP), may_grow=True),
        Patch(_defined(_scalers, "update"), _of_scaler(Event.OTHER), may_grow=True),
        Patch(_clipping("get_total_norm"), patches.sharing_norms),
        Patch(_clipping("clip_grad_norm_"), _of_clipping(Event.CLIP_NORM)),
        Patch(_clipping("clip_grads_with_norm_"), _of_clipping(Event.CLIP_WITH_NORM)),
        Patch(_clipping("clip_grad_value_"), _of_clipping(Event.CLIP_VALUE)),
        # DataLoaders
        Patch(_defined(_loaders, "__next__"), reporting(Event.NEXT_BATCH)),
        Patch(_defined(_loaders, "__init__", "_reset"), loaders.noting_start),
        Patch(_defined(_loaders, "_next_index"), loaders.noting_indices),
        # Checkpoints. `torch.save` is wrapped inside, so that it stays the function that it was.
        Patch(_on(nn.Module, "state_dict", "__getstate__"), reporting(Event.CHECKPOINT)),
        Patch(_on(Optimizer, "state_dict"), reporting(Event.CHECKPOINT)),
        Patch(_on(torch.serialization, "_check_save_filelike"), reporting(Event.SAVE)),
        Patch(_on(torch.serialization, "_save"), reporting(Event.OTHER)),
        Patch(
            _imported("safetensors.torch", "serialize_file"),
            reporting(Event.SAVE),
            may_grow=True,
        ),
        # DeepSpeed
        Patch(_defined(_zeros, "scale_if_loss"), reporting(Event.ZERO_SCALE), may_grow=True),
        Patch(_defined(_zeros, "step"), reporting(Event.ZERO_STEP), may_grow=True),
        Patch(_defined(_zeros, "zero_grad"), reporting(Event.OTHER), may_grow=True),
        Patch(_defined(_engines, "_backward_epilogue"), reporting(Event.OTHER), may_grow=True),
        Patch(_defined(_engines, "save_checkpoint"), reporting(Event.CHECKPOINT), may_grow=True),
        # `swap_tensors`
        Patch(_on(torch.utils, "weakref"), lambda _: compat.WeakrefWithoutOurs()),
    ]
)
"""While a guard is open."""

TRACE = Installer(
    [
        Patch(_on(unseen.FUNCTION_CLASS, "apply"), unseen.showing_forward),
        Patch(_on(BackwardCFunction, "apply"), unseen.showing_backward),
        Patch(_on(Tensor, "numpy", "tolist"), unseen.showing_export),
    ]
)
"""While ops are traced."""

RERUN = Installer(
    [
        Patch(_on(nn.Module, "__call__"), _through_arounds),
        Patch(_defined(_loaders, "__next__"), _through_arounds),
        Patch(_on(Optimizer, "__init__"), _through_arounds),
        Patch(_on(GradScaler, "step"), _through_arounds),
        Patch(_on(Optimizer, "_optimizer_step_code"), _through_arounds),
        Patch(native_writers, _through_arounds, may_grow=True),
    ]
)
"""Under `from_dump`, each for as long as `wrapping.wrapped` holds it."""

CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(checkpoint, f"{CHECKPOINT_GENERATOR}_impl"):  # from torch 2.14
    CHECKPOINT_GENERATOR += "_impl"

AUDIT = Installer(
    [
        Patch(_on(unseen.FUNCTION_CLASS, "apply"), _through_class_arounds),
        Patch(_on(checkpoint, CHECKPOINT_GENERATOR), _through_arounds),
    ]
)
"""During a replay of the audit of gradients, each for as long as `in_this_thread` holds it."""

modules_seen = 0
"""The length of `sys.modules` when places were last looked for."""


def notice_imports() -> None:
    global modules_seen
    modules_seen = len(sys.modules)
    GUARD.wrappers()


def attach(listener: patches.Listener) -> None:
    """Report this thread's calls to `listener`. The first thread to ask installs the wrappers."""
    with GUARD.lock:
        GUARD.acquire()
        for table, hook in zip(compat.global_hooks(), patches.GLOBAL_HOOKS, strict=True):
            table[_HOOK_KEY] = hook
    patches.listen(listener)


def detach() -> None:
    patches.stop_listening()
    with GUARD.lock:
        GUARD.release()
        if not GUARD.users:
            loaders.forget()
            for table in compat.global_hooks():
                table.pop(_HOOK_KEY, None)
            lasting_refs.release_members()
