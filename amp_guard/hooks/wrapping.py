"""Wraps a function for as long as a dump's step is run again. A healthy run uses none of this."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hide_from_dynamo, uncompiled


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside, a call of `owner.name(...)` is one of `around(original, ...)`."""
    original, arounds = getattr(owner, name), [around]

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not arounds:
            return original(*args, **kwargs)
        return arounds[0](original, *args, **kwargs)

    hide_from_dynamo(wrapper.__code__, callees=False)  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # Someone who wrapped us in turn still calls us. We stay, and only pass calls on.
        arounds.clear()
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


@contextlib.contextmanager
def around_steps(before: Callable[[Any], None], after: Callable[[], None]) -> Iterator[None]:
    """Of every optimizer: `before` runs ahead of the guard's own hook, and `after` behind it."""
    first = uncompiled(lambda optimizer, args, kwargs: before(optimizer))
    last = uncompiled(lambda optimizer, args, kwargs: after())
    with register_optimizer_step_pre_hook(first) as hook, register_optimizer_step_post_hook(last):
        table: Any = compat.global_hooks()[0]
        table.move_to_end(hook.id, last=False)
        yield


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset
