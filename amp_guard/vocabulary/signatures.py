"""Gives an entry point the options as keyword parameters, without listing them again."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def takes(arguments: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """The function's parameters are the fields of the dataclass `arguments`.

    Type checkers read that from these annotations; `inspect`, and so LightningCLI, from
    `__signature__`. The function still gets only what its caller gave.
    """

    def decorate(function: Any) -> Any:
        function.__signature__ = _signature(function, arguments, [])
        return function

    return decorate


def method_takes(
    arguments: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """As `takes`, after `self`."""

    def decorate(method: Any) -> Any:
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        method.__signature__ = _signature(method, arguments, [own])
        return method

    return decorate


def _signature(function: Any, arguments: Any, first: list[inspect.Parameter]) -> inspect.Signature:
    types = typing.get_type_hints(arguments)
    fields = inspect.signature(arguments).parameters.values()
    parameters = [*first, *(each.replace(annotation=types[each.name]) for each in fields)]
    return inspect.signature(function).replace(parameters=parameters)
