"""Turns the patches' reports into phases, and calls a handler for each event that counts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.core.phase import READ_NO_TENSOR, REPORTED, REPORTED_IF_PROBING, TRANSITIONS, Phase
from amp_guard.core.registry import ALWAYS_ROOTS, is_root
from amp_guard.hooks import compat
from amp_guard.hooks.hiding import hide_from_dynamo, uncompiled
from amp_guard.hooks.modes import ModeStack
from amp_guard.hooks.patches import Arguments, Event, thread
from amp_guard.trace.tracer import Tracer
from amp_guard.vocabulary.errors import NumericsError, RankError
from amp_guard.vocabulary.notices import own_failure, warn_once

Finish = Callable[[Any, bool], None]
"""Called with a wrapped function's result, and whether it returned at all."""
Handler = Callable[[Any, Any, Any], Finish | None]
"""Called with the wrapped function and its arguments."""
Token = tuple[Finish | None, Phase | None, int | None]
"""What to call at the end, the phase to go back to, and the recorder's place on torch's stack."""

_MODULE, _OPTIMIZER_STEP, _SCALER_STEP = Event.MODULE, Event.OPTIMIZER_STEP, Event.SCALER_STEP
_UPDATING = Phase.UPDATING
_mode_depth, _pop_mode = compat.function_depth, compat.pop_function_mode
_push_mode = compat.push_function_mode


class Router:
    """Owns the phase. Tokens are the stack of outer phases, so that closures and backward nest.

    The recorder is on torch's mode stack only while the loop's own code runs. A handler is not
    recorded, traced or compiled, and raises only what the user is due.
    """

    def __init__(
        self,
        modes: ModeStack[Tracer],
        handlers: Mapping[Event, Handler],
        phase: Phase,
    ) -> None:
        self.phase, self.is_busy = phase, False
        self._modes, self._recorder = modes, modes.recorder
        self._handlers: dict[Event, Handler | None] = {**dict.fromkeys(Event), **handlers}
        self._reported = REPORTED
        self._step_frame: FrameType | None = None
        """Of the `step` of the optimizer that is running. If that raises, no hook says so."""
        self._step_token: Token | None = None
        """None while the optimizer is in its closure."""

    def report_inner_modules(self, wanted: bool) -> None:
        self._reported = REPORTED_IF_PROBING if wanted else REPORTED
        thread.reported = self._reported[self.phase]

    def close(self) -> None:
        self._handlers = dict.fromkeys(Event)
        self._step_frame = self._step_token = None

    @uncompiled
    def shielded(self, function: Callable[..., Any], *args: Any) -> None:
        """Run a handler for something that starts no phase."""
        above = self._modes.pause() if _mode_depth() else None
        was_busy, self.is_busy = self.is_busy, True
        try:
            function(*args)
        except Exception as error:
            if _is_for_the_user(error):
                raise
        finally:
            self.is_busy = was_busy
            if above is not None:
                self._modes.resume(above)

    @uncompiled
    def begin(self, event: Event, function: Any, args: Any, kwargs: Any) -> Token | None:
        if self.is_busy:
            return None  # The guard's own call, as when it writes a dump.
        if self._step_token is not None:
            self.end_step_that_raised()
        outer = self.phase
        phase = TRANSITIONS[outer].get(event)
        top = _pop_mode() if _mode_depth() else None
        above = 0 if top is self._recorder else top and self._modes.pause(top)
        token, self.is_busy = None, True
        try:
            is_inner = event is _MODULE and not (
                phase and (id(function) in ALWAYS_ROOTS or is_root(function))
            )
            if is_inner or (phase is None and event is Event.FUNCTION):
                handler = self._handlers[Event.INNER_MODULE if is_inner else Event.INNER_FUNCTION]
                finish = handler(function, args, kwargs) if handler else None
                return (finish, None, None) if finish else None
            if phase is None:
                return None
            if event not in READ_NO_TENSOR and compat.is_capturing():
                _say_what_is_captured()
                return None
            # A scaler's step inside an optimizer's closure is a part of that optimizer's step.
            handler = None if self._step_frame and event is _SCALER_STEP else self._handlers[event]
            token = handler(function, args, kwargs) if handler else None, outer, above
            self.phase, thread.reported = phase, self._reported[phase]
            return token
        except Exception as error:
            if _is_for_the_user(error):
                raise
            return None
        finally:
            self.is_busy = False
            if token is None:
                self._modes.resume(above)

    @uncompiled
    def end(self, token: Token, result: Any, ok: bool) -> None:
        finish, outer, above = token
        if thread.listener is not self:
            return  # The block has ended inside the call.
        try:
            if self._step_token is not None:
                self.end_step_that_raised()
            if outer is None:
                above = self._modes.pause()
            else:
                self.phase, thread.reported = outer, self._reported[outer]
            if finish is not None:
                self.is_busy = True
                finish(result, ok)
        except Exception as error:
            if outer is not None:
                self.phase, thread.reported = outer, self._reported[outer]
            if _is_for_the_user(error):
                raise
        finally:
            self.is_busy = False
            if above == 0:
                _push_mode(self._recorder)
            else:
                self._modes.resume(above)

    @uncompiled
    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any:
        if self._step_token is not None:
            self.end_step_that_raised()
        if self.phase is _UPDATING or self._step_frame is not None:
            # Inside a scaler's step, or one optimizer inside another.
            if self.phase is _UPDATING and (handler := self._handlers[Event.INNER_STEP]):
                self.shielded(handler, optimizer, *call)
            return None
        args, kwargs = call
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._step_token = self.begin(_OPTIMIZER_STEP, optimizer, callable(closure), None)
        if self._step_token is None:
            return None
        self._step_frame = frame
        if not callable(closure):
            return None
        followed = self._following(closure, frame)
        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, {**kwargs, "closure": followed}

    @uncompiled
    def step_ends(self, frame: FrameType | None) -> None:
        token, running = self._step_token, self._step_frame
        if token and running and (running is frame or not compat.is_on_stack(running)):
            self._step_frame = self._step_token = None
            self.end(token, None, True)

    def end_step_that_raised(self) -> None:
        self.step_ends(None)

    def _following(self, closure: Callable[..., Any], frame: FrameType) -> Callable[..., Any]:
        """A closure is the loop's own code, so the optimizer's phase is left while it runs."""
        key = id(frame)

        def followed(*args: Any, **kwargs: Any) -> Any:
            token, self._step_token = self._step_token, None
            if token is None or id(self._step_frame) != key:
                self._step_token = token
                return closure(*args, **kwargs)
            try:
                self.end((None, token[1], token[2]), None, True)
                if handler := self._handlers[Event.CLOSURE_CALL]:
                    self.shielded(handler, closure, args, kwargs)
                result = closure(*args, **kwargs)
                self._step_token = self.begin(Event.CLOSURE_RETURN, closure, args, kwargs)
                return result
            finally:
                if self._step_token is None:
                    self._step_frame = None

        hide_from_dynamo(followed.__code__, callees=False)
        return followed


def _is_for_the_user(error: Exception) -> bool:
    """Any other is the guard's own failure, which is said once and ends nothing."""
    if isinstance(error, NumericsError | RankError):
        # The frames that it has come through are ours, and hold the step's tensors.
        error.__traceback__ = None
        return True
    own_failure("a check failed, and was left out", error)
    return False


def _say_what_is_captured() -> None:
    if measure.capturing():
        warn_once("what is captured in a CUDA graph is not checked.")
    elif compat.in_functorch():
        warn_once("code inside torch.func transforms is not recorded, so it is not replayed.")
