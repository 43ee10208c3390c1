"""A hit as a sentence."""

from amp_guard.vocabulary.records import Hit

_SUBJECTS = {
    "loss": "the loss",
    "outputs": "the output of {}",
    "grads": "the gradient of {}",
    "params": "parameter {}",
    "buffers": "buffer {}",
}
_COUNTED = {"has_nan": "NaN", "has_inf": "inf", "overflow": "NaN or inf"}
_RELATIONS = {"gt": ">", "lt": "<", "ge": ">="}


def describe(hit: Hit) -> str:
    """One line: `watchpoint too_large at step 7: the gradient of fc.weight has max 12.5 > 10`."""
    head = f"watchpoint {hit.condition} at step {hit.step:,}"
    subject = _SUBJECTS[hit.target].format(hit.name or "the model")
    if hit.condition == "spike" and hit.target == "grads":
        subject = "the gradient norm"
    if hit.not_evaluated is not None:
        return f"{head}: {subject} was not evaluated, because {hit.not_evaluated}"
    return f"{head}: {subject} {_finding(hit)}"


def _finding(hit: Hit) -> str:
    if hit.condition in _COUNTED:
        return f"holds {hit.value:,.0f} {_COUNTED[hit.condition]}"
    if hit.condition == "not_changed":
        return f"did not change beyond its tolerance (mean absolute change {hit.value:.3g})"
    if hit.condition == "spike":
        return f"is {hit.value:.6g}, where its recent history allows {hit.limit:.6g}"
    statistic, _, relation = str(hit.parameter).rpartition("_")
    return f"has {statistic} {hit.value:.6g} {_RELATIONS[relation]} {hit.limit:.6g}"
