"""What `strict` and levels 2 and 3 do with each traced op."""

from amp_guard.cycle import investigation, reporting
from amp_guard.cycle.cycle import Cycle
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.hooks import patches
from amp_guard.trace.events import Birth, OpEvent, Origin, Taint
from amp_guard.vocabulary.records import Incident


class EachOp:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._step = -1
        self._verdicts: dict[Birth, Incident | None] = {}
        """For each birth of this step, its incident; None if the lists skip it."""

    def __call__(self, event: OpEvent, taint: Taint | None) -> None:
        cycle = self._cycle
        origin = event.origin if taint is None else taint.birth.event.origin
        skipped = cycle.config.skips(origin.op, self._module(origin), origin.phase)
        if not skipped and (lines := cycle.lines()):
            lines.note_op(event, self._module(event.origin))
        if taint is not None and cycle.config.strict:
            with patches.unobserved():
                self._judge(event, taint, skipped)

    def _judge(self, event: OpEvent, taint: Taint, skipped: bool) -> None:
        cycle, birth = self._cycle, taint.birth
        if self._step != cycle.run.step or len(self._verdicts) > 1000:
            self._step, self._verdicts = cycle.run.step, {}
        incident = self._verdicts.get(birth)
        if birth in self._verdicts and (incident is None or cycle.config.level or incident.skipped):
            if incident is not None:
                incident.count += 1
            return
        self._verdicts[birth] = None
        if skipped:
            origin = birth.event.origin
            return investigation.excuse(cycle, origin.op, self._module(origin))
        harm = Failure(
            FailureKind.STRICT,
            cycle.run.step,
            event.origin.site,
            [BadTensor("output", None, taint=taint)],
        )
        diagnosis = investigation.investigate(cycle, [harm])
        if diagnosis is None:
            return
        self._verdicts[birth] = diagnosis.incident
        if cycle.ranks() is not None and cycle.window.trained and cycle.config.level == 0:
            cycle.window.early = cycle.window.early or diagnosis
        else:
            may_drop = cycle.window.trained and event.origin.phase != "optimizer"
            reporting.report(cycle, diagnosis, may_drop=may_drop and cycle.ranks() is None)

    def _module(self, origin: Origin) -> str | None:
        site = origin.blamed
        return self._cycle.catalog().module(site) if site.modules else None
