"""Explains an error of torch's own that a non-finite value has caused.

A distribution, a sampler or a factorisation refuses a NaN before there is any loss to judge.
"""

import contextlib
import re

from amp_guard.cycle import investigation, reporting
from amp_guard.cycle.cycle import Cycle
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.evidence.message import render_message
from amp_guard.hooks.model_tree import needs_all_ranks
from amp_guard.replay.player import ReplayInput, obstacle, replay
from amp_guard.vocabulary.errors import NumericsError

_SYMPTOMS = re.compile(
    r"\b(nan|infs?|non-?finite|invalid values)\b|between 0 and 1|positive.definite|converge",
    re.IGNORECASE,
)


def annotate(cycle: Cycle, error: BaseException) -> None:
    """The error stays what it is, and gains a note."""
    window = cycle.window
    if not isinstance(error, ValueError | RuntimeError) or isinstance(error, NumericsError):
        return
    if not (cycle.covered and _SYMPTOMS.search(str(error))) or window.incident is not None:
        return
    if obstacle(cycle.tape) or needs_all_ranks(window.models):
        return
    taint = None
    # After a device-side assertion, nothing more can run.
    with contextlib.suppress(Exception):
        taint = replay(ReplayInput(cycle.tape, list(window.models), window.old_buffers()), []).last
    if taint is None:
        return
    bad_tensor = BadTensor(f"the {type(error).__name__} above", None, taint=taint)
    diagnosis = investigation.investigate(
        cycle, [Failure(FailureKind.ERROR, cycle.run.step, taint.origin.site, [bad_tensor])]
    )
    if diagnosis is not None:
        diagnosis.incident.found_by = "replay"
        reporting.record(cycle, diagnosis, None, stops=True)
        heading = "amp_guard: this is where the last non-finite value before that error was born."
        error.add_note(f"\n{heading}\n{render_message(diagnosis.incident)}")
