"""Shows the op tracer what no dispatch mode sees: custom autograd functions, and NumPy exports.

These wrappers are in place only while some thread traces, and so never around compiled code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.autograd import function as functions
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_ABSENT = object()


class Watcher(Protocol):
    def run_function(
        self, name: str, run: Callable[[], Any], arguments: Any, is_backward: bool
    ) -> Any: ...
    def note_export(self, tensor: torch.Tensor, name: str) -> None: ...


def _watcher() -> Watcher | None:
    """The mode stack, unlike a thread-local, follows backward onto a device's thread."""
    modes = reversed(_get_current_dispatch_mode_stack())
    return next((mode for mode in modes if hasattr(mode, "run_function")), None)  # type: ignore[return-value]


def _run(kind: type, run: Callable[[], Any], arguments: Any, is_backward: bool) -> Any:
    # torch's own, such as checkpointing's and DDP's, have no kernels.
    watcher = None if kind.__module__.startswith("torch.") else _watcher()
    return (
        run()
        if watcher is None
        else watcher.run_function(kind.__name__, run, arguments, is_backward)
    )


def _forward(original: Any) -> Any:
    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original.__get__(None, kind), *args, **kwargs)
        return _run(kind, run, (args, kwargs), False)

    return classmethod(apply)


def _backward(original: Any) -> Any:
    def apply(node: Any, *gradients: Any) -> Any:
        return _run(
            node._forward_cls, functools.partial(original, node, *gradients), gradients, True
        )

    return apply


def _export(original: Any) -> Any:
    @functools.wraps(original)
    def export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (watcher := _watcher()) is not None:
            watcher.note_export(tensor, original.__name__)
        return original(tensor, *args, **kwargs)

    return export


def places() -> list[tuple[type, str, Callable[[Any], Any]]]:
    # Before torch 2.14 `Function.apply` calls its base's, which covers `f = Fused.apply` too.
    is_python = isinstance(vars(functions.Function).get("apply"), classmethod)
    return [
        (functions.Function.__base__ if is_python else functions.Function, "apply", _forward),  # type: ignore[list-item]
        (functions.BackwardCFunction, "apply", _backward),
        (torch.Tensor, "numpy", _export),
        (torch.Tensor, "tolist", _export),
    ]


_lock = threading.Lock()
_undo = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def reported() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        for owner, name, wrap in places() if _users == 1 else ():
            original = next(vars(base)[name] for base in owner.__mro__ if name in vars(base))
            wrapper = wrap(original)
            _undo.callback(_put_back, owner, name, wrapper, vars(owner).get(name, _ABSENT))
            setattr(owner, name, wrapper)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _put_back(owner: type, name: str, wrapper: Any, own: Any) -> None:
    """Someone who has wrapped ours in turn still calls it. It then only passes calls on."""
    if vars(owner).get(name) is wrapper:
        delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)
