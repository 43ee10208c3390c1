"""Updates that no optimizer reports: those that a loop makes itself."""

import torch

from amp_guard.cycle.after_update import finish_step
from amp_guard.cycle.before_update import judge_without_optimizer
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.state_checks import Baseline, WrittenCheck
from amp_guard.cycle.verdict import judge
from amp_guard.hooks.call_sites import NOWHERE
from amp_guard.vocabulary.notices import warn_once


def before_parameter_write(cycle: Cycle, parameter: torch.Tensor) -> None:
    window, run = cycle.window, cycle.run
    if window.backwards and parameter.requires_grad and not run.optimizers:
        if not (window.updated_by_hand or window.abandoned):
            window.updated_by_hand = True
            if cycle.ranks() is None:
                judge_without_optimizer(cycle)
    elif cycle.instruments.recorder.records_parameter_writes:
        window.written[id(parameter)] = parameter
        if id(parameter) not in run.written_before:
            # It may be of a model that never runs, such as a moving average.
            run.written_before.add(id(parameter))
            window.waiting.append(Baseline(WrittenCheck(run, [parameter], NOWHERE)))


def catch_up(cycle: Cycle) -> None:
    """Count an update that the loop made by hand as a step."""
    window = cycle.window
    if not window.backwards or cycle.run.optimizers:
        return
    if not (window.updated_by_hand or window.updated_unseen):
        return
    if not window.updated_by_hand and not cycle.run.hidden_updates:
        cycle.run.hidden_updates = True
        warn_once(
            "the weights are updated where the guard cannot see it, as by a custom kernel. "
            "Gradients are judged after each backward, and no step can be dropped."
        )
    try:
        if cycle.covered and window.waiting:
            judge(cycle)
    finally:
        finish_step(cycle, None, window.site, had_state=False)
