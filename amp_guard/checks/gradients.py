"""Judges a step's gradients before they are applied."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from amp_guard.checks.detectors import Check
from amp_guard.checks.run import Run
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import parallel
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.optimizers import live_optimizers, parameters_of
from amp_guard.measure import Scan
from amp_guard.measure.gradients import Gradients, GradScan
from amp_guard.measure.launch import NORMS
from amp_guard.replay.calls import GradientOf
from amp_guard_kernels.rows import Rows

_LEAST_SCALE = 2.0**-126
"""Below this the scaler's reciprocal may be infinite, and then makes NaN of zeros."""


_scan = attrgetter("scan")


class Scaling(NamedTuple):
    """A scaler stands between these gradients and the update."""

    found_inf: list[Tensor] | None
    """What `unscale_` saw. None if the scaler has yet to look."""
    min_scale: float


class GradientCheck(Check):
    """`riders` are its few scalars, which `attach` finds at the end of another check's scan."""

    overflowed = False
    """The scaler will skip this step. Set by `failures`, as is the next."""
    loss_scale: float | None = None
    shard_squares: float | None = None
    """The sum of `own_shard_squares` over the ranks, where they have agreed."""
    _is_finite_now = False
    """A second scan has shown that, although the first was not."""

    def __init__(
        self,
        gradients: Gradients,
        own: list[Tensor],
        site: Site,
        scale: Tensor | None,
        scaling: Scaling | None,
        partners: Sequence[Tensor] = (),
        unclaimed: Sequence[Tensor] = (),
        shares: Mapping[int, float] | None = None,
    ) -> None:
        """`partners` are updated from the same backward pass, and `unclaimed` may be.

        `shares` is what `parallel.shard_shares` gives for `own`, where that is known already.
        """
        self._gradients, self._site, self.scaling = gradients, site, scaling
        self.own, self._partners, self._unclaimed = own, partners, unclaimed
        self._shares = parallel.shard_shares(own) if shares is None else shares
        self._has_scale, self._found = scale is not None, scaling.found_inf if scaling else None
        self.rescan: GradScan | None = None
        """Of the gradients as they are now, if they may have changed since their first scan."""
        if gradients.needs_rescan:
            self.rescan = GradScan([*own, *partners], NORMS)
        self.riders = [scale] if scale is not None else []
        self.riders += [*(self._found or ()), *gradients.clip_norms]
        taken = *gradients.scans, *gradients.clamped_earlier, gradients.leftover, self.rescan
        self.scans = list(map(_scan, filter(None, taken)))
        self._riders_scan: Scan | None = None

    def attach(self, scan: Scan) -> None:
        self._riders_scan = scan
        self.scans = [*self.scans, scan]

    def _parts(self) -> list["_Part"]:
        own = set(map(id, self.own))
        return [_Part.of(scan, own, self._shares) for scan in self._gradients.scans]

    def shard_weights(self) -> dict[Scan, Rows]:
        """With which the squared norms of this rank's shards count in the sum over ranks."""
        return {part.scan.scan: part.shards for part in self._parts() if part.shards is not None}

    def own_shard_squares(self) -> float:
        weights = self.shard_weights().items()
        return sum(float(scan.squares[shares > 0] @ shares[shares > 0]) for scan, shares in weights)

    def failures(self, run: Run) -> list[Failure]:
        gradients, scaling = self._gradients, self.scaling
        scale, scalars = None, []
        finite = True
        for scan in self.scans:
            finite &= scan.finite
        if self._riders_scan is not None and (self._has_scale or self._found or not finite):
            scalars = self._riders_scan.last_peaks(len(self.riders))
            self.loss_scale = scale = scalars.pop(0) if self._has_scale else None
            self.overflowed = any(scalars[: len(self._found or ())])
        if finite and not self.overflowed:
            return []
        routine = scaling is not None and (scale is None or scale > scaling.min_scale)
        if self.overflowed and routine:
            return []
        before = set().union(*[each.bad() for each in gradients.scans])
        suspect = before or not all(map(math.isfinite, scalars))
        if self.rescan is None and gradients.is_clipped and suspect:
            # torch's clipping leaves finite gradients finite and no larger, but these were not.
            self.rescan = GradScan.of_peaks([*self.own, *self._partners])
        now = before if self.rescan is None else self.rescan.bad()
        if self._found is None and scaling is not None and now:
            self.overflowed = not now.isdisjoint(map(id, self.own))
        hidden = set().union(*[each.bad() for each in gradients.clamped_earlier])
        if gradients.clamped:
            hidden |= set().union(*[each.bad() for each in gradients.exact()]) - now
        self._is_finite_now = not now
        if not (now or hidden or (before and self.overflowed)) or (self.overflowed and routine):
            return []

        # `clip_grad_norm_` spreads one NaN to every gradient, so use the scan from before it.
        ids = (before & now or now) | hidden or before
        parameters = self.own
        if scaling is None:
            parameters = [*self.own, *self._partners, *claimed(self._unclaimed, ids)]
        bad = [BadTensor(".grad", p.grad, GradientOf(p), p) for p in parameters if id(p) in ids]
        kind = FailureKind.SCALE if self.overflowed else FailureKind.GRADIENT
        failure = Failure(kind, run.step, self._site, bad)
        failure.stale = bool(gradients.leftover and gradients.leftover.bad() & ids)
        if gradients.clip_norms and scalars and math.isinf(scalars[-1]):
            failure.infinite_norm_at = gradients.clip_site
        failure.clipped = bool(hidden) and not now
        return [failure] if bad else []

    def sizes(self) -> tuple[float, float | None]:
        """Return the unscaled norm and peak from before any edit. None is a peak not measured."""
        scans = self._gradients.scans
        is_whole = len(scans) == 1 and not self._shares
        if is_whole and (scans[0].asked is self.own or scans[0].is_of(self.own)):
            scan, scale = scans[0].scan, (self.loss_scale if scans[0].scaled else None) or 1.0
            if scan.finite:
                peak = None if scans[0].is_from_clipping else scan.peak / scale
                return math.sqrt(scan.total_squares) / scale, peak
        squares = peak = 0.0
        of_shards = self.shard_squares
        for grads, mine, whole, shards in self._parts():
            scan, scale = grads.scan, (self.loss_scale if grads.scaled else None) or 1.0
            largest = scan.peak if mine is None else float(scan.peaks[mine].max(initial=0))
            if not math.isfinite(largest):
                # Only clipping's own norm has overflowed, and that is the figure there is.
                return largest if grads.is_from_clipping and self._is_finite_now else math.nan, None
            total = scan.total_squares if whole is None else float(scan.squares[whole].sum())
            if shards is not None:
                total += self.own_shard_squares() if of_shards is None else of_shards
                of_shards = 0.0
            squares, peak = squares + total / scale / scale, max(peak, largest / scale)
        return math.sqrt(squares), peak if len(self._gradients.exact()) == len(scans) else None

    @property
    def pending_scale(self) -> float:
        """What the scaler has yet to divide the gradients by."""
        is_scaled = self.scaling is not None and self._found is None
        return (self.loss_scale if is_scaled else None) or 1.0

    def applied_peak(self) -> float:
        """No gradient that the optimizer works with is larger, whether it is scaled or not."""
        scans = self._gradients.scans if self.rescan is None else [self.rescan]
        total = 0.0
        for each in scans:
            total += each.scan.peak  # A sum, because `max` may drop a NaN.
        scale = 1.0 if self.loss_scale is None else min(self.loss_scale, 1.0)
        return total / scale if scale >= _LEAST_SCALE else math.inf


class _Part(NamedTuple):
    """The rows of a scan that belong to the optimizer. None stands for all, or for no shards."""

    scan: GradScan
    mine: NDArray[np.bool_] | None
    whole: NDArray[np.bool_] | None
    shards: Rows | None

    @classmethod
    def of(cls, scan: GradScan, own: set[int], shards: Mapping[int, float]) -> "_Part":
        ids = list(map(id, scan.parameters))
        mine = None if own.issuperset(ids) else np.array(list(map(own.__contains__, ids)))
        if not shards:
            return cls(scan, mine, mine, None)
        shares = np.array(list(map(shards.get, ids, repeat(0.0))))
        wanted = True if mine is None else mine
        return cls(scan, mine, (shares == 0) & wanted, shares)


def claimed(parameters: Iterable[Tensor], bad: set[int]) -> list[Tensor]:
    """Return those that are bad and in some optimizer. It is slow, so only a failed step asks."""
    candidates = [parameter for parameter in parameters if id(parameter) in bad]
    if not candidates:
        return []
    updated = set(map(id, parameters_of(live_optimizers())))
    return [parameter for parameter in candidates if id(parameter) in updated]
