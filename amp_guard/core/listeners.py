"""Keeps the schedule of a thread's listeners, and calls them."""

from collections.abc import Callable, Sequence

from amp_guard.core.context import Context
from amp_guard.core.listener import NEVER, Listener
from amp_guard.core.view import StepView
from amp_guard.vocabulary.errors import NumericsError, RankError
from amp_guard.vocabulary.notices import own_failure

Call = Callable[[Listener, StepView], None]


class Listeners:
    """Owns which listeners are on, and which of those want the present step."""

    def __init__(self, kinds: Sequence[type[Listener]], view: StepView) -> None:
        self._kinds, self.view = kinds, view
        self._of_run: list[Listener] = []
        self._on: Sequence[Listener] = ()
        """The same, on a step that is checked."""
        self.awake: Sequence[Listener] = ()
        self.due = 0
        """The step at which to ask them again."""

    def use_run(self, context: Context) -> None:
        """The options or the run have changed."""
        run, config = context.run, context.config
        self._of_run = [run.listener(kind) for kind in self._kinds if kind.is_on(config)]

    def follow_step_number(self, context: Context) -> None:
        step = context.run.step
        steps = [listener.next_step(step, context.config) for listener in self._of_run]
        self.due = max(min(steps, default=NEVER), step + 1)
        self._on = self._of_run if context.covered else ()
        self.awake = [each for each, at in zip(self._on, steps, strict=False) if at <= step]

    def ask_again(self) -> None:
        self.due = 0

    def clear(self) -> None:
        self._of_run, self._on, self.awake = [], (), ()

    def call_awake(self, call: Call) -> None:
        self._call(self.awake, call)

    def call_all(self, call: Call) -> None:
        self._call(self._on, call)

    def _call(self, listeners: Sequence[Listener], call: Call) -> None:
        """One that fails does not stop the others."""
        for listener in listeners:
            try:
                call(listener, self.view)
            except (NumericsError, RankError):
                raise
            except Exception as error:
                own_failure(f"a step was left out of the guard's {type(listener).__name__}", error)
