"""Finds the parameters, the state and the inner optimizers of any optimizer."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from amp_guard.hooks.live_objects import live

Key = tuple[int, str]
"""A parameter's id, and the name of one of its state tensors or "" for the parameter itself."""


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    parameters: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


def state_of(optimizer: object, parameters: Sequence[Tensor]) -> tuple[list[Key], list[Tensor]]:
    """Return the keys and tensors of the parameters' state.

    That includes the state of wrapped optimizers, and state that belongs to no one parameter.
    """
    found: dict[int, tuple[Key, Tensor]] = {}
    for each in optimizers_in(optimizer) if parameters and optimizer is not None else ():
        state = getattr(each, "state", None) or {}
        prefix = "" if each is optimizer else f"{type(each).__name__}."
        by_id = dict(zip(map(id, state), state.values(), strict=True))  # A tensor hashes slowly.
        for key in filter(by_id.__contains__, map(id, parameters)):
            _collect(by_id[key], key, prefix, found)
        # A wrapper may give its inner optimizer master weights in place of the parameters.
        is_foreign = each is not optimizer and _ids_in(each).isdisjoint(_ids_in(optimizer))
        for number, (name, value) in enumerate(state.items()):
            if is_foreign or not isinstance(name, Tensor):
                name = f"{prefix}state[{number if isinstance(name, Tensor) else repr(name)}]"
                _collect({name: value}, id(parameters_of([optimizer])[0]), "", found)
    return [key for key, _ in found.values()], [tensor for _, tensor in found.values()]


def optimizers_in(optimizer: object) -> list[Any]:
    """Return it and those that it holds as attributes, alone or in a list or a dict."""
    found = [optimizer]
    for outer in found:
        for value in getattr(outer, "__dict__", {}).values():
            items = value.values() if type(value) is dict else value
            for item in items if type(value) in (dict, list, tuple) else (value,):
                if issubclass(type(item), Optimizer) and all(item is not each for each in found):
                    found.append(item)
    return found


def _ids_in(optimizer: object) -> set[int]:
    return set(map(id, parameters_of([optimizer])))


def _collect(
    value: Any, owner: int, prefix: str, found: dict[int, tuple[Key, Tensor]], depth: int = 4
) -> None:
    """Add to `found` the tensors inside one entry of an optimizer's state, by their paths."""
    if isinstance(value, dict):
        items: Iterable[tuple[object, Any]] = value.items()
    elif isinstance(value, list | tuple | deque):
        items = enumerate(value)
    else:
        items = () if callable(value) else getattr(value, "__dict__", {}).items()
    for name, item in items:
        if isinstance(item, Tensor):
            if name != "step" and (type(item) is Tensor or not isinstance(item, Parameter)):
                found.setdefault(id(item), ((owner, f"{prefix}{name}"), item))
        elif depth and item is not None and type(item) not in (int, float, bool, str):
            _collect(item, owner, f"{prefix}{name}.", found, depth - 1)


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside the wrapper of Accelerate, Lightning or Fabric."""
    for held in vars(optimizer).values():
        if isinstance(held, Optimizer) and held.param_groups is optimizer.param_groups:
            return inner_optimizer(held)
    return optimizer


def live_optimizers() -> list[Optimizer]:
    """Return every optimizer in the process, unwrapped, but for any whose constructor failed."""
    whole = (each for each in live(Optimizer) if "param_groups" in vars(each))
    return list(dict.fromkeys(map(inner_optimizer, whole)))
