"""The two torch modes of a guarded thread, and the shield around the guard's own code."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.replay.recorder import Recorder
from amp_guard.trace.tracer import Tracer
from amp_guard.vocabulary.errors import NumericsError, RankError
from amp_guard.vocabulary.notices import own_failure, warn_once

Function = TypeVar("Function", bound=Callable[..., Any])


def stands_down() -> bool:
    """Whether torch is capturing or transforming this code, and must not see ours."""
    if measure.capturing():
        warn_once("what is captured in a CUDA graph is not checked.")
        return True
    if compat.in_functorch():
        warn_once("code inside torch.func transforms is not recorded, so it is not replayed.")
        return True
    return torch.jit.is_tracing()


class Instruments:
    """The recorder is off torch's stack while it is lifted, so models run at full speed."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tracer: Tracer | None = None
        self._tracing = contextlib.ExitStack()
        self._wanted = False
        self._dispatch_depth = compat.dispatch_depth()
        self._lifts = 0
        self._shields = 0
        self._above: int | None = None
        self._open = True
        compat.insert_function_mode(recorder)

    def close(self) -> None:
        self._open = self.recorder.active = False
        compat.remove_function_mode(self.recorder)
        if self.tracer is not None:
            self.tracer.muted = True
            self.tracer = None
        self._tracing.close()

    def lift(self) -> None:
        self._lifts += 1
        if self._lifts == 1:
            # None if torch has it off the stack already, as it has while the mode handles a call.
            self._above = compat.remove_function_mode(self.recorder)

    def lower(self) -> None:
        self._lifts -= 1
        if self._lifts == 0 and self._above is not None and self._open:
            compat.insert_function_mode(self.recorder, self._above)

    def trace(self, wanted: bool) -> Tracer | None:
        """Turn live tracing on or off. Under somebody else's dispatch mode that has to wait."""
        self._wanted = wanted
        on = self.tracer is not None
        if on != wanted and compat.dispatch_depth() == self._dispatch_depth + on:
            if wanted:
                self._tracing.enter_context(compat.eager())
                self.tracer = self._tracing.enter_context(Tracer())
                self.tracer.muted = self._shields > 0
            else:
                self.tracer = None
                self._tracing.close()
        return self.tracer if wanted else None

    def rebase(self) -> None:
        """A block begins or ends here, so the dispatch modes below are not in the way."""
        if self.tracer is None:
            self._dispatch_depth = compat.dispatch_depth()

    def shield(self, function: Function) -> Function:
        """`function` is not recorded, traced or compiled, and raises only what the user is due."""

        @functools.wraps(function)
        def shielded(*args: Any) -> Any:
            self.lift()
            self._shields += 1
            if self.tracer is not None:
                self.tracer.muted = True
            try:
                return function(*args)
            except (NumericsError, RankError) as error:
                # The frames below this one are ours, and hold the step's tensors.
                error.__traceback__ = None
                raise
            except Exception as error:
                own_failure("a check failed, and was left out", error)
                return None
            finally:
                self._shields -= 1
                if self.tracer is not None:
                    self.tracer.muted = self._shields > 0 or not self._wanted
                self.lower()

        return shielded  # type: ignore[return-value]


_SHIELDED = next(c for c in Instruments.shield.__code__.co_consts if hasattr(c, "co_name"))
compat.hide_from_dynamo(_SHIELDED, callees=True)
