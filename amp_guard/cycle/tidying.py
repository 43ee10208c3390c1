"""Keeps the tape short where no update comes to release it: validation, inference, set-up."""

from amp_guard.cycle.checks import LeftoverCheck, OutputCheck
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.verdict import judge
from amp_guard.trace import sites
from amp_guard.trace.tape import Entry, ancestors

_ENTRIES, _MOST_ENTRIES = 2000, 20_000
_BYTES, _MOST_BYTES = 2**26, 2**30
_CALLS = 4
_IDLE_CALLS, _DEFERRED_IDLE_CALLS = 2, 4


class Tidier:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self.reset()

    def reset(self) -> None:
        self._entries, self._bytes, self._calls_left, self._idle_calls = _ENTRIES, _BYTES, _CALLS, 0

    def is_due(self) -> bool:
        tape = self._cycle.tape
        return len(tape.entries) >= self._entries or tape.held_bytes >= self._bytes

    def after_call(self, *, idle: bool, deferred: bool) -> None:
        self._calls_left -= 1
        self._idle_calls += idle
        if self._idle_calls >= (_DEFERRED_IDLE_CALLS if deferred else _IDLE_CALLS):
            self.tidy(with_verdict=True)
        elif self._calls_left <= 0 or self.is_due():
            self.tidy()

    def tidy(self, *, with_verdict: bool = False) -> None:
        cycle, tape, window = self._cycle, self._cycle.tape, self._cycle.window
        due = self.is_due()
        needed = tape.needed()
        idle = not window.backwards and not _calls(needed)
        leftovers = None
        if any(block.judges_leftovers and not block.trained for block in cycle.blocks):
            leftovers = LeftoverCheck(tape, None, sites.NOWHERE)
        if with_verdict or (idle and window.models):
            self._idle_calls = 0
            self._judge(leftovers, idle)
        slots = [s for c in window.waiting if isinstance(c, OutputCheck) for s in c.slots()]
        if leftovers is not None and (leftovers.scan.ready or due):
            slots += leftovers.bad_slots()
        wanted = {*needed, *ancestors(tape.entries, {slot.entry for slot in slots})}
        kept = [entry for entry in tape.entries if entry in wanted]
        if due or _calls(kept) < _calls(tape.entries):
            tape.keep(kept)
        if len(tape.entries) >= _MOST_ENTRIES or tape.held_bytes >= _MOST_BYTES:
            self._give_up()
        if idle and window.models and not window.dropped:
            cycle.open_window()
            cycle.window.models = {m: None for m in window.models if _calls(tape.entries)}
            if cycle.tracer is not None:
                cycle.tracer.end_step()
        self._entries = min(max(_ENTRIES, 2 * len(tape.entries)), _MOST_ENTRIES)
        self._bytes = min(max(_BYTES, 2 * tape.held_bytes), _MOST_BYTES)
        self._calls_left = max(_CALLS, _calls(tape.entries))

    def _judge(self, leftovers: LeftoverCheck | None, idle: bool) -> None:
        cycle, window = self._cycle, self._cycle.window
        if window.backwards and cycle.waits_for_update():
            # A loss that is waiting is for the update to judge.
            return
        checks = window.state_checks(cycle.run, window.site) if idle else []
        scans = [] if leftovers is None else leftovers.scans()
        judge(cycle, checks, with_last_update=cycle.ranks() is None, also_read=scans)

    def _give_up(self) -> None:
        cycle, window = self._cycle, self._cycle.window
        if cycle.ranks() is None:
            judge(cycle, may_drop=True)
            window.losses = []
        window.probes.unhook()
        cycle.tape.keep([])
        cycle.tape.gaps.add("the step was too long to record whole")


def _calls(entries: list[Entry]) -> int:
    return sum(entry.is_model for entry in entries)
