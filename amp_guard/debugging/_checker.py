"""Paddle's tensor checker: a strict guard that is switched on and off, or put around a layer."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from amp_guard._check_numerics import check_numerics
from amp_guard._guard import Guard
from amp_guard.debugging._config import TensorCheckerConfig, guard_config, window
from amp_guard.debugging._switches import Switch
from amp_guard.hooks import compat
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.options import GuardConfig

P = ParamSpec("P")
R = TypeVar("R")

_switch = Switch()
_latest = guard_config(TensorCheckerConfig(enable=False))
"""The options last given to `enable_tensor_checker`, whether or not it is on."""


def enable_tensor_checker(checker_config: TensorCheckerConfig) -> None:
    """Check every op's outputs, forward, backward and optimizer, until `disable_tensor_checker`.

    Each call is one step of the config's `debug_step`; outside that window it turns checking off.
    """
    global _latest
    if not isinstance(checker_config, TensorCheckerConfig):
        kind = type(checker_config).__name__
        raise TypeError(f"enable_tensor_checker takes a TensorCheckerConfig, not {kind}")
    config, steps = guard_config(checker_config), window(checker_config)
    due = steps is None or checker_config.current_step_id in steps
    checker_config.current_step_id += 1
    unchanged, _latest = config == _latest, config
    if not (checker_config.enable and due):
        _switch.off()
    elif not (_switch.is_on and unchanged):
        _switch.on(lambda: Guard(config))


def disable_tensor_checker() -> None:
    """Stop checking. Does nothing if the checker is off."""
    _switch.off()


def check_layer_numerics(func: Callable[P, R]) -> Callable[P, R]:
    """Decorate a module's `forward` to check its ops, and their derivatives, and no others.

    The settings are those last given to `enable_tensor_checker`, even with `enable=False`. Before
    any are given, the first NaN or infinity raises `NumericsError`.
    """
    if isinstance(func, type | torch.nn.Module):
        raise TypeError("check_layer_numerics decorates a module's forward, not the module")
    layer = getattr(func, "__qualname__", "").removesuffix(".forward").rpartition(".")[2]

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        config, first = _latest, compat.next_sequence_nr()
        with contextlib.nullcontext() if _switch.is_on else Guard(config):
            result = func(*args, **kwargs)
        # A dispatch mode cannot be entered midway through backward, so hooks stand in for it.
        for node in _nodes(result, range(first, compat.next_sequence_nr())):
            op = _op_of(node)
            if not (config.skips(op, None) and config.skips(f"{op}_grad", None)):
                node.register_hook(functools.partial(_check_gradients, config, op, layer))
        return result

    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        eager = torch.compiler.disable(run) if torch.compiler.is_compiling() else run
        return eager(*args, **kwargs)

    return checked


def _nodes(result: object, numbers: range) -> Iterator[Any]:
    """Yield the autograd nodes behind `result` that have these sequence numbers."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(result)]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen and (compat.sequence_nr(node) or 0) in numbers:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def _op_of(node: Any) -> str:
    """`NativeLayerNormBackward0` is `native_layer_norm`."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()


def _check_gradients(
    config: GuardConfig, op: str, layer: str, made: tuple[Tensor | None, ...], given: object
) -> None:
    if not _switch.is_on:
        for gradient in tensors_in(made):
            check_numerics(gradient, f"{op}_grad", layer, config.level, config.dump_dir)
