"""Keeps the tape short where no update comes to release it: validation, inference, set-up."""

from amp_guard.cycle.checks import LeftoverCheck, OutputCheck
from amp_guard.cycle.cycle import Cycle, Limits
from amp_guard.cycle.verdict import judge
from amp_guard.hooks import call_sites
from amp_guard.replay.recording import RecordedCall, ancestors

_MOST_ENTRIES, _MOST_BYTES = 20_000, 2**30
_IDLE_CALLS, _DEFERRED_IDLE_CALLS = 2, 4


def is_due(cycle: Cycle) -> bool:
    tape, limits = cycle.tape, cycle.limits
    return len(tape.entries) >= limits.entries or tape.held_bytes >= limits.held_bytes


def after_call(cycle: Cycle, *, idle: bool, deferred: bool) -> None:
    """`idle`: the call made no graph."""
    limits = cycle.limits
    limits.calls_left -= 1
    limits.idle_calls += idle
    if limits.idle_calls >= (_DEFERRED_IDLE_CALLS if deferred else _IDLE_CALLS):
        tidy(cycle, with_verdict=True)
    elif limits.calls_left <= 0 or is_due(cycle):
        tidy(cycle)


def tidy(cycle: Cycle, with_verdict: bool = False) -> None:
    tape, window, limits = cycle.tape, cycle.window, cycle.limits
    due, needed = is_due(cycle), tape.needed()
    idle = not window.backwards and not _calls(needed)
    leftovers = None
    if any(block.judges_leftovers and not block.trained for block in cycle.blocks):
        leftovers = LeftoverCheck(tape, None, call_sites.NOWHERE)
    if with_verdict or (idle and window.models):
        limits.idle_calls = 0
        _judge(cycle, leftovers, idle)
    slots = [s for c in window.waiting if isinstance(c, OutputCheck) for s in c.slots()]
    if leftovers is not None:
        slots += leftovers.bad_slots() if leftovers.scan.ready or due else leftovers.slots()
    wanted = {*needed, *ancestors(tape.entries, {slot.entry for slot in slots})}
    kept = [entry for entry in tape.entries if entry in wanted]
    if due or _calls(kept) < _calls(tape.entries):
        tape.keep(kept)
    if len(tape.entries) >= _MOST_ENTRIES or tape.held_bytes >= _MOST_BYTES:
        _give_up(cycle)
    if idle and window.models and not window.dropped:
        cycle.open_window()
        cycle.window.models = dict(window.models) if _calls(tape.entries) else {}
        if cycle.tracer is not None:
            cycle.tracer.end_step()
    # Doubling, so that a tape that cannot be shortened is not looked through again and again.
    least = Limits()
    limits.entries = min(max(least.entries, 2 * len(tape.entries)), _MOST_ENTRIES)
    limits.held_bytes = min(max(least.held_bytes, 2 * tape.held_bytes), _MOST_BYTES)
    limits.calls_left = max(least.calls_left, _calls(tape.entries))


def _judge(cycle: Cycle, leftovers: LeftoverCheck | None, idle: bool) -> None:
    window = cycle.window
    if window.backwards and cycle.waits_for_update():
        return
    checks = window.state_checks(cycle.run, window.site) if idle else []
    scans = [] if leftovers is None else leftovers.scans()
    judge(cycle, checks, with_last_update=cycle.ranks() is None, also_read=scans)


def _give_up(cycle: Cycle) -> None:
    if cycle.ranks() is None:
        judge(cycle, may_drop=cycle.window.backwards > 0)
        cycle.window.losses = []
    cycle.window.probes.unhook()
    cycle.tape.keep([])
    cycle.tape.gaps.add("the step was too long to record whole")


def _calls(entries: list[RecordedCall]) -> int:
    return sum(entry.is_model for entry in entries)
