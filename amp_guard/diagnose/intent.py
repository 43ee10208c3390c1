"""Whether a non-finite buffer, weight or output is what its author wanted."""

import os

from amp_guard import measure
from amp_guard.diagnose.harm import Hurt, Victim
from amp_guard.trace import ops
from amp_guard.trace.events import Kind, Mark
from amp_guard.trace.ledger import is_mask

_METRICS = f"{os.sep}torchmetrics{os.sep}"


def is_meant(victim: Victim, kind: Hurt, *, reproduced: bool) -> bool:
    """`reproduced`: it came out non-finite in a replay too."""
    mark = victim.mark
    if mark is not None and mark.birth.kind is Kind.DELIBERATE:
        # An optimizer is handed such a constant only by mistake, as by a broken schedule.
        return mark.birth.event.origin.phase != "optimizer"
    if kind in (Hurt.OUTPUT, Hurt.LEFTOVER):
        if mark is None:
            # No op made it: it is a view or a copy of data, such as labels with gaps.
            return reproduced or kind is Hurt.LEFTOVER
        unwritten = kind is Hurt.LEFTOVER and mark.birth.kind is Kind.UNINITIALISED
        return unwritten or _is_handed_on(mark) or _is_a_metric(mark)
    if kind is not Hurt.STATE or victim.tensor is None:
        return False
    stats = measure.scan_stats([victim.tensor]).stats(0)
    if is_mask(stats):
        return True
    if mark is not None:
        return False
    # With no birth to go by: an infinity set between steps, or in every place, is a reset.
    was_set = victim.before is not None and not measure.is_finite(victim.before)
    return not stats.num_nan and (was_set or stats.num_inf == stats.numel)


def _is_handed_on(mark: Mark) -> bool:
    source = mark.birth.source
    is_data = mark.birth.kind is Kind.OUTSIDE and source is not None and not source.is_parameter
    return is_data and all(ops.only_moves(step.origin.op) for step in mark.path())


def _is_a_metric(mark: Mark) -> bool:
    """NaN is how torchmetrics says that a class never came up."""
    return any(_METRICS in code.co_filename for code, _ in mark.birth.event.origin.site.stack)
