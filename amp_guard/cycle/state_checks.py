"""Checks of parameters, buffers and optimizer state: was it finite, and is it no longer?"""

import math
from collections.abc import Hashable

import torch
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.cycle.holdings import Holdings
from amp_guard.cycle.run import Run
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.hooks.call_sites import Site
from amp_guard.measure import Scan
from amp_guard.replay.player import BufferOf

_INFINITE, _NAN = 1, 2


class _Change:
    """Compares tensors with what the run knows of them. As a baseline, it only learns."""

    def __init__(self, run: Run, keys: list[Hashable], tensors: list[torch.Tensor]) -> None:
        self._run, self.keys, self.tensors = run, keys, tensors
        self.scan = measure.scan_peaks(tensors)

    def scans(self) -> list[Scan]:
        return [self.scan]

    def worse(self) -> list[int]:
        known = self._run.known
        if not known and self.scan.finite:
            return []
        worse = []
        for index, (key, peak) in enumerate(zip(self.keys, self.scan.peaks.tolist(), strict=True)):
            before = known.pop(key, 0)
            if not math.isfinite(peak):
                known[key] = now = _NAN if math.isnan(peak) else _INFINITE
                if now > before and not (now == _INFINITE and key in self._run.meant):
                    worse.append(index)
        return worse


class Baseline:
    """What was non-finite when the guard first saw it is no harm in itself."""

    def __init__(self, change: _Change) -> None:
        self._change = change

    def scans(self) -> list[Scan]:
        return self._change.scans()

    def harms(self, step: int) -> list[Failure]:
        self._change.worse()
        return []


class HoldingsCheck(_Change):
    def __init__(self, run: Run, holdings: Holdings, site: Site) -> None:
        self._site, self._old = site, holdings.old
        self._places = [place for place in holdings.places if place[0].get(place[1]) is not None]
        keys: list[Hashable] = [(id(table), name) for table, name in self._places]
        super().__init__(run, keys, [table[name] for table, name in self._places])

    def harms(self, step: int) -> list[Failure]:
        if not (worse := self.worse()):
            return []
        old: dict[Hashable, torch.Tensor] = {(id(t), name): values for t, name, values in self._old}
        bad_tensors = [
            BadTensor(
                "",
                self.tensors[index],
                BufferOf(*self._places[index]),
                holder=self.tensors[index],
                before=old.get(self.keys[index]),
                key=self.keys[index],
            )
            for index in worse
        ]
        return [Failure(FailureKind.STATE, step, self._site, bad_tensors)]

    def forget(self) -> None:
        """The old values are back."""
        for index, key in enumerate(self.keys):
            if key in self._run.known and measure.is_finite(self.tensors[index]):
                del self._run.known[key]


class WrittenCheck(_Change):
    """Parameters that the loop itself wrote."""

    def __init__(self, run: Run, parameters: list[torch.Tensor], site: Site) -> None:
        super().__init__(run, [(id(parameter), "") for parameter in parameters], parameters)
        self._site = site

    def harms(self, step: int) -> list[Failure]:
        bad = [(self.tensors[index], self.keys[index]) for index in self.worse()]
        bad_tensors = [BadTensor("", tensor, tensor, holder=tensor, key=key) for tensor, key in bad]
        return [Failure(FailureKind.STATE, step, self._site, bad_tensors)] if bad_tensors else []


class UpdateCheck(_Change):
    """An optimizer's parameters and state. It may be judged a step later, and keeps its own."""

    def __init__(
        self,
        run: Run,
        optimizer: Optimizer | None,
        parameters: list[torch.Tensor],
        site: Site,
        *,
        had_state: bool = True,
    ) -> None:
        self._optimizer, self._site, self._had_state = optimizer, site, had_state
        self._step = run.step
        self.late = False
        self._owners = [(parameter, "") for parameter in parameters]
        tensors = list(parameters)
        state = getattr(optimizer, "state", {})
        for parameter in parameters if state else ():
            for name, value in state.get(parameter, {}).items():
                if name != "step" and isinstance(value, torch.Tensor):
                    self._owners.append((parameter, name))
                    tensors.append(value)
        super().__init__(run, [(id(owner), name) for owner, name in self._owners], tensors)

    def labels(self) -> list[tuple[torch.Tensor, str]]:
        return [(owner, name and f".{name}") for owner, name in self._owners]

    def harms(self, step: int) -> list[Failure]:
        was_bad = set(self._run.known)
        if not (worse := self.worse()):
            return []
        labels = self.labels()
        bad_tensors = [
            BadTensor(labels[i][1], self.tensors[i], holder=labels[i][0], key=self.keys[i])
            for i in worse
        ]
        harm = Failure(
            FailureKind.UPDATE, self._step, self._site, bad_tensors, optimizer=self._optimizer
        )
        harm.had_state, harm.late = self._had_state, self.late
        for (owner, label), key in zip(labels, self.keys, strict=True):
            if label and key in was_bad and owner is bad_tensors[0].holder:
                harm.old_state = BadTensor(label, None, holder=owner)
                break
        return [harm]
