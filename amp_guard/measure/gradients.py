"""The scans of a step's gradients, which are taken before anything edits them."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, not_
from types import NoneType

import numpy as np
from torch import Tensor

from amp_guard import measure
from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.clip_norms import ClipNorms
from amp_guard.measure.launch import NORMS, PEAKS, STATS
from amp_guard.measure.plan import scan_plan
from amp_guard.measure.result import Scan
from amp_guard_kernels.rows import Job

_MOST_EARLIER = 64
_grad = attrgetter("grad")


class GradScan:
    """What the gradients of some parameters held at one moment."""

    __slots__ = ("asked", "is_from_clipping", "parameters", "scaled", "scan")

    def __init__(
        self,
        parameters: list[Tensor],
        job: Job,
        scaled: bool = False,
        known: ClipNorms | None = None,
    ) -> None:
        """If `known` has the norms of just these gradients, they are not read.

        The scan's peaks are then only upper bounds, and an infinite one may be an overflowed norm.
        """
        self.asked, self.scaled = parameters, scaled
        gradients = list(map(_grad, parameters))
        if NoneType in map(type, gradients):
            present = list(map(is_not, gradients, repeat(None)))
            parameters, gradients = (
                list(compress(each, present)) for each in (parameters, gradients)
            )
        scan = None if known is None else _scan_from(known, gradients)
        self.parameters, self.is_from_clipping = parameters, scan is not None
        if scan is None and job is STATS:
            scan = measure.scan_stats(gradients)
        elif scan is None:
            scan = scan_plan(job.kind, *map(id, parameters[:1])).peaks(gradients, job)
        self.scan = scan

    @classmethod
    def of_peaks(cls, parameters: list[Tensor]) -> "GradScan":
        return cls(parameters, PEAKS)

    def is_of(self, parameters: list[Tensor]) -> bool:
        asked = self.asked
        return len(parameters) == len(asked) and all(map(is_, parameters, asked))

    def bad(self) -> set[int]:
        if self.scan.finite:
            return set()
        return set(map(id, compress(self.parameters, ~np.isfinite(self.scan.peaks))))


def _scan_from(known: ClipNorms, gradients: list[Tensor]) -> Scan | None:
    if len(gradients) != len(known.gradients):
        return None
    if all(map(is_, gradients, known.gradients)):
        return measure.scan_from_norms(known.norms, None)
    places = dict(zip(map(id, gradients), range(len(gradients)), strict=True))
    owners = list(map(places.pop, map(id, known.gradients), repeat(-1)))
    return None if -1 in owners else measure.scan_from_norms(known.norms, owners)


class Gradients:
    """Owns the scans of the gradients since the last backward, and what has edited them since."""

    scans: Sequence[GradScan] = ()
    edited = False
    """By other code than torch's own clipping."""
    needs_rescan = False
    """The update is to be judged by a second scan, of the gradients as it gets them."""
    unscaled: Sequence[Tensor] = ()
    """Parameters whose gradients the scaler has unscaled, and whose scan waits for clipping."""
    is_clipped = clamped = False
    clip_norms: Sequence[Tensor] = ()
    clip_site: Site | None = None
    """These two are of clipping that could have made NaN of finite gradients."""
    clamped_earlier: Sequence[GradScan] = ()
    edited_earlier: Sequence[GradScan] = ()
    """These two are the scans from before such edits, after the step's earlier backward passes."""
    leftover: GradScan | None = None
    """From before the first backward, if the last step overflowed."""
    _exposures = 0
    """The recording's count at the first scan."""

    def successor(self) -> "Gradients":
        """Return those of the same step's next backward, which adds to these."""
        made = Gradients()
        made.leftover, made.clamped_earlier = self.leftover, self.clamped_earlier
        made.edited_earlier = self.edited_earlier
        if self.clamped:
            made.clamped_earlier = [*self.clamped_earlier, *self.exact()][-_MOST_EARLIER:]
        elif self.edited:
            made.edited_earlier = [*self.edited_earlier, *self.exact()][-_MOST_EARLIER:]
        return made

    def scan(
        self,
        parameters: list[Tensor],
        scaled: bool,
        full: bool,
        exposures: int,
        known: ClipNorms | None = None,
    ) -> GradScan | None:
        """Scan those that have not been yet. `full` asks for all statistics, not only norms.

        `exposures` grows whenever other code has had the gradients, and may have written them.
        """
        if not self.scans:
            self._exposures = exposures
        self.needs_rescan |= exposures != self._exposures
        for done in self.scans:
            if (done.asked is parameters or done.is_of(parameters)) and not self.edited:
                done.asked = parameters  # The next to ask with this list need not compare it.
                return None
            scanned = map(set(map(id, done.parameters)).__contains__, map(id, parameters))
            parameters = list(compress(parameters, map(not_, scanned)))
        made = GradScan(parameters, STATS if full else NORMS, scaled, known)
        if not made.parameters:
            return None
        self.scans = [*self.scans, made]
        return made

    def exact(self) -> list[GradScan]:
        """Return the scans that read the gradients themselves."""
        return [each for each in self.scans if not each.is_from_clipping]

    def note_unscaled(self, parameters: list[Tensor]) -> None:
        self.unscaled = [*self.unscaled, *parameters]

    def take_unscaled(self) -> list[Tensor]:
        parameters, self.unscaled = list(self.unscaled), ()
        return parameters

    def request_rescan(self) -> None:
        self.needs_rescan = True

    def note_edit(self, *, clamps: bool) -> None:
        self.edited = self.needs_rescan = True
        self.clamped |= clamps

    def note_clipping(self, bound: object, by_value: bool, norm: Tensor | None) -> None:
        """torch has clipped them. `norm` is given if it could have made NaN of finite gradients."""
        self.is_clipped, self.clamped = True, self.clamped or by_value
        if norm is not None:
            self.clip_norms, self.clip_site = [*self.clip_norms, norm], call_sites.here()
        if not (type(bound) in (int, float) and bound >= 0):  # type: ignore[operator]
            self.edited = self.needs_rescan = True

    def covers(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the gradients that have been scanned."""
        return any(p.grad is tensor for each in self.scans for p in each.parameters)
