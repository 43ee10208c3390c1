"""Tensors that leave a model other than by `return`: through an attribute, or through a hook.

The recording takes such a tensor for an input. Its autograd node shows which call made it, and
which of the replay's tensors is its counterpart.
"""

from collections.abc import Iterable

import torch

from amp_guard.hooks import compat
from amp_guard.replay.calls import RecordedCall


def escaped(
    calls: list[RecordedCall], others: Iterable[object]
) -> dict[RecordedCall, list[torch.Tensor]]:
    """For each model call, what it made and the recording holds as if it had come from outside."""
    held = [*(tensor for call in calls for tensor, _ in call.inputs), *others]
    found: dict[RecordedCall, list[torch.Tensor]] = {}
    for tensor in held:
        if isinstance(tensor, torch.Tensor) and (number := _number(tensor)) is not None:
            for call in calls:
                if number in call.nodes:
                    found.setdefault(call, []).append(tensor)
    return found


def counterpart(
    tensor: torch.Tensor, shift: int, made: list[torch.Tensor], returned: list[torch.Tensor]
) -> torch.Tensor | None:
    """`shift` is how much later the replay's nodes are numbered, give or take cached casts."""
    expected = (_number(tensor) or 0) + shift
    alike = [other for other in made if _kind(other) == _kind(tensor)]
    if alike:
        return min(alike, key=lambda other: abs((_number(other) or 0) - expected))
    # Compiled code has one node for all its results, which eager code does not have.
    results = [other for other in returned if _kind(other)[1:] == _kind(tensor)[1:]]
    return results[0] if len(results) == 1 else None


def _number(tensor: torch.Tensor) -> int | None:
    return compat.sequence_nr(tensor.grad_fn)


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    node = tensor.grad_fn
    shape = None if tensor.is_nested else tensor.shape
    return node and (node.name(), tensor.output_nr), node is None, shape, tensor.dtype
