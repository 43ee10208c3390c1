"""Gathers what must be judged while the weights are still good."""

import weakref

import torch
from torch.optim import Optimizer

from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.gradients import GradientCheck, Scaling, parameters_of
from amp_guard.cycle.ranks import Ranks
from amp_guard.cycle.state_checks import Baseline, UpdateCheck
from amp_guard.cycle.verdict import judge
from amp_guard.hooks import model_tree
from amp_guard.hooks.call_sites import Site


def judge_update(
    cycle: Cycle, optimizer: Optimizer, site: Site, scaling: Scaling | None, *, again: bool
) -> None:
    """`again`: the optimizer has called its closure before, and has moved the weights since."""
    window, run, last = cycle.window, cycle.run, cycle.last_update
    is_new = optimizer not in run.optimizers
    partners = run.optimizers.setdefault(optimizer, weakref.WeakSet())
    first, shares_step = last and last.optimizer(), False
    if last and first is not None and first is not optimizer and first in run.optimizers:
        run.optimizers[first].add(optimizer)
        window.incident, window.dropped, shares_step = last.incident, last.dropped, True
    if cycle.config.level == 0 and not window.dropped:
        # The loop has caught the error, and is about to apply the gradients all the same.
        window.incident = None
    if not cycle.covered:
        if cycle.config.covers(run.step - 1) and not again:
            # The verdict on the last covered update has waited for this step.
            judge(cycle, ranks=cycle.ranks())
        return
    own, others = parameters_of([optimizer]), parameters_of(partners)
    if own and (is_new or not (window.models or shares_step)):
        _find_hidden_model(cycle, own, search=is_new)
    unclaimed = _unclaimed(cycle) if is_new and window.backwards else []
    cycle.seal(own, scaled=scaling is not None and scaling.found_inf is None)
    if scaling is None and (others or unclaimed):
        window.gradients.seal([*others, *unclaimed], scaled=False)
    gradients = GradientCheck(
        window.gradients,
        own,
        site,
        scale=window.scale_scan,
        scaling=scaling,
        partners=others,
        unclaimed=unclaimed,
    )
    if optimizer not in run.baselined:
        run.baselined.add(optimizer)
        window.waiting.insert(0, Baseline(UpdateCheck(run, optimizer, own, site)))
    if not again:
        _show_state(cycle, own, is_new)
    checks = window.state_checks(run, site)
    # Once an optimizer has moved the weights, it is too late to drop the step.
    may_drop = not (again or shares_step)
    judge(cycle, checks, gradients=gradients, ranks=cycle.ranks(), may_drop=may_drop)


def judge_without_optimizer(
    cycle: Cycle,
    parameters: list[torch.Tensor] | None = None,
    ranks: Ranks | None = None,
    may_drop: bool = False,
) -> None:
    window = cycle.window
    parameters = cycle.trainable() if parameters is None else parameters
    cycle.seal(parameters, scaled=True)
    scaling = None if window.scale is None else Scaling(None, cycle.config.min_scale)
    gradients = GradientCheck(
        window.gradients, parameters, window.site, scale=window.scale_scan, scaling=scaling
    )
    checks = window.state_checks(cycle.run, window.site)
    judge(cycle, checks, gradients=gradients, ranks=ranks, may_drop=may_drop)


def before_strict_norm(cycle: Cycle, gradients: list[torch.Tensor]) -> None:
    """Clipping would raise first, and could not say where the value came from."""
    window = cycle.window
    if not window.backwards or window.gradients.seals or window.scale is not None:
        return
    clipped = set(map(id, gradients))
    parameters = [p for p in cycle.trainable() if id(p.grad) in clipped]
    judge_without_optimizer(cycle, parameters, ranks=cycle.ranks(), may_drop=True)
    for gradient in gradients if window.dropped else ():
        gradient.detach().zero_()


def _unclaimed(cycle: Cycle) -> list[torch.Tensor]:
    """The step's parameters that no optimizer seen so far updates."""
    claimed = set(map(id, parameters_of(cycle.run.optimizers)))
    return [p for p in cycle.window.parameters() if id(p) not in claimed]


def _find_hidden_model(cycle: Cycle, parameters: list[torch.Tensor], *, search: bool) -> None:
    """The optimizer's model may have run inside compiled code, or before the block."""
    window = cycle.window
    found = [*cycle.run.models]
    if search:
        if any(parameter is parameters[0] for parameter in window.parameters()):
            return
        compiled = any(entry.is_compiled_function for entry in cycle.tape.entries)
        # The search is slow, and a loop may well train a bare tensor beside its model.
        owner = model_tree.owner_of(parameters[0]) if compiled or not window.models else None
        found = [] if owner is None else [owner]
    for model in found:
        cycle.adopt(model, trained=True)
        if window.backwards:
            cycle.note_hidden(model)
            window.hold(model, cycle.run, every_buffer=False, late=True)


def _show_state(cycle: Cycle, own: list[torch.Tensor], is_new: bool) -> None:
    if cycle.is_shown("buffers"):
        buffers = [buffer for model in cycle.window.models for buffer in model.buffers()]
        cycle.show("buffers", cycle.names(buffers), buffers)
    if cycle.is_shown("params"):
        # At its first step, other optimizers may have yet to show which parameters are theirs.
        parameters = [*own, *(p for p in _unclaimed(cycle) if not (is_new and p.requires_grad))]
        names = cycle.names(parameters)
        cycle.show("params", names, parameters)
        if cycle.watcher is not None:
            cycle.watcher.before_update(cycle.run.step, names, parameters)
            cycle.window.watched = names, parameters
