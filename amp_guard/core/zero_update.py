"""One step of a DeepSpeed ZeRO optimizer, which steps a torch optimizer once for each group."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.checks.gradients import GradientCheck, Scaling
from amp_guard.checks.run import Run
from amp_guard.core.context import Context
from amp_guard.core.judge import Judge, SyncPoint
from amp_guard.core.update import Update, check_by_hand
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import zero
from amp_guard.hooks.call_sites import Site
from amp_guard.measure.gradients import Gradients
from amp_guard.measure.ranks import Ranks
from amp_guard.replay.calls import GradientOf
from amp_guard.vocabulary.notices import warn_once


class ShardedGradientCheck(GradientCheck):
    """Of all ranks' shards: the rank that made a NaN need not hold it, and has to replay.

    It waits for the device, as ZeRO's own step is about to.
    """

    def __init__(self, outer: Any, site: Site, min_scale: float, ranks: Ranks | None) -> None:
        own = zero.parameters(outer)
        super().__init__(Gradients(), own, site, None, None, shares={})
        self.shards = zero.gradient_shards(outer)
        scan = measure.scan_norms([shard for _, shard in self.shards])
        place = {id(parameter): index for index, parameter in enumerate(own)}
        pairs = zip(self.shards, scan.peaks, strict=True)
        bad = {place.get(id(owner)) for (owner, _), peak in pairs if not math.isfinite(peak)}
        views = [(scan.total_squares, scan.peak, bad)]
        if ranks is not None:
            # One small sum on a healthy step; the ranks send more only when it is not finite.
            with measure.hidden():
                total = torch.tensor(scan.total_squares, dtype=torch.float64, device=ranks.device)
                squares = ranks.sum(total).item()
            views = (
                ranks.gather(views[0])
                if bad or not math.isfinite(squares)
                else [(squares, scan.peak, bad)]
            )
        self._squares, self._peak = sum(view[0] for view in views), max(view[1] for view in views)
        bad = set().union(*(view[2] for view in views))
        self._bad = [p for index, p in enumerate(own) if index in bad or None in bad]
        self._scale, lowest = float(outer.loss_scale), zero.lowest_scale(outer)
        self.loss_scale = self._scale if lowest is not None or self._scale != 1 else None
        self.overflowed = bool(bad) and lowest is not None
        self._is_routine = lowest is not None and self._scale > max(lowest, min_scale)

    def failures(self, run: Run) -> list[Failure]:
        if not self._bad or self._is_routine:
            return []
        shards = {id(parameter): shard for parameter, shard in self.shards}
        bad = [BadTensor(".grad", shards.get(id(p)), GradientOf(p), p) for p in self._bad]
        kind = FailureKind.SCALE if self.overflowed else FailureKind.GRADIENT
        return [Failure(kind, run.step, self._site, bad)]

    def sizes(self) -> tuple[float, float | None]:
        if self._bad:
            return math.nan, None
        return math.sqrt(self._squares) / self._scale, self._peak / self._scale


class ZeroUpdate(Update):
    def __init__(self, outer: Any) -> None:
        super().__init__(outer.optimizer)
        self._outer, self.parameters = outer, zero.parameters(outer)
        # Only an offloaded gradient outlives the step.
        self._lasting = {id(w) for w in zero.master_weights(outer) if w.grad is not None}

    def judge(self, context: Context, judge: Judge, scaling: Scaling | None, is_new: bool) -> None:
        step, observers = context.step, context.observers
        self.ranks = ranks = judge.ranks_for(self.parameters)
        if not context.covered:
            return judge.flush(ranks)
        if observers is not None and (observers.wants("grads") or observers.wants("params")):
            warn_once("under DeepSpeed ZeRO, grads and params are neither watched nor logged.")
        if observers is not None:
            observers.before_update(step, [])
        if ranks is not None:
            ranks.meet(context.run.groups_met, context.config.shared_by_ranks)
        check = ShardedGradientCheck(self._outer, self._site, context.config.min_scale, ranks)
        self.gradients = check
        judge.sync(
            SyncPoint.BEFORE_UPDATE, step.state_checks(context.run, self._site), check, ranks
        )
        if step.dropped:
            # With zeros ZeRO takes its usual path, so it frees its buffers and keeps its scale.
            with measure.hidden():
                for _, shard in check.shards:
                    shard.detach().zero_()
        check.shards = []

    def hide_gradients(self, optimizer: Optimizer) -> None:
        super().hide_gradients(optimizer)
        self._hidden = [each for each in self._hidden if id(each[0]) in self._lasting]

    def check(self, context: Context, judge: Judge) -> None:
        weights: list[Tensor] = list(map(zero.weight, self.parameters))
        judge.add_update(check_by_hand(context.run, weights, self._site), self.ranks)
