"""`debugger=True`: a breakpoint where the dump's blamed line makes its bad value again."""

import bdb
import inspect
import linecache
import ntpath
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from amp_guard.core.view import StepView
from amp_guard.hooks import call_sites, compat, patches
from amp_guard.trace.events import BirthKind, OpEvent, Taint
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation
from amp_guard.trace.tracer import Tracer
from amp_guard.vocabulary.notices import logger
from amp_guard.vocabulary.records import Incident


class _Scope(NamedTuple):
    """The blamed line, and its variables as they were when it ran an op."""

    code: CodeType
    line: int
    globals: dict[str, Any]
    locals: dict[str, Any]


class Debugger:
    """Owns the blamed line's variables, since its frame is gone by the time of a backward fault."""

    def __init__(self, blamed: Incident, view: StepView, on_quit: Callable[[], None]) -> None:
        self._blamed, self._view, self._on_quit = blamed, view, on_quit
        self._scopes: dict[int | None, _Scope] = {}
        """By the sequence number of the op's autograd node."""
        self._running: tuple[_Scope | None, OpInvocation] | None = None
        self._observer: Any = None
        self.has_stopped = False

    def watch(self, tracer: Tracer) -> None:
        """The monitor sets the tracer up anew whenever the step's number changes."""
        if tracer.observer != self._see and not self.has_stopped:
            self._observer, tracer.observer = tracer.observer, self._see
            tracer.intercept = self._before_op  # type: ignore[method-assign]
            tracer.intercepts, tracer.queue.may_defer = True, False

    def _before_op(self, call: OpInvocation) -> None:
        frame = inspect.currentframe()
        while frame is not None and not call_sites.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        scope = None
        if frame is not None and not self.has_stopped and self._is_blamed(frame):
            scope = _Scope(frame.f_code, frame.f_lineno, frame.f_globals, dict(frame.f_locals))
            self._scopes.setdefault(compat.next_sequence_nr() - 1, scope)
        self._running = scope, call

    def _is_blamed(self, frame: FrameType) -> bool:
        """The file may have moved, and lines may have been added, since the dump was written."""
        blamed, code = self._blamed.frame, frame.f_code
        if blamed is None or self._blamed.op is None:
            return True
        is_same_file = ntpath.basename(blamed.file) == ntpath.basename(code.co_filename)
        if not is_same_file or blamed.function != code.co_qualname:
            return False
        source = linecache.getline(code.co_filename, frame.f_lineno).strip()
        return frame.f_lineno == blamed.line or source == (blamed.source or "").strip()

    def _see(self, event: OpEvent, taint: Taint | None) -> None:
        if taint is not None and taint.birth.event is event and self._running is not None:
            scope, call = self._running
            if event.origin.derivative:
                scope = self._scopes.get(compat.sequence_nr(compat.current_node()))
            if scope is not None and not self.has_stopped and self._is_the_birth(event, taint):
                self._stop(scope, event, call)
        if self._observer is not None:
            self._observer(event, taint)

    def _is_the_birth(self, event: OpEvent, taint: Taint) -> bool:
        blamed, origin = self._blamed, event.origin
        if blamed.op is None or blamed.phase == origin.phase == "optimizer":
            return taint.birth.kind in (BirthKind.MADE, BirthKind.OUTSIDE)
        module = self._view.names().module(origin.blamed)
        return (origin.op, module) == (blamed.op, blamed.module)

    def _stop(self, scope: _Scope, event: OpEvent, call: OpInvocation) -> None:
        self.has_stopped, self._scopes = True, {}
        # The tracer's copies are from before an op that works in place.
        copies = [operand.tensor for operand in event.inputs if operand.tensor is not None]
        inputs = copies or tensors_in((call.args, call.kwargs))
        derivative = f", in the derivative of {event.origin.op}" if event.origin.derivative else ""
        logger.warning(
            "amp_guard: stopped at the blamed line. op_inputs and op_output are those of aten.%s%s",
            event.info.name,
            derivative,
        )
        names = scope.locals | {"op_inputs": inputs, "op_output": call.result}
        try:
            with patches.unobserved():
                exec(_breakpoint_at(scope), scope.globals, names)
        except bdb.BdbQuit:
            self._on_quit()


def _breakpoint_at(scope: _Scope) -> CodeType:
    """Code whose frame has the blamed line's file, function and line number."""
    source = "\n" * (scope.line - 1) + "breakpoint()"
    code = compile(source, scope.code.co_filename, "exec")
    return code.replace(co_name=scope.code.co_name, co_qualname=scope.code.co_qualname)
