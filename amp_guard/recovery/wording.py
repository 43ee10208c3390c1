"""What an incident says of a repair, and of one that could not be made."""

import json
from collections.abc import Sequence

from amp_guard.core.policy import Action, Outcome, Reason, Repairs
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind
from amp_guard.vocabulary.numbers import counted, listed

_RAISED = "recover could not act, because the error ended the loop before the step could be dropped"
_RESET = "the non-finite state that the loop carries to the next step is set to zero"
_LET_IT_THROUGH = (
    "for recover to go on, let the value reach the loss with no error: use "
    "binary_cross_entropy_with_logits for binary_cross_entropy, pass validate_args=False to a "
    "distribution, or catch the error and go to the next batch"
)


def complete(
    diagnosis: Diagnosis, view: StepView, outcome: Outcome, state: Sequence[str], step: int | None
) -> Diagnosis:
    """Return the diagnosis with what `recover` does, or why it does nothing.

    `state` is what was said of the step alone: a repair makes the rest of those lines untrue.
    `step` is that of the snapshot that is put back.
    """
    config, repairs = view.config, outcome.repairs
    said = []
    if step is not None:
        said = [f"the weights, buffers and optimizer state are put back as before step {step:,}"]
    if outcome.decision.reason is Reason.REPAIR:
        said = said or ["the step is dropped"]
        if outcome.decision.action is Action.RESET:
            said.append(_RESET)
        if diagnosis.float32:
            said.append(_kept(diagnosis.float32))
            diagnosis = diagnosis.replace(advice=_advice(diagnosis, view))
        number = config.recover - (repairs.left or 0) + 1
        which = "the same data as repair" if repairs.is_same_data else "repair"
        said.append(f"training goes on ({which} {number} of at most {config.recover})")
    elif outcome.bad_batches:
        count, limit = outcome.bad_batches, max(config.skip_bad_steps, config.recover)
        said.append(f"the run goes on ({count} of at most {limit} bad batches in a row)")
    if said:
        diagnosis = diagnosis.replace(state=[*said, *state])
    if diagnosis.kind is FailureKind.ERROR:
        return diagnosis.adding(state=[_RAISED], advice=[_LET_IT_THROUGH])
    if repairs.left is None or outcome.decision.reason is Reason.REPAIR or outcome.skipped:
        return diagnosis
    return diagnosis.adding(state=[_why_not(diagnosis, view, repairs)])


def _kept(names: Sequence[str]) -> str:
    if list(names) == [""]:
        return "the whole model runs in float32 from now on"
    noun, verb = ("module", "runs") if len(names) == 1 else ("modules", "run")
    return f"{noun} {listed(names)} {verb} in float32 from now on"


def _advice(diagnosis: Diagnosis, view: StepView) -> list[str]:
    names = view.names()
    model = names.variable(names.models[diagnosis.float32_model])
    return [
        "where another program runs these weights, do the same (tried on this step):",
        f"  amp_guard.keep_float32({model}, {json.dumps(diagnosis.float32)})",
    ]


def _why_not(diagnosis: Diagnosis, view: StepView, repairs: Repairs) -> str:
    if repairs.is_alone:
        return "a repair takes every rank, and this one found the fault alone"
    if diagnosis.incurable:
        return "no repair would remove the cause"
    if not repairs.left:
        return f"the trouble has outlasted {counted(view.config.recover, 'repair')}"
    return "there is no good snapshot to go back to"
