"""Gives an entry point the options as keyword parameters, without listing them again."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

P = ParamSpec("P")
R = TypeVar("R")


def takes(arguments: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """The function's parameters are the fields of the dataclass `arguments`.

    Type checkers read that from these annotations; `inspect`, and so LightningCLI, from
    `__signature__`. The function still gets only what its caller gave.
    """
    return partial(_sign, arguments, [])


def method_takes(
    arguments: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """As `takes`, after `self`."""
    return partial(_sign, arguments, [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)])


def _sign(arguments: Any, first: list[Parameter], function: Any) -> Any:
    types = get_type_hints(arguments)
    fields = signature(arguments).parameters.values()
    parameters = [*first, *(each.replace(annotation=types[each.name]) for each in fields)]
    function.__signature__ = signature(function).replace(parameters=parameters)
    return function
