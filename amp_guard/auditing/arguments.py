"""Checks what `audit` was handed, and says how to put it right."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.float32.widening import NARROW
from amp_guard.hooks import compat
from amp_guard.hooks.model_tree import is_a, unwrap
from amp_guard.state import isolated
from amp_guard.trace.nested import map_tensors
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.names import dtype_name

Step = Callable[[], Tensor]

# Every batch is held, and run several times. This stops a whole data set, or an endless one.
_MOST_BATCHES = 256
_EXAMPLE = "`lambda: criterion(model(x), y)`"


def narrow_dtype(dtype: torch.dtype | str) -> torch.dtype:
    for narrow in NARROW:
        if dtype_name(narrow) == dtype_name(dtype):
            return narrow
    raise OptionError(
        f"dtype={dtype!r} is not valid: autocast runs in torch.float16 or torch.bfloat16. "
        "Either audit also reports how the values fit float8."
    )


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"audit takes a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(unwrap(model), torch.jit.ScriptModule):
        raise TypeError("the model is TorchScript, which hides its modules. Audit the original.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise ValueError(f"{name} has no values yet. Initialise the model before the audit.")
    sharded = any(compat.is_sharded(weight) for weight in model.parameters())
    if sharded or any(is_a(module, "FullyShardedDataParallel") for module in model.modules()):
        raise ValueError("the model is sharded across ranks. Audit it before sharding it.")


def check_optimizer(optimizer: object, model: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
    if stepped.isdisjoint(model.parameters()):
        raise ValueError("the optimizer holds none of the model's weights.")


def steps_of(loss_fn: Callable[..., Tensor], batches: Iterable[Any] | None) -> list[Step]:
    """A function for each batch, which returns its loss."""
    _check_loss_fn(loss_fn, batched=batches is not None)
    if batches is None:
        return [loss_fn]

    def step(batch: Any) -> Tensor:
        # Fresh containers, since a loss function may `pop` its labels.
        return loss_fn(map_tensors(lambda tensor: tensor, batch))

    return [partial(step, batch) for batch in _listed(batches)]


def _check_loss_fn(loss_fn: object, *, batched: bool) -> None:
    if not callable(loss_fn):
        raise TypeError(
            "loss_fn must be a function that runs the model and returns the loss, such as "
            f"{_EXAMPLE}, not a {type(loss_fn).__name__}."
        )
    try:
        signature = inspect.signature(getattr(loss_fn, "forward", loss_fn), follow_wrapped=False)
    except (TypeError, ValueError):
        return  # a builtin need not have one
    try:
        signature.bind(*[None] * batched)
    except TypeError as error:
        rule = "with batches=, loss_fn is called with one batch"
        if not batched:
            rule = f"without batches=, loss_fn is called with no arguments, like {_EXAMPLE}"
        raise TypeError(f"{rule}. This one cannot be: {error}.") from None


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"batches takes a list of batches, not a {type(batches).__name__}. "
            "For one batch, pass `[batch]`."
        )
    if operator.length_hint(batches) <= _MOST_BATCHES:
        # A DataLoader draws its seed from the global generator.
        with isolated(logs_writes=False):
            listed = list(itertools.islice(batches, _MOST_BATCHES + 1))
        if not listed:
            raise ValueError("batches is empty, so there is nothing to audit.")
        if len(listed) <= _MOST_BATCHES:
            return listed
    raise ValueError(
        f"batches holds more than {_MOST_BATCHES}, and each would be run several times. "
        "Pass a few, such as `itertools.islice(loader, 8)`."
    )


def run_step(step: Step, weights: Iterable[Tensor]) -> Tensor:
    """The loss, once it is known to come from a forward pass and nothing more."""
    first_node = compat.next_sequence_nr()
    try:
        loss = step()
    except StopIteration as error:
        raise ValueError("loss_fn is called several times, and ran out: pass batches=.") from error
    if not isinstance(loss, Tensor):
        hint = " Return its `.loss`." if hasattr(loss, "loss") else ""
        if isinstance(loss, dict) and not hint and "loss" in loss:
            hint = ' Return its `["loss"]`.'
        raise TypeError(f"loss_fn must return a tensor, not a {type(loss).__name__}.{hint}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            "loss_fn must return one floating-point number, "
            f"not a {loss.dtype} tensor of shape {tuple(loss.shape)}."
        )
    if loss.grad_fn is not None and first_node and first_node == compat.next_sequence_nr():
        raise ValueError(f"loss_fn returns an old loss. It must run the model, like {_EXAMPLE}.")
    if any(weight.grad is not None for weight in weights):
        raise ValueError("loss_fn calls backward itself. Leave that to the audit.")
    return loss
