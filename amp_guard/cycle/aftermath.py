"""Explains an error of torch's own that a non-finite value has caused.

A distribution, a sampler or a factorisation refuses a NaN before there is any loss to judge.
"""

import contextlib
import re

from amp_guard.cycle import investigation, reporting
from amp_guard.cycle.cycle import Cycle
from amp_guard.diagnose.harm import Harm, Hurt, Victim
from amp_guard.evidence.message import render_message
from amp_guard.trace.modules import needs_all_ranks
from amp_guard.trace.replay import Recording, obstacle, replay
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
    mark = None
    # After a device-side assertion, nothing more can run.
    with contextlib.suppress(Exception):
        mark = replay(Recording(cycle.tape, list(window.models), window.old_buffers()), []).last
    if mark is None:
        return
    victim = Victim(f"the {type(error).__name__} above", None, mark=mark)
    finding = investigation.investigate(
        cycle, [Harm(Hurt.ERROR, cycle.run.step, mark.origin.site, [victim])]
    )
    if finding is not None:
        finding.incident.found_by = "replay"
        reporting.record(cycle, finding, None, stops=True)
        heading = "amp_guard: this is where the last non-finite value before that error was born."
        error.add_note(f"\n{heading}\n{render_message(finding.incident)}")
