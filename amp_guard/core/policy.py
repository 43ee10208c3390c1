"""What to do about a failure. Nothing here changes anything."""

import enum
from typing import NamedTuple

from amp_guard.core.run_state import RunState
from amp_guard.diagnose.failure import FailureKind
from amp_guard.vocabulary.options import GuardConfig

# After this many harmful steps in a row, only every `_RETRY`th is diagnosed.
_STREAK, _RETRY = 3, 50


class Action(enum.IntEnum):
    """Where ranks differ, the largest holds."""

    CONTINUE = enum.auto()
    WARN = enum.auto()
    SKIP = enum.auto()
    DIAGNOSE = enum.auto()
    """Find the cause, and ask again."""
    RAISE = enum.auto()


class Reason(enum.IntEnum):
    REPEAT = enum.auto()
    """The fault of the step before goes on. It is counted, and is no new incident."""
    INCIDENT = enum.auto()
    WATCHPOINT = enum.auto()


class Decision(NamedTuple):
    action: Action
    reason: Reason = Reason.INCIDENT


class Fault(NamedTuple):
    """What is known of a step's most serious failure."""

    kind: FailureKind
    can_skip: bool
    """As far as is known, dropping the step would leave the run as if its batch had never come."""
    diagnosed: bool = False
    watch_action: str | None = None


class Situation(NamedTuple):
    before_update: bool
    """The weights have not moved, and the update can still be kept from happening."""
    dropped: bool
    reported: bool
    """This step has its incident already."""


def decide(fault: Fault, situation: Situation, run: RunState, config: GuardConfig) -> Decision:
    can_skip = situation.before_update and fault.can_skip
    if fault.watch_action is not None:
        # A watchpoint's own action holds, whatever `level` and `skip_bad_steps` say.
        otherwise = Action.SKIP if can_skip else Action.WARN
        action = Action.RAISE if fault.watch_action == "raise" else otherwise
        return Decision(action, Reason.WATCHPOINT)
    skips = can_skip and (situation.dropped or run.dropped_in_a_row < config.skip_bad_steps)
    if fault.diagnosed:
        otherwise = Action.RAISE if config.level == 0 else Action.WARN
        return Decision(Action.SKIP if skips else otherwise)
    if fault.kind in (FailureKind.STRICT, FailureKind.WATCHPOINT):
        return Decision(Action.DIAGNOSE)
    if situation.reported:
        return Decision(Action.CONTINUE)
    if config.level > 0 and _is_repeat(fault, run, skips):
        return Decision(Action.SKIP if skips else Action.WARN, Reason.REPEAT)
    return Decision(Action.DIAGNOSE)


def drops_batch(stage: str, harm: str, bad_before: int, config: GuardConfig) -> bool:
    """Whether the run outlives a bad output of validation, test or predict, which harms no weight.

    `bad_before` counts the bad batches that came just before this one.
    """
    return stage != "train" and harm == "output" and bad_before < config.skip_bad_steps


def _is_repeat(fault: Fault, run: RunState, skips: bool) -> bool:
    if run.latest is None:
        return False
    if run.ruined:
        return True
    alike = (run.latest.harm == "output") == (fault.kind.public == "output")
    return alike and not skips and run.streak >= _STREAK and run.streak % _RETRY > 0
