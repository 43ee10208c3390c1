"""`record`: the listener that writes each step's record."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from amp_guard import measure
from amp_guard.core.listener import NEVER, Listener
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diffing import folder
from amp_guard.diffing.capture import Names, StepCapture
from amp_guard.diffing.replaying import Float32Replay
from amp_guard.evidence.location import Location, reason_for
from amp_guard.experiments import ReplayError
from amp_guard.measure import Scan
from amp_guard.measure.ranks import has_peers, own_rank
from amp_guard.replay.calls import RecordedCall
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.options import GuardConfig

DEFAULT_STEPS = 1000


class _Writer:
    """Owns one record: its folder, the step that is open, and those that wait to be read."""

    def __init__(self, address: str) -> None:
        self.address, self.steps, self.has_failed = address, 0, False
        self.waiting: list[tuple[Sequence[Scan], Callable[[], None]]] = []
        self._names, self._eps = Names(), 0.0
        self.capture = StepCapture(self._names)
        self.replay: Float32Replay | None = None
        self._folder: Location | None = None

    def end_step(self, view: StepView) -> None:
        capture, replay, index = self.capture, self.replay, self.steps
        self.forget_step()
        step, self.steps = capture.after_update(view), index + 1
        # Only the first step shows the dtypes inside a model.
        step.eps = self._eps = max(self._eps, step.eps, replay.compiled_eps if replay else 0.0)
        step.ranks, rank = dist.get_world_size() if has_peers() else 1, own_rank()

        def write() -> None:
            if self.has_failed:
                return
            try:
                capture.finished().replay = replay.finished(step) if replay else None
                self._folder = self._folder or folder.claim(self.address, rank, step.ranks)
                folder.write(self._folder, index, step)
            except Exception as error:
                self.has_failed = True
                said = f"the record in {self.address} ends before step {step.number:,}"
                warn_once(f"{said} ({reason_for(error)}).")

        scans = [*capture.scans, *((*replay.scans, *replay.losses) if replay else ())]
        self.waiting.append((scans, write))
        view.when_read(scans, self.write_ready)

    def write_ready(self) -> None:
        while self.waiting and all(scan.ready for scan in self.waiting[0][0]):
            self.waiting.pop(0)[1]()

    def forget_step(self) -> None:
        self.capture, self.replay = StepCapture(self._names), None


_writers: weakref.WeakValueDictionary[int, _Writer] = weakref.WeakValueDictionary()
"""By the id of a guard's options, which each writer's listeners keep alive."""


class Recorder(Listener):
    """A run goes on with its record from guard to guard, and the runs of one guard share theirs."""

    def __init__(self) -> None:
        self._writer = _Writer("")
        self._options: GuardConfig | None = None
        self._is_recording = False

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return config.record is not None

    def next_step(self, step: int, config: GuardConfig) -> int:
        if config is not self._options and config.record is not None:
            _writers.pop(id(self._options), None)
            if self._writer.address != config.record:
                self._writer = _writers.get(id(config)) or _Writer(config.record)
            self._options, _writers[id(config)] = config, self._writer
        writer, (start, stop) = self._writer, config.record_steps or (0, NEVER)
        is_full = config.record_steps is None and writer.steps >= DEFAULT_STEPS
        if is_full:
            warn_once(
                f"the record ends after {DEFAULT_STEPS:,} steps. Set record_steps=[start, stop] "
                "for others."
            )
        elif step >= stop and not writer.steps and config.covers(step):
            warn_once(f"nothing is recorded: the run is past record_steps={[start, stop]}.")
        self._is_recording = start <= step < stop and not (is_full or writer.has_failed)
        self.watches_models = self._is_recording
        self.watches_modules = self._is_recording and not writer.steps
        return step if self._is_recording or writer.waiting else start if step < start else NEVER

    def before_model(self, view: StepView, call: RecordedCall, args: Any, kwargs: Any) -> None:
        if self._is_recording:
            self._writer.capture.before_model(view, call, args, kwargs)

    def after_module(self, view: StepView, module: nn.Module, result: Any) -> None:
        if self.watches_modules:
            self._writer.capture.after_module(module, result)

    def after_model(self, view: StepView, call: RecordedCall, result: Any) -> None:
        self._writer.capture.after_model(call, result)

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        writer = self._writer
        # An optimizer with a closure may come here again, after it has moved the weights.
        if self._is_recording and not writer.capture.parameters:
            writer.capture.before_update(view, update)
            if not (writer.steps or has_peers() or view.incident or view.recording.gaps):
                with contextlib.suppress(ReplayError):
                    writer.replay = Float32Replay(view, writer.capture)

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        if self._is_recording:
            self._writer.end_step(view)

    def before_exit(self, view: StepView) -> None:
        writer = self._writer
        writer.forget_step()  # It holds the model.
        measure.read_back(scan for scans, _ in writer.waiting for scan in scans)
        writer.write_ready()
