"""Updates that no optimizer reports: those that a loop writes itself, or has compiled."""

import torch

from amp_guard.cycle.after_update import finish_step
from amp_guard.cycle.before_update import judge_without_optimizer
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.verdict import judge
from amp_guard.vocabulary.notices import warn_once


def before_parameter_write(cycle: Cycle, parameter: torch.Tensor) -> None:
    window = cycle.window
    if window.backwards and not window.updated_by_hand and not window.abandoned:
        window.updated_by_hand = True
        if not cycle.run.optimizers and not cycle.ranks():
            judge_without_optimizer(cycle)
    by_hand = window.backwards and not cycle.run.optimizers
    if cycle.instruments.recorder.records_parameter_writes and not by_hand:
        window.written[id(parameter)] = parameter


def catch_up(cycle: Cycle) -> None:
    """Count an update that the loop made by hand, or that was compiled, as a step."""
    window = cycle.window
    if not window.backwards or cycle.run.optimizers:
        return
    if not (window.updated_by_hand or window.updated_unseen):
        return
    if not window.updated_by_hand and not cycle.run.hidden_updates:
        cycle.run.hidden_updates = True
        warn_once(
            "the weights are updated where the guard cannot see it, as in a compiled step. "
            "Gradients are judged after each backward, and no step can be dropped."
        )
    try:
        if cycle.covered and window.waiting:
            judge(cycle)
    finally:
        finish_step(cycle, None, window.site, had_state=False)
