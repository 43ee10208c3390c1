"""Replays the step of a real run, for the audits of its ops and of its gradients."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from amp_guard.auditing import sampling
from amp_guard.auditing.runs import Outcome, Watcher, entered
from amp_guard.core.view import StepView
from amp_guard.experiments import Variant
from amp_guard.hooks.model_tree import walk
from amp_guard.measure import hidden
from amp_guard.replay.calls import GradientOf, RecordedCall
from amp_guard.replay.recording import Recording
from amp_guard.state import is_copyable, overwrite

_MOST_BYTES = 2**28


class OldAttributes:
    """Copies of the tensors that modules hold as plain attributes, from before a step.

    The guard copies only buffers at every step, and a model may write an attribute too, as it does
    a queue of negatives. Those that do not fit in `_MOST_BYTES` are replayed as the step left them.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[nn.Module, str], tuple[RecordedCall, Tensor, Tensor]] = {}
        self._room = _MOST_BYTES

    def keep(self, call: RecordedCall) -> None:
        """Call it before a model runs."""
        parts = walk(call.function) if isinstance(call.function, nn.Module) else []
        with hidden():
            for part, name, value in ((p, *item) for p in parts for item in vars(p).items()):
                is_new = (part, name) not in self._copies and is_copyable(value)
                if is_new and not value.requires_grad and value.nbytes <= self._room:
                    self._room -= value.nbytes
                    self._copies[part, name] = call, value, value.clone()

    @contextmanager
    def rewound(self, recording: Recording) -> Iterator[None]:
        """Enter it inside a replay, whose isolation undoes these writes."""
        for (part, name), (call, tensor, values) in self._copies.items():
            # The replay itself undoes and repeats what the loop wrote.
            if not (call.dropped or recording.was_written(tensor)):
                vars(part)[name] = tensor
                if _has_changed(tensor, values):
                    overwrite(tensor, values)
        yield


def _has_changed(tensor: Tensor, values: Tensor) -> bool:
    """One that has not must not be written, since its memory may be read-only."""
    if not is_copyable(tensor) or tensor.shape != values.shape:
        return False
    with hidden():
        return bool(((tensor != values) & ~(tensor.isnan() & values.isnan())).any())


class StepReplay:
    """Runs one recorded step for its loss and for sketches of its gradients."""

    def __init__(self, view: StepView, attributes: OldAttributes) -> None:
        self.runner, self._losses, self._attributes = view.runner(), view.losses, attributes

    def run(self, variant: Variant, weights: list[Tensor], watchers: Iterable[Watcher]) -> Outcome:
        """Raises `ReplayError` if the step cannot be run."""
        losses, weights = self._losses, weights if variant.backward else []
        wanted = [*(check.wanted for check in losses), *map(GradientOf, weights)]
        inside = entered([self._attributes.rewound(self.runner.recording), *watchers])
        values = self.runner.run(variant, wanted, inside=inside)
        with hidden():
            loss = sum(float(each) for each in values[: len(losses)] if each is not None)
        gradients = dict(zip(weights, values[len(losses) :], strict=True))
        return Outcome(loss, sampling.sketches(gradients))

    def real_loss_unlike(self, loss: float) -> float | None:
        """Return the step's own loss, if a replay that gave `loss` cannot be the same step."""
        if not all(check.scan.ready for check in self._losses):
            return None
        real = sum(check.scan.value for check in self._losses)
        return None if math.isclose(real, loss, rel_tol=0.02, abs_tol=1e-6) else real
