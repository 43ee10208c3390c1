"""The batches that a thread's loop was given, and which of them a step used."""

from dataclasses import dataclass
from typing import Any

from amp_guard.core.step import Step
from amp_guard.replay.state import RandomState


@dataclass(eq=False)
class MicroBatch:
    data: Any
    """As the loop got it, keys and strings included."""
    indices: list[Any] | None = None
    """In the dataset, one for each row."""
    epoch: int | None = None
    batch_index: int | None = None
    random: RandomState | None = None
    """As it was when the loop began to work on this batch."""


class Batches:
    """Owns the batches that may yet turn out to belong to a failed step."""

    def __init__(self) -> None:
        self._loaded: list[MicroBatch] = []

    def next_batch(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The handler of a DataLoader's `__next__`."""
        return self._note

    def _note(self, batch: Any, ok: bool) -> None:
        if ok:
            self._loaded = [*self._loaded[-63:], MicroBatch(batch)]

    def of(self, step: Step) -> list[MicroBatch]:
        """Those that the step used, in order. Empty if it used none that was seen to be loaded."""
        return list(self._loaded)

    def begin_step(self, step: Step) -> None:
        """The step before has ended, by an update or because no backward followed it."""
        self._loaded = self._loaded[-1:] if not step.last_update else []

    def clear(self) -> None:
        self._loaded = []
