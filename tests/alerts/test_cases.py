"""The ten cases that need no audit. Each twin is its run with the alert's advice followed."""

import contextlib
import math
from pathlib import Path

import pytest

import amp_guard
from amp_guard import measure
from tests.alerts.loops import CASES, load
from tests.support import line_of

# The kind, and the words of the advice that the twin follows.
EXPECTED = {
    "adapter_gradients_cleaned_every_step": ("no_progress", "clamp the op's input"),
    "averaged_model_halved_for_validation": ("spoilt_state", "under autocast"),
    "averaged_weights_stuck_in_bfloat16": ("lost_updates", "keep the average in float32"),
    "carried_state_outlives_skipped_batch": ("no_progress", "reset it when you skip"),
    "clipped_while_still_scaled": ("clipped_while_scaled", "scaler.unscale_(optimizer)"),
    "every_update_skipped_by_the_loop": ("no_progress", "lower that"),
    "gradient_norm_overflow_zeroes_update": ("no_progress", "compute that norm in float32"),
    "norm_gains_never_leave_one": ("lost_updates", "keep the weights in float32"),
    "one_autocast_around_the_loop": ("stale_autocast_cache", "cache_enabled=False"),
    "resumed_with_halved_moments": ("spoilt_state", "never in float16"),
}
# These twins have other data, so the advice is put into the faulty run's source.
EDITS = {
    "adapter_gradients_cleaned_every_step": (
        "self.gain.to(h.dtype)",
        "self.gain.clamp(max=6e4).to(h.dtype)",
    ),
    "averaged_model_halved_for_validation": (
        "average.half()  # origin\n                with torch.no_grad():\n"
        "                    average(held_out.half())",
        "with torch.no_grad(), torch.autocast('cpu', dtype=torch.bfloat16):\n"
        "                    average(held_out)",
    ),
    "carried_state_outlives_skipped_batch": (
        "                continue",
        "                state = torch.zeros(2, 8, 8)\n                continue",
    ),
}


def run(build, fixed):
    model, train = build(fixed)
    with amp_guard.check(max_dumps=0) as guard:
        losses = train()
        model.zero_grad()  # Bad gradients that outlive the block may yet be applied.
    assert guard.incidents == []
    return guard.alerts, losses, train


def damage(losses, train):
    """Of the case's own measure, or else the last loss over the first."""
    held = (cell.cell_contents for cell in train.__closure__)
    average = [m for m in held if getattr(m, "training", True) is False]
    if average:
        return average[0][1].running_var.max().item()
    return getattr(train, "damage", losses[-1] / losses[0] if losses[-1] < math.inf else math.inf)


def test_every_case_is_tested_here_or_needs_the_audit():
    assert set(EXPECTED) == {p.stem for p in CASES if not hasattr(load(p.stem), "NEEDS_AUDIT")}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_fault_is_named_and_its_advice_cures_the_run(name):
    case, (kind, words) = load(name), EXPECTED[name]
    with measure.defer_on_cpu() if len(name) % 2 else contextlib.nullcontext():
        (alert,), losses, train = run(case.build, False)
    assert alert.cause == kind
    assert (
        line_of(alert) == "origin"
        or (alert.module is not None and alert.module == case.EXPECT["module"])
        or case.EXPECT["name"] in alert.harmed_names[0]
    )
    assert words in " ".join(alert.advice)

    if name in EDITS:
        text, namespace = Path(case.__file__).read_text(), {}
        assert text.count(EDITS[name][0]) == 1
        exec(text.replace(*EDITS[name]), namespace)
        alerts, cured, cured_train = run(namespace["build"], False)
        assert run(case.build, True)[0] == []
    else:
        alerts, cured, cured_train = run(case.build, True)
    assert alerts == []
    assert damage(cured, cured_train) < 0.7 * damage(losses, train)
