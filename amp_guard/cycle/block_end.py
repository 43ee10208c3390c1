"""Judges, as a block ends, what no later step will."""

import math

import torch

from amp_guard.cycle import by_hand
from amp_guard.cycle.before_update import judge_without_optimizer
from amp_guard.cycle.checks import Check, LeftoverCheck
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.verdict import judge
from amp_guard.hooks import call_sites, compat


def settle(cycle: Cycle) -> None:
    by_hand.catch_up(cycle)
    window, block, tracer = cycle.window, cycle.block, cycle.tracer
    if window.backwards and len(cycle.blocks) > 1:
        # The outer block will see the update, or judge in its place.
        return None if cycle.waits_for_update() else judge(cycle)
    if window.backwards and cycle.covered:
        parameters: list[torch.Tensor] | None = [] if window.abandoned else None
        judge_without_optimizer(cycle, parameters, ranks=cycle.ranks(), may_drop=True)
        return _drop_unfinished(cycle)

    checks: list[Check] = window.state_checks(cycle.run, call_sites.here())
    if block.judges_leftovers and cycle.covered and not (block.trained or cycle.config.strict):
        if tracer is not None:
            tracer.resolve()
        checks.append(
            LeftoverCheck(cycle.tape, tracer.provenance if tracer else None, call_sites.here())
        )
    # Replicas come to the same verdict on an update, so a guard for each step need not ask twice.
    asks = block.agreements > 1 or (block.agreements == 1 and _is_sharded(cycle))
    judge(cycle, checks, ranks=cycle.ranks() if asks else None)


def judge_last_update(cycle: Cycle) -> None:
    """Its verdict would wait for the next step, and a checkpoint is about to be written."""
    if (cycle.late or cycle.carried) and not (cycle.window.backwards or _is_sharded(cycle)):
        judge(cycle)


def _is_sharded(cycle: Cycle) -> bool:
    return any(map(compat.is_sharded, cycle.trainable()))


def _drop_unfinished(cycle: Cycle) -> None:
    """The update lies beyond the block, and maybe beyond any: leave it nothing to apply."""
    window, run = cycle.window, cycle.run
    if not window.dropped:
        if not run.optimizers:
            run.dropped_in_a_row = 0
        for model, (holdings, _) in window.holdings.items() if cycle.config.skip_bad_steps else ():
            holdings.keep_while_accumulating(model)
        return
    window.restore()
    run.dropping = not window.abandoned
    for parameter in cycle.trainable() if run.dropping else ():
        if window.scale is None:
            parameter.grad = None
        elif parameter.grad is not None and parameter.grad.layout is torch.strided:
            # A scaler refuses to step without gradients, and skips a step with these.
            parameter.grad.detach().fill_(math.inf)
