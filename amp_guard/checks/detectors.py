"""Checks of losses, outputs and state. A check scans when it is made, and is judged once read."""

import math
from collections.abc import Hashable, Sequence
from operator import gt

import numpy as np
import torch
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.checks.run import Run
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import NOWHERE, Site
from amp_guard.measure import Scan
from amp_guard.measure.plan import scan_plan
from amp_guard.replay.calls import Reference, Slot
from amp_guard.replay.recording import Recording
from amp_guard.trace.tracer import Tracer

KnownBad = dict[Hashable, int]
_INFINITE, _NAN = 1, 2
_REVIEWS_OF_AN_INFINITY = 100


class Check:
    scans: Sequence[Scan] = ()
    concerns_all_ranks = False
    """It waits for a point at which the ranks agree, if one is to come."""
    is_failure = False
    """That is known with no scan."""

    def failures(self, run: Run) -> list[Failure]:
        raise NotImplementedError

    def known_infinite(self) -> Sequence[int]:
        """The rows of its first scan in which an infinity would be no news."""
        return ()


class HeldFailure(Check):
    """Known with no scan, or diagnosed while the evidence was there. It waits for the ranks."""

    concerns_all_ranks = is_failure = True

    def __init__(self, failure: Failure) -> None:
        self._failure = failure

    def failures(self, run: Run) -> list[Failure]:
        return [self._failure]


class LossCheck(Check):
    def __init__(self, loss: Tensor, wanted: Reference, site: Site) -> None:
        self.tensor, self.wanted, self._site = loss.detach(), wanted, site
        self.scan = measure.scan_value(loss)
        self.scans = (self.scan,)

    def failures(self, run: Run) -> list[Failure]:
        if self.scan.finite:
            return []
        loss = BadTensor("loss", self.tensor, self.wanted)
        return [Failure(FailureKind.LOSS, run.step, self._site, [loss])]


class _ValuesCheck(Check):
    """Of tensors that the check must not keep alive."""

    _storages: Sequence[compat.StorageKey | None] = ()
    _kept: Sequence[Tensor] = ()

    def __init__(self, values: list[tuple[Tensor, Reference | None]], scan: Scan, site: Site):
        self._values = [(compat.TensorRef(tensor), wanted) for tensor, wanted in values]
        self.scan, self.scans, self._site = scan, (scan,), site

    def slots(self) -> list[Slot]:
        """Those that a replay may yet be asked for."""
        indices = self._bad() if self.scan.ready else range(len(self.scan))
        return [slot for i in indices if isinstance(slot := self._values[i][1], Slot)]

    def _bad(self) -> list[int]:
        return [] if self.scan.finite else np.flatnonzero(~np.isfinite(self.scan.peaks)).tolist()

    def _failures(self, kind: FailureKind, step: int, labels: dict[int, str]) -> list[Failure]:
        bad = []
        for index, label in labels.items():
            reference, wanted = self._values[index]
            each = BadTensor(label, compat.revive(reference), wanted, value=self.scan.peaks[index])
            each.storage = each.storage or (self._storages[index] if self._storages else None)
            bad.append(each)
        return [Failure(kind, step, self._site, bad)] if bad else []


class OutputCheck(_ValuesCheck):
    """A model's outputs, where no backward will follow. -inf is how a score says "never"."""

    reviews = 0
    """How many it has waited through, while bad, for the loop to notice that."""

    def __init__(
        self, outputs: list[Tensor], recording: Recording, site: Site, model: nn.Module | None
    ) -> None:
        """With no `model`, they are what a trainer's step returned."""
        self._model, self._is_final = id(model), model is None
        values: list[tuple[Tensor, Reference | None]] = [
            (tensor, recording.reference(tensor)) for tensor in outputs
        ]
        super().__init__(values, measure.scan_stats(outputs), site)

    def keep_evidence(self, outputs: list[Tensor], *, traced: bool) -> None:
        """It is judged when the loop has let go of them. Only those known to be bad are held."""
        self._kept = [outputs[index] for index in self._bad()] if self.scan.ready else ()
        self._storages = list(map(compat.storage_key, outputs)) if traced else ()

    @property
    def has_waited(self) -> bool:
        """An infinity waits longer: the loop may be collecting outputs to score them together."""
        return self.reviews >= (1 if self.bad_share[0] else _REVIEWS_OF_AN_INFINITY)

    @property
    def bad_share(self) -> tuple[float, float]:
        """The shares of NaN and of +inf in the worst output."""
        return max(map(self._shares, self._bad()), default=(0.0, 0.0))

    def _shares(self, index: int) -> tuple[float, float]:
        stats = self.scan.stats(index)
        return stats.num_nan / stats.numel, stats.num_pos_inf / stats.numel

    def _bad(self) -> list[int]:
        stats = ((index, self.scan.stats(index)) for index in super()._bad())
        return [index for index, each in stats if each.num_nan or each.num_pos_inf]

    def failures(self, run: Run) -> list[Failure]:
        keys, shares = {i: (self._model, i) for i in self._bad()}, {}
        for index, key in keys.items():
            now = self._shares(index)
            if any(map(gt, now, run.meant_outputs.get(key, (0, 0)))):
                shares[index] = now
        labels = {i: f"model output {i}" if len(self.scan) > 1 else "model output" for i in shares}
        failures = self._failures(FailureKind.OUTPUT, run.step, labels)
        for failure in failures:
            failure.is_final = self._is_final
            for index, bad in zip(shares, failure.bad_tensors, strict=True):
                bad.key, bad.shares = keys[index], shares[index]
        return failures


class ReturnedGradientCheck(_ValuesCheck):
    """What `autograd.grad` returned. The loop may yet clamp an infinity, but not a NaN."""

    def __init__(self, gradients: Sequence[tuple[Tensor, Reference]], site: Site) -> None:
        super().__init__(list(gradients), measure.scan_peaks([t for t, _ in gradients]), site)

    def failures(self, run: Run) -> list[Failure]:
        labels = {n: f"gradient {n}" for n in self._bad() if math.isnan(self.scan.peaks[n])}
        return self._failures(FailureKind.GRADIENT, run.step, labels)


class LeftoverCheck(_ValuesCheck):
    """What a block made or wrote, and something still holds."""

    @classmethod
    def of(
        cls,
        recording: Recording,
        alive: list[tuple[Tensor, Slot]],
        tracer: Tracer | None = None,
        site: Site = NOWHERE,
    ) -> list["LeftoverCheck"]:
        found: list[tuple[Tensor, Reference | None]] = []
        if tracer is not None:
            tracer.queue.resolve()
            slots = {id(tensor): slot for tensor, slot in alive}
            found += [(tensor, slots.get(id(tensor))) for tensor in tracer.provenance.alive()]
        found += [each for each in alive if not isinstance(each[1].call.function, nn.Module)]
        written = (old.tensor for old in recording.saved.values())
        found += [(tensor, tensor) for tensor in written if not isinstance(tensor, nn.Parameter)]
        values = list({id(each[0]): each for each in found if is_floating(each[0])}.values())
        return [cls(values, measure.scan_peaks([t for t, _ in values]), site)] if values else []

    def failures(self, run: Run) -> list[Failure]:
        labels = {index: f"result {number}" for number, index in enumerate(self._bad())}
        return self._failures(FailureKind.LEFTOVER, run.step, labels)


class StateCheck(Check):
    """Were these tensors finite, and are they no longer? `keys` name the first rows of `scan`.

    A baseline only learns: what was non-finite when the guard first saw it is no harm in itself.
    """

    def __init__(self, known: KnownBad, scan: Scan, baseline: bool) -> None:
        self._known, self._baseline = known, baseline
        self.scan, self.scans = scan, (scan,)

    @property
    def keys(self) -> Sequence[Hashable]:
        raise NotImplementedError

    def _describe(self, worse: list[int], run: Run) -> list[Failure]:
        raise NotImplementedError

    def known_infinite(self) -> Sequence[int]:
        known = self._known
        return (
            [i for i, key in enumerate(self.keys) if known.get(key) == _INFINITE] if known else ()
        )

    def failures(self, run: Run) -> list[Failure]:
        if not self._known and self.scan.peak < math.inf:
            return []
        worse = self.worse(run)
        return self._describe(worse, run) if worse and not self._baseline else []

    def worse(self, run: Run) -> list[int]:
        """The tensors that are worse than was known. What is known is brought up to date."""
        known, keys = self._known, self.keys
        before = {key: known.pop(key) for key in known.keys() & keys}
        peaks, worse = self.scan.peaks[: len(keys)], []
        for index in np.flatnonzero(~np.isfinite(peaks)).tolist():
            key = keys[index]
            known[key] = now = _NAN if math.isnan(peaks[index]) else _INFINITE
            if now > before.get(key, 0) and not (now == _INFINITE and key in run.deliberate):
                worse.append(index)
        return worse


class WrittenCheck(StateCheck):
    """Parameters that the loop itself wrote."""

    def __init__(
        self, run: Run, parameters: list[Tensor], site: Site, *, baseline: bool = False
    ) -> None:
        scan = scan_plan("written", *map(id, parameters[:1])).peaks(parameters)
        super().__init__(run.known_bad, scan, baseline)
        self._parameters, self._site = parameters, site

    @property
    def keys(self) -> Sequence[Hashable]:
        return [(id(parameter), "") for parameter in self._parameters]

    def _describe(self, worse: list[int], run: Run) -> list[Failure]:
        parameters = [self._parameters[index] for index in worse]
        bad = [BadTensor("", p, p, holder=p, key=(id(p), "")) for p in parameters]
        return [Failure(FailureKind.STATE, run.step, self._site, bad)]


def floating(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype in FLOATING]


def is_floating(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATING


FLOATING = frozenset(
    dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype and (dtype.is_floating_point or dtype.is_complex)
)
