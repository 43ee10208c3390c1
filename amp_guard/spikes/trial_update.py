"""What the pending update would do, worked out on copies."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from amp_guard import measure
from amp_guard.experiments import ReplayError, within_memory
from amp_guard.hooks import compat, patches
from amp_guard.replay.optimizer_step import stand_in_for

_SECOND_MOMENTS = "exp_avg_sq", "square_avg"


def updated_weights(
    optimizer: Optimizer,
    scale: float,
    rates: Sequence[float] | None = None,
    momentum_steps: int = 0,
) -> dict[int, Tensor]:
    """Return the weights by their ids, after the update and some more with no gradient.

    The state is copied for one parameter at a time, so this takes one copy of the weights.
    """
    # Without the wrapper that calls the user's hooks.
    step = inspect.unwrap(type(optimizer).step)
    if not step.__module__.startswith("torch.optim.") or isinstance(optimizer, LBFGS):
        raise ReplayError(f"{type(optimizer).__name__}.step may do more than update each weight")
    weights = {}
    with within_memory(), patches.unobserved(), compat.eager(), torch.no_grad():
        for number, group, parameter, gradient in _with_gradients(optimizer):
            twin = weights[id(parameter)] = nn.Parameter(parameter.detach().clone())
            state = {k: _copied(v) for k, v in optimizer.state.get(parameter, {}).items()}
            settings = {**group, "params": [twin]}
            if rates is not None and number < len(rates):
                now, rate = group["lr"], rates[number]
                settings["lr"] = torch.full_like(now, rate) if isinstance(now, Tensor) else rate
            stand_in = stand_in_for(optimizer, settings, {twin: state})
            twin.grad = gradient / scale
            for _ in range(1 + momentum_steps):
                step(stand_in)
                twin.grad.zero_()
            twin.grad = None
    return dict(weights)


def moment_growth(optimizer: Optimizer, scale: float) -> float | None:
    """Return the factor by which the update would raise the second moments of the median tensor."""
    gradients, moments, decays = [], [], []
    for _, group, parameter, gradient in _with_gradients(optimizer):
        state = optimizer.state.get(parameter, {})
        moment = next((state[key] for key in _SECOND_MOMENTS if key in state), None)
        decay = group["betas"][1] if "betas" in group else group.get("alpha")
        if isinstance(moment, Tensor) and moment.is_floating_point() and decay is not None:
            gradients.append(gradient)
            moments.append(moment)
            decays.append(float(decay))
    try:
        with measure.hidden():
            sums = [compat.local(moment).sum(dtype=torch.float32).cpu() for moment in moments]
    except NotImplementedError:  # Quantized moments support only their optimizer's ops.
        return None
    squares = measure.scan_norms(gradients).squares / scale / scale
    factors = [
        decay + (1 - decay) * float(new) / float(old)
        for decay, new, old in zip(decays, squares, sums, strict=True)
        if old > 0 and new > 0
    ]
    return median(factors) if factors else None


def _with_gradients(optimizer: Optimizer) -> Iterator[tuple[int, dict[str, Any], Tensor, Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        yield from ((number, group, p, p.grad) for p in group["params"] if p.grad is not None)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
