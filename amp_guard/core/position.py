"""Which stage, epoch and batch an incident is in."""

from typing import NamedTuple

from torch import nn

from amp_guard.core.run_state import RunState
from amp_guard.core.step import Step
from amp_guard.vocabulary.records import Incident


class Position(NamedTuple):
    step: int
    stage: str
    epoch: int | None
    batch_index: int | None


class Positions:
    """What a trainer has said of its last batches."""

    def __init__(self) -> None:
        self.current: Position | None = None
        self._window: tuple[Position, Position] | None = None
        """The first and the last training batch of the latest step."""
        self._earlier: tuple[Position, Position] | None = None
        """Those of the step before. On a GPU, what an update has damaged is read a step later."""

    def move_to(self, position: Position) -> None:
        self.current, window = position, self._window
        if position.stage != "train" or position.batch_index is None:
            return
        if window is not None and window[0].step == position.step:
            self._window = window[0], position
        else:
            self._earlier, self._window = window, (position, position)

    def of(self, incident: Incident) -> Position | None:
        """With accumulation, the batch of the first sample at fault, or else the latest batch."""
        current = self.current
        if current is None or (current.stage != "train" and incident.step >= current.step):
            return current
        for first, last in filter(None, (self._window, self._earlier)):
            if first.step <= incident.step:
                if not incident.samples or first.batch_index is None:
                    return last
                index = first.batch_index + incident.samples[0].micro_batch
                return last._replace(batch_index=min(index, last.batch_index or 0))
        return current


def stage_without_trainer(harm: str, step: Step, run: RunState) -> str:
    """A model that was last called in eval mode, with no backward in sight, is not training."""
    if harm not in ("output", "strict", "error") or step.backwards or any(step.models.values()):
        return "train"
    calls = [call for call in step.recording.models if isinstance(call.function, nn.Module)]
    training = calls[-1].training if calls else all(model.training for model in step.models)
    if training:
        return "train"
    return "validate" if any(model in run.models for model in step.models) else "predict"
