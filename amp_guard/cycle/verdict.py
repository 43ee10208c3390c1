"""Reads a step's numbers back in one go, agrees with the other ranks, and acts."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

from amp_guard import measure
from amp_guard.cycle import investigation, reporting
from amp_guard.cycle.checks import Check
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.gradients import GradientCheck
from amp_guard.cycle.ranks import Ranks
from amp_guard.diagnose.failure import Diagnosis, Failure, FailureKind
from amp_guard.hooks.model_tree import needs_all_ranks
from amp_guard.measure import Scan
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.records import Hit

_ORDER = [
    FailureKind.UPDATE,
    FailureKind.LOSS,
    FailureKind.GRADIENT,
    FailureKind.SCALE,
    FailureKind.STATE,
    FailureKind.OUTPUT,
    FailureKind.LEFTOVER,
]
# After this many harmful steps in a row, only every `_RETRY`th is looked into.
_STREAK = 3
_RETRY = 50


@dataclasses.dataclass
class _Reading:
    harms: list[Failure] = dataclasses.field(default_factory=list)
    hits: list[Hit] = dataclasses.field(default_factory=list)
    squared_norm: float | None = None
    squared_shards: float = 0.0


def judge(
    cycle: Cycle,
    checks: Sequence[Check] = (),
    *,
    gradients: GradientCheck | None = None,
    ranks: Ranks | None = None,
    may_drop: bool = False,
    with_last_update: bool = True,
    also_read: Sequence[Scan] = (),
) -> None:
    """Judge `checks` and all that was waiting. With `ranks`, every rank must be here too."""
    window, run = cycle.window, cycle.run
    found, window.early = [window.early], None
    checks = [*window.waiting, *checks, *filter(None, [gradients])]
    window.waiting = []
    if with_last_update:
        checks = [*cycle.late, *checks]
        found.insert(0, cycle.carried)
        cycle.late, cycle.carried = [], None

    reading = _Reading()
    with _going_on():
        _read_back(cycle, checks, also_read)
        _find_harms(cycle, checks, gradients, reading)
    # Only now: on a GPU it is the read-back that waits for the slowest rank's gradients.
    if ranks is not None and not run.ranks_met:
        ranks.meet()
        run.ranks_met = True
    with _going_on():
        _evaluate_watches(cycle, ranks, reading)
    held = next(filter(None, found), None)
    acting = [hit for hit in reading.hits if hit.action != "warn" and hit.not_evaluated is None]
    harmful, alarmed = bool(reading.harms or held), bool(acting)
    if ranks is not None:
        cycle.block.agreements += 1
        mine = [harmful, alarmed, window.overflowed, reading.squared_shards]
        harms, alarms, overflows, reading.squared_shards = ranks.sum(mine)
        harmful, alarmed, window.overflowed = harms > 0, alarms > 0, overflows > 0
    if reading.squared_norm is not None:
        window.grad_norm = math.sqrt(reading.squared_norm + reading.squared_shards)

    reporting.report_hits(cycle, reading.hits)
    if harmful:
        _act_on_harm(cycle, reading.harms, held, ranks, may_drop)
    if alarmed:
        reporting.act_on_hits(cycle, acting, ranks, may_drop=may_drop and window.restorable)


@contextlib.contextmanager
def _going_on() -> Iterator[None]:
    """After a failure of ours, the other ranks must not be left waiting in a collective."""
    try:
        yield
    except NumericsError:
        raise
    except Exception as error:
        own_failure("a step could not be checked", error)


def _read_back(cycle: Cycle, checks: Sequence[Check], others: Sequence[Scan]) -> None:
    window, tracer, lines = cycle.window, cycle.instruments.tracer, cycle.block.lines
    scans = [scan for check in checks for scan in check.scans()]
    scans += [*others, *window.probes.scans(), *filter(None, [window.scale_scan])]
    scans += tracer.pending() if tracer is not None else []
    scans += cycle.watcher.pending() if cycle.watcher is not None else []
    scans += lines.scans() if lines is not None else []
    if not all(scan.ready for scan in scans):
        measure.read_back(scans)
    if tracer is not None:
        tracer.resolve()
    if lines is not None:
        lines.flush()
    window.probes.digest()


def _find_harms(
    cycle: Cycle, checks: Sequence[Check], gradients: GradientCheck | None, reading: _Reading
) -> None:
    window = cycle.window
    harms = [harm for check in checks for harm in check.harms(cycle.run.step)]
    for harm in harms:
        harm.loss_scale = None if harm.kind is FailureKind.UPDATE else window.loss_scale
        harm.loss_is_bad = any(other.kind is FailureKind.LOSS for other in harms)
    reading.harms = sorted(harms, key=lambda harm: _ORDER.index(harm.kind))
    if gradients is not None:
        window.overflowed = gradients.overflowed
        reading.squared_norm, reading.squared_shards, window.grad_peak = gradients.sizes()
        if math.isnan(reading.squared_norm):
            reading.squared_shards = math.nan


def _evaluate_watches(cycle: Cycle, ranks: Ranks | None, reading: _Reading) -> None:
    if cycle.watcher is not None:
        gather = None if ranks is None else ranks.gather
        reading.hits = cycle.watcher.evaluate(overflowed=cycle.window.overflowed, gather=gather)


def _act_on_harm(
    cycle: Cycle, harms: list[Failure], held: Diagnosis | None, ranks: Ranks | None, may_drop: bool
) -> None:
    window, run, config = cycle.window, cycle.run, cycle.config
    latest = run.latest
    damaged = bool(held and held.ruined) or any(harm.kind is FailureKind.UPDATE for harm in harms)
    ruined = latest is not None and (run.ruined or damaged)
    drops = may_drop and run.dropped_in_a_row < config.skip_bad_steps
    persists = run.streak >= _STREAK and run.streak % _RETRY > 0 and not drops
    if persists and latest is not None and harms:
        persists = (latest.harm == "output") == (harms[0].kind.public == "output")
    # One incident a step: what follows from it is no news.
    reported = window.incident is not None
    known = reported or (config.level > 0 and latest is not None and (ruined or persists))
    if ranks is not None:
        # Validation is judged locally, so ranks may remember different things.
        knowns, ruins = ranks.sum([known, ruined])
        known, ruined = knowns == ranks.size, ruins > 0
    run.ruined = ruined
    if known:
        return None if reported or latest is None else reporting.count_again(cycle, latest)

    together = ranks if ranks is not None and needs_all_ranks(window.models) else None
    diagnosis = investigation.investigate(cycle, harms, together)
    diagnosis = held or diagnosis
    if ranks is not None:
        diagnosis = investigation.agree(diagnosis, ranks)
    if diagnosis is not None:
        reporting.report(cycle, diagnosis, ranks, may_drop=may_drop)
