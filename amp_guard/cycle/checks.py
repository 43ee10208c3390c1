"""Checks of losses and outputs. A check scans when it is made, and is judged once read back."""

import math
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import nn

from amp_guard import measure
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.measure import Scan
from amp_guard.replay.recording import Recording, Reference, Slot
from amp_guard.trace.provenance import Provenance


class Check(Protocol):
    def scans(self) -> list[Scan]: ...
    def harms(self, step: int) -> list[Failure]: ...


class LossCheck:
    def __init__(self, loss: torch.Tensor, wanted: Reference, site: Site) -> None:
        self.tensor, self.wanted, self._site = loss.detach(), wanted, site
        self.scan = measure.scan_stats([loss])

    @property
    def value(self) -> float:
        stats = self.scan.stats(0)
        if stats.finite:
            return stats.mean or 0.0
        return math.nan if stats.num_nan else math.inf if stats.num_pos_inf else -math.inf

    def scans(self) -> list[Scan]:
        return [self.scan]

    def harms(self, step: int) -> list[Failure]:
        if self.scan.finite:
            return []
        return [
            Failure(
                FailureKind.LOSS, step, self._site, [BadTensor("loss", self.tensor, self.wanted)]
            )
        ]


class _Values:
    """Tensors that the check must not keep alive."""

    def __init__(self, values: list[tuple[torch.Tensor, Reference | None]], site: Site) -> None:
        self._site = site
        self._values = [(weakref.ref(tensor), wanted) for tensor, wanted in values]
        self.scan = measure.scan_stats([tensor for tensor, _ in values])

    def scans(self) -> list[Scan]:
        return [self.scan]

    def slots(self) -> list[Slot]:
        return self._slots(range(len(self.scan)))

    def _bad(self) -> list[int]:
        return [index for index, peak in enumerate(self.scan.peaks) if not math.isfinite(peak)]

    def _slots(self, indices: Iterable[int]) -> list[Slot]:
        wanted = (self._values[index][1] for index in indices)
        return [slot for slot in wanted if isinstance(slot, Slot)]

    def _harm(self, kind: FailureKind, step: int, labels: dict[int, str]) -> list[Failure]:
        bad_tensors = [
            BadTensor(label, compat.revive(self._values[index][0]), self._values[index][1])
            for index, label in labels.items()
        ]
        return [Failure(kind, step, self._site, bad_tensors)] if bad_tensors else []


class OutputCheck(_Values):
    """A model's outputs, where no backward will follow. -inf is how a score says "never"."""

    def __init__(self, outputs: list[torch.Tensor], tape: Recording, site: Site) -> None:
        super().__init__([(tensor, tape.reference(tensor)) for tensor in outputs], site)

    def harms(self, step: int) -> list[Failure]:
        several = len(self.scan) > 1
        labels = {
            index: f"model output {index}" if several else "model output"
            for index in self._bad()
            if (stats := self.scan.stats(index)).num_nan or stats.num_pos_inf
        }
        return self._harm(FailureKind.OUTPUT, step, labels)


class LeftoverCheck(_Values):
    """What a block made or wrote, and something still holds."""

    def __init__(self, tape: Recording, provenance: Provenance | None, site: Site) -> None:
        values: dict[int, tuple[torch.Tensor, Reference | None]] = {}
        if provenance is not None:
            values |= {id(tensor): (tensor, None) for tensor in provenance.alive()}
        for tensor, slot in tape.alive():
            if not isinstance(slot.entry.function, nn.Module):
                values[id(tensor)] = tensor, slot
        for tensor, _ in tape.saved.values():
            if not isinstance(tensor, nn.Parameter):
                values[id(tensor)] = tensor, tensor
        super().__init__([item for item in values.values() if is_floating(item[0])], site)

    def bad_slots(self) -> list[Slot]:
        return self._slots(self._bad())

    def harms(self, step: int) -> list[Failure]:
        labels = {index: f"result {number}" for number, index in enumerate(self._bad())}
        return self._harm(FailureKind.LEFTOVER, step, labels)


def is_floating(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex
