"""Compares two runs step by step. A stage differs if what reached it cannot explain its distance.

The factors were fitted to small models, and `benchmarks.diff` shows how much of them rounding uses.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from operator import sub

from amp_guard.diffing import causes
from amp_guard.diffing.causes import Gap
from amp_guard.diffing.distances import distance, dtype_eps, in_both, of_calls, pooled, with_floors
from amp_guard.diffing.folder import OF_A_RANK
from amp_guard.diffing.steps import Pair, Sketch, Step

STAGES = ("weights", "optimizer", "rng", "batch", "forward", "loss", "gradients", "update")
_MARGIN, _LONG_SUM = 8, 2e-6
_THROUGH_A_MODEL = 50
"""The factor by which a model may magnify a distance, where its modules are not seen."""
_ONE_FLIP = 0.05
"""What one ReLU that flips can do to a small model's gradient."""


class Comparison:
    """Owns how far the runs have drifted so far, which is what each allowance is made from."""

    def __init__(self) -> None:
        self.unseen: dict[str, None] = {}
        """The names that could not be compared."""
        self.limits: dict[str, float] = {}
        """The last step's allowances for `forward`, `loss` and `gradients`."""
        self.replayed: Comparison | None = None
        self._eps = self._weights = self._outputs = self._gradients = self._loss = 0.0
        self._last: dict[str, tuple[Sketch, Sketch]] = {}
        """The weights as they were last seen."""
        self._gain = 0.0
        """The loss's relative slope in the weights, which bounds how the model magnifies."""
        self._noise: set[str] = set()
        self._in_order = self._outputs_count = True

    @property
    def _reach(self) -> float:
        """By how much the weights' distance can move the outputs."""
        return self._weights * max(_THROUGH_A_MODEL, self._gain)

    def step(self, a: Step, b: Step) -> list[Gap]:
        """Return the gaps in the order of the stages."""
        self._eps = max(a.eps, b.eps) + _LONG_SUM
        gaps = [*self._of_weights(a, b), *self._of_optimizer(a, b), *self._of_batch(a, b)]
        gaps += causes.other_modes(a, b)
        inputs = max((g.distance for g in gaps if g.stage == "batch" and not g.differs), default=0)
        self._outputs = max(self._outputs, inputs)
        if a.replay and b.replay and max(a.replay.eps, b.replay.eps) < max(a.eps, b.eps):
            gaps += self._of_replays(a, b)
        computed = self._of_arithmetic(a, b)
        if a.replay and self.replayed and self.replayed.limits and not (a.compiled or b.compiled):
            # The replays have judged the modules, in which rounding may flip a choice of expert.
            modules = a.table("modules")
            computed = [g._replace(allowed=math.inf) if g.name in modules else g for g in computed]
        gaps += _of_generators(a, b, gaps + computed)
        gaps += [*computed, *self._of_update(a, b)]
        gaps.sort(key=lambda gap: STAGES.index(gap.stage))
        return [gap._replace(step=a.number) for gap in gaps]

    def _of_replays(self, a: Step, b: Step) -> list[Gap]:
        assert a.replay and b.replay
        self.replayed = other = Comparison()
        other._weights, other._gain, other._outputs = self._weights, self._gain, self._outputs
        other._eps, other._in_order = max(a.replay.eps, b.replay.eps) + _LONG_SUM, self._in_order
        # An eager run's distance from its own replay measures its rounding.
        for real in (step for step in (a, b) if step.replay and not step.compiled):
            own = of_calls(real, real.replay or real, "outputs", in_order=True)
            self._outputs = max([self._outputs, *(d for _, d in own if d and d < math.inf)])
        if _loss_divisor(a, b) != 1:
            return []
        first, second = (replace(s.replay or s, generators=s.generators) for s in (a, b))
        found = (gap for gap in other._of_arithmetic(first, second) if gap.differs)
        return [gap._replace(replayed=True) for gap in found]

    def _of_weights(self, a: Step, b: Step) -> Iterator[Gap]:
        yield from causes.other_weights(a, b)
        pairs = list(in_both(a.weights, b.weights))
        self._note_unseen(a.weights.keys() ^ b.weights.keys())
        trained = a.gradients.keys() - self._noise
        self._weights = pooled(pair for pair in pairs if pair[0] in trained)
        # A deep batch-norm net magnifies far more, and has a gradient that shows it.
        size = math.sqrt(sum(x.squares for name, x, _ in pairs if name in trained))
        slope = min(a.grad_norm or 0.0, b.grad_norm or 0.0) * size / max(abs(a.loss or 0.0), 1.0)
        self._gain = slope if slope < math.inf else 0.0
        drift = max((distance(*each) for each in self._last.values()), default=0.0)
        for name, x, y in pairs:
            last, self._last[name] = self._last.get(name), (x, y)
            if not (found := distance(x, y)):
                continue
            allowed, cause = _MARGIN * dtype_eps(x, y), causes.FIRST_WEIGHTS
            if last is not None:
                allowed, cause = allowed + 2 * distance(*last), causes.WRITTEN
            # What both runs write, such as running statistics, follows the rest.
            is_written = last is None or (last[0].hash != x.hash and last[1].hash != y.hash)
            if drift + self._outputs and is_written and (dtype_eps(x, y) or x.shape):
                allowed += _MARGIN * (self._eps + self._outputs) + _THROUGH_A_MODEL * drift
            yield Gap("weights", name, found, allowed, causes.values(x, y), cause)

    def _of_optimizer(self, a: Step, b: Step) -> Iterator[Gap]:
        yield from causes.other_optimizers(a, b)
        kinds: dict[str, list[Pair]] = {}
        for pair in in_both(a.state, b.state):
            kinds.setdefault(pair[0].partition(OF_A_RANK)[0].rpartition(".")[2], []).append(pair)
        for pairs in kinds.values():
            for (name, x, y), found, _ in with_floors(pairs):
                allowed = _MARGIN * (dtype_eps(x, y) + _LONG_SUM + self._gradients)
                if found:
                    yield Gap("optimizer", name, found, allowed, causes.values(x, y), causes.STATE)

    def _of_batch(self, a: Step, b: Step) -> list[Gap]:
        def gaps(in_order: bool) -> Iterator[Gap]:
            for name, found in of_calls(a, b, "batch", in_order=in_order):
                x, y = a.table("batch")[name], b.table("batch")[name]
                eps = dtype_eps(x, y)
                allowed = eps and _MARGIN * (eps + _LONG_SUM + self._outputs)
                if found is None:
                    self._note_unseen({name})
                elif found:
                    yield Gap("batch", name, found, allowed, causes.values(x, y), causes.BATCH)

        self._note_unseen(a.table("batch").keys() ^ b.table("batch").keys())
        found, self._in_order = list(gaps(True)), a.ranks == b.ranks
        if any(gap.differs for gap in found):
            unordered = [gap.distance for gap in gaps(False)]
            # The same rows in another order have the very same hashes.
            if not unordered and None not in dict(of_calls(a, b, "batch", in_order=False)).values():
                found, self._in_order = [], False
        return found

    def _of_arithmetic(self, a: Step, b: Step) -> list[Gap]:
        pairs = [] if a.skipped or b.skipped else list(in_both(a.gradients, b.gradients))
        before, forward = self._outputs, self._of_forward(a, b)
        if (first := next((gap for gap in forward if gap.differs), None)) and pairs:
            # What does not reach the gradients, such as the output at a padded place, is no fault.
            reach = max(2 * self._eps, min(first.distance, 1) / 1000)
            if pooled(pairs) < reach:
                self._outputs, self._outputs_count = before, False
                self._note_unseen({first.name})
                forward = [forward[0]._replace(allowed=math.inf), *self._of_forward(a, b)]
        return [*forward, *self._of_loss(a, b), *self._of_gradients(a, b, pairs)]

    def _of_forward(self, a: Step, b: Step) -> list[Gap]:
        gaps, seen, cause = [], set[str](), causes.of_forward(a, b)
        for table in ("modules", "outputs") if self._outputs_count else ():
            for name, found in of_calls(a, b, table, in_order=self._in_order):
                x, y = a.table(table)[name], b.table(table)[name]
                # A module's shape may follow a flipped index, as an expert's does.
                if found is None or x.shape != y.shape:
                    continue
                # Rounding points nowhere, so it meets only a share of the steepest slope.
                whole = max(_THROUGH_A_MODEL, self._gain / 20)
                depth = _MARGIN if seen or table == "modules" else whole
                allowed = depth * self._eps if self._eps < 1e-4 else _MARGIN * self._eps
                allowed += _MARGIN * self._outputs + self._reach
                self.limits["forward"] = allowed
                seen.add(table)
                if found:
                    gaps.append(Gap("forward", name, found, allowed, None, cause))
                    self._outputs = max(self._outputs, found if found < math.inf else 0.0)
        if "outputs" not in seen:
            self._outputs = max(self._outputs, self._eps)
        if "outputs" not in seen or not self._in_order:
            self._outputs = max(self._outputs, self._reach / 5, self._eps * bool(gaps))
        return gaps

    def _of_loss(self, a: Step, b: Step) -> Iterator[Gap]:
        if a.loss is None or b.loss is None:
            return
        other = b.loss / _loss_divisor(a, b)
        # A loss whose terms cancel, as a policy's does, is as exact as the outputs are.
        outputs = (x.norm / math.sqrt(math.prod(x.shape) or 1) for x in a.table("outputs").values())
        sizes = abs(a.loss), abs(other), min(max(outputs, default=1.0), 1.0), self._loss
        self._loss = max(filter(math.isfinite, sizes))
        allowed = self.limits["loss"] = _MARGIN * (self._eps / 4 + _LONG_SUM + self._outputs)
        if a.loss != other and (math.isfinite(a.loss) or math.isfinite(other)):
            found = abs(a.loss - other) / self._loss if math.isfinite(a.loss + other) else math.inf
            yield Gap("loss", "loss", found, allowed, (a.loss, b.loss), causes.of_loss(a, b))

    def _of_gradients(self, a: Step, b: Step, pairs: list[Pair]) -> list[Gap]:
        allowed = _MARGIN * (self._eps + max((dtype_eps(x, y) for _, x, y in pairs), default=0.0))
        if self._outputs:
            # A distance d flips a share d of the ReLUs, and each flip is a jump.
            allowed += 6 * math.sqrt(self._outputs) + _ONE_FLIP + _MARGIN * self._reach
        self.limits["gradients"], gaps = allowed, list[Gap]()
        if not (a.skipped or b.skipped):
            gaps += causes.lacking_gradients(a, b)
        cause, self._noise = causes.of_gradients(a, b), set() if pairs else self._noise
        for (name, x, y), found, is_noise in with_floors(pairs):
            self._noise.update([name] if is_noise else [])
            if found:
                gaps.append(Gap("gradients", name, found, allowed, causes.values(x, y), cause))
                self._gradients = max(self._gradients, found if found < math.inf else 0.0)
        return sorted(gaps, key=lambda gap: -gap.distance)

    def _of_update(self, a: Step, b: Step) -> Iterator[Gap]:
        if a.skipped != b.skipped:
            said = tuple("skipped" if step.skipped else "made" for step in (a, b))
            yield Gap("update", "the update", values=said, cause=causes.SKIP)
        gaps, is_exact = [], not (self._gradients or self._weights)
        states = in_both(a.state, b.state)
        eps = max((dtype_eps(x, y) for _, x, y in states), default=0.0) + _LONG_SUM
        for name, x, y in in_both(a.updated, b.updated):
            before, self._last[name] = self._last.get(name), (x, y)
            if before is None or not distance(x, y) or not math.isfinite(x.squares + y.squares):
                continue
            moves = [list(map(sub, t.sums, s.sums)) for s, t in zip(before, (x, y), strict=True)]
            if size := max(math.hypot(*each) for each in moves):
                allowed = _MARGIN * (eps + dtype_eps(x, y) * x.norm / size)
                if not is_exact:
                    allowed += 2 * _ONE_FLIP + _MARGIN * math.sqrt(self._gradients)
                    allowed += math.inf if name in self._noise else 0.0
                found = math.dist(*moves) / size
                gaps.append(Gap("update", name, found, allowed, cause=causes.UPDATE))
        # Adam makes whole steps of noise, so once the gradients have parted, the median decides.
        gaps.sort(key=lambda gap: -gap.share)
        yield from gaps if is_exact else gaps[len(gaps) // 2 :][:1]

    def _note_unseen(self, names: set[str]) -> None:
        self.unseen |= dict.fromkeys(sorted(name for name in names if OF_A_RANK not in name))


def _loss_divisor(a: Step, b: Step) -> float:
    """Return what makes b's loss a's, where one run divides its gradients instead of its loss."""
    if not (a.loss and b.loss and a.backwards and b.backwards and math.isfinite(a.loss + b.loss)):
        return 1.0
    ratios = 1.0, b.backwards / a.backwards, a.ranks / b.ranks
    ratio = min(ratios, key=lambda each: abs(a.loss - b.loss / each))  # type: ignore[operator]
    norms = a.applied_norm(), b.applied_norm()
    return ratio if math.isclose(*norms, rel_tol=0.1) else 1.0


def _of_generators(a: Step, b: Step, gaps: list[Gap]) -> Iterator[Gap]:
    """A draw may count for nothing, as that of a layer drop of 0, so its effect has to show."""
    later = [gap for gap in gaps if gap.stage in ("forward", "loss", "gradients")]
    drops = any(mode.startswith("dropout") for mode in a.modes.values())
    if any(gap.differs or (drops and gap.stage != "gradients") for gap in later):
        for name, (state, drew) in a.generators.items():
            other, other_drew = b.generators.get(name, (state, False))
            if state != other and drew and other_drew:
                yield Gap("rng", name, cause=causes.RNG)
