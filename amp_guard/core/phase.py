"""What a guarded thread is doing, and which events count while it does."""

import enum

from amp_guard.hooks.patches import Event


class Phase(enum.IntEnum):
    IDLE = enum.auto()
    """The loop's own code, or an optimizer's closure. Only this is recorded call by call."""
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    UPDATING = enum.auto()
    LOADING = enum.auto()
    """A DataLoader is making a batch, and may run a model to do so."""
    UTILITY = enum.auto()
    """Clipping, the scaler, `zero_grad` or `state_dict`."""


_STARTS = {
    **dict.fromkeys(Event, Phase.UTILITY),
    Event.MODULE: Phase.FORWARD,
    Event.FUNCTION: Phase.FORWARD,
    Event.BACKWARD: Phase.BACKWARD,
    Event.SCALER_STEP: Phase.UPDATING,
    Event.OPTIMIZER_STEP: Phase.UPDATING,
    Event.ZERO_STEP: Phase.UPDATING,
    Event.CLOSURE_RETURN: Phase.UPDATING,
    Event.NEXT_BATCH: Phase.LOADING,
}
# A model may train itself in its forward pass.
_NOT_IN_FORWARD = (Event.MODULE, Event.FUNCTION, Event.NEXT_BATCH, Event.CAST, Event.OTHER)

TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.IDLE: _STARTS,
    Phase.LOADING: _STARTS,
    Phase.FORWARD: {event: to for event, to in _STARTS.items() if event not in _NOT_IN_FORWARD},
    Phase.BACKWARD: {},
    Phase.UPDATING: {},
    Phase.UTILITY: {},
}
"""In each phase, the phase that an event starts. Other events change nothing, such as the backward
that a reentrant checkpoint runs inside another."""

READ_NO_TENSOR = frozenset({Event.ZERO_GRAD, Event.OTHER})
"""The events that can be followed even while a graph is being captured."""

REPORTED = {phase: frozenset(events) for phase, events in TRANSITIONS.items()}
"""The events that the patches report in each phase."""
# If an optimizer's `step` raises, only the next event shows that it is over.
REPORTED[Phase.UPDATING] = frozenset(Event)
_INNER = {Event.MODULE, Event.FUNCTION}
REPORTED_IF_PROBING = REPORTED | {Phase.FORWARD: REPORTED[Phase.FORWARD] | _INNER}
