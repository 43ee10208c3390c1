"""The recent rates, weights and state of one optimizer, from which damage gets its cause."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.hooks.optimizers import Key, parameters_of, state_of
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.measure import Scan
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.records import HISTORY


class RateRise(NamedTuple):
    """A rise of one parameter group's learning rate."""

    step: int
    """The step at which it began."""
    before: float
    after: float
    is_sudden: bool
    record: float
    """Its factor over the highest rate that the run had had. A schedule's restart has about 1."""

    @property
    def harmful_share(self) -> float:
        """The progress that it must undo to be reported: the less, the less like a schedule."""
        if not self.is_sudden:
            return math.inf
        if self.record > THRESHOLDS.far_record_rate:
            return THRESHOLDS.harmful
        return THRESHOLDS.severe if self.record > THRESHOLDS.record_rate else THRESHOLDS.total


class Corruption(NamedTuple):
    """A weight or an optimizer's state that no update could have made."""

    holder: int
    """The id of the parameter."""
    evidence: str
    severity: float
    onset: int
    state: str = ""
    optimizer: Any = None
    """These two are given if it is in the parameter's state, and not in the parameter."""
    is_deliberate: bool = False
    """The loop wrote values of an ordinary size, as pruning and re-initialising do."""
    is_blown_up: bool = False
    """It has grown far, and past every other weight."""
    is_frozen: bool = False


class _Weights(NamedTuple):
    step: int
    ids: list[int]
    versions: list[int]
    scan: Scan
    """It may go on with the optimizer's state."""

    @property
    def peaks(self) -> np.ndarray:
        return self.scan.peaks[: len(self.ids)]

    @property
    def peak(self) -> float:
        return self.scan.peak if len(self.scan) == len(self.ids) else self.peaks.max(initial=0)


class _State(NamedTuple):
    step: int
    keys: list[Key]
    scan: Scan


def rates_of(optimizer: Optimizer) -> list[float]:
    """Return the groups' rates, with 0 for one on a GPU, which the host would have to wait for."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [float(r) if r is not None and getattr(r, "is_cpu", True) else 0.0 for r in rates]


class StateLog:
    """Keeps one optimizer's recent scans, and waits for one only if there is damage to explain."""

    def __init__(self) -> None:
        self.rates: deque[tuple[int, list[float]]] = deque(maxlen=HISTORY)
        """The rates of the updates that have made the present weights, by step."""
        self.schedule: deque[tuple[int, list[float]]] = deque(maxlen=HISTORY)
        """The rates of every step, also of one that was dropped or rolled back."""
        self.highest_rate = 0.0
        """The highest before the steps that `rates` holds."""
        self.written: set[int] = set()
        """The parameters that the loop has written since the last update."""
        self.writes_routinely = False
        """It wrote some before that update too, as a loop that clips its weights does."""
        self._weights: deque[_Weights] = deque(maxlen=4)
        self._states: deque[_State] = deque(maxlen=3)
        self._updates = 0

    def note_update(
        self,
        step: int,
        optimizer: Optimizer | None,
        parameters: list[Tensor],
        rates: list[float],
        scan: Scan,
    ) -> None:
        """Log an update. `scan` begins with the parameters as it has left them."""
        if len(self.rates) == HISTORY:
            self.highest_rate = max([self.highest_rate, *self.rates[0][1]])
        self.rates.append((step, rates))
        versions = compat.versions(parameters)
        self._weights.append(_Weights(step, list(map(id, parameters)), versions, scan))
        self.writes_routinely = bool(self.written)
        self.written.clear()
        if optimizer is not None and self._updates % THRESHOLDS.state_scan_steps == 0:
            self._states.append(_sample(step, optimizer))
        self._updates += 1

    def forget(self, since: int) -> None:
        while len(self.rates) > 1 and self.rates[-1][0] >= since:
            self.rates.pop()
        self._weights.clear()
        self.forget_state()

    def forget_state(self) -> None:
        """Drop the scans of the optimizer's state, whose next need not follow from its last."""
        self._states.clear()
        self._updates = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the highest and the last rates, since a schedule may go wrong just at a resume."""
        highest = max([self.highest_rate, *chain.from_iterable(rates for _, rates in self.rates)])
        return {"highest_rate": highest, "rates": list(self.rates[-1][1]) if self.rates else []}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StateLog":
        log = cls()
        log.highest_rate = float(state["highest_rate"])
        if rates := list(map(float, state["rates"])):
            # Before every step of the resumed run, which in a plain loop counts from 0 again.
            log.rates.append((-1, rates))
        return log

    def earlier_rates(self, rates: list[float]) -> list[float] | None:
        """Return the rates of a few updates ago, if these have jumped since."""
        first = max(len(self.rates) - THRESHOLDS.rate_jump_updates, 0)
        old = self.rates[first][1] if self.rates else []
        for new, each in zip(rates, old, strict=False):
            if new > THRESHOLDS.rate_jump * each > 0:
                return old
        return None

    def rate_rise(
        self, since: int, pending: tuple[int, list[float]] | None = None
    ) -> RateRise | None:
        """Return the largest rise in any group, from a few updates before step `since`."""
        history = [*self.rates, *filter(None, [pending])]
        first = max(sum(step < since for step, _ in history) - THRESHOLDS.rate_jump_updates, 0)
        schedule, rises = sorted(dict([*self.schedule, *history]).items()), []
        for group, before in enumerate(history[first][1] if history else ()):
            peak_at, after = max(_of_group(history[first:], group), key=lambda each: each[1])
            if after > THRESHOLDS.rate_jump * before > 0:
                series = [each for each in _of_group(schedule, group) if each[0] <= peak_at]
                start = THRESHOLDS.rate_rise_start * before
                calm = max(at for at, (_, rate) in enumerate(series) if rate <= start)
                began, rate = series[calm + 1]
                earlier = (each for step, rates in history if step < began for each in rates)
                record = after / max([self.highest_rate, before, *earlier])
                is_sudden = rate > THRESHOLDS.sudden_rate * before
                rises.append(RateRise(began, before, after, is_sudden, record))
        return max(rises, key=lambda rise: rise.after / rise.before, default=None)

    def written_weights(self, step: int, parameters: list[Tensor]) -> list[Corruption]:
        """Return the weights that are not as the last update left them."""
        if not self._weights or (last := self._weights[-1]).ids != list(map(id, parameters)):
            return []
        now, versions, found = measure.scan_peaks(parameters).peaks, compat.versions(parameters), []
        seen = [
            version != old or key in self.written
            for version, old, key in zip(versions, last.versions, last.ids, strict=True)
        ]
        changed = np.flatnonzero((now != last.peaks) | seen).tolist()
        written = [index for index in changed if seen[index]]
        share = len(written) / len(parameters)
        is_load = are_meant(last.peaks[written], now[written], last.peak, share)
        for index in changed:
            old, new = last.peaks[index], now[index]
            is_ordinary = (is_load and seen[index]) or are_meant([old], [new], last.peak, 0)
            evidence = (
                f"its peak went from {figure(old)} to {figure(new)} after the update of step "
                f"{last.step:,}, so no update did this"
            )
            each = Corruption(last.ids[index], evidence, _factor(old, new), step)
            is_deliberate = seen[index] and is_ordinary
            found.append(each._replace(is_deliberate=is_deliberate, is_blown_up=not is_ordinary))
        return found

    def has_weight_jump(self) -> bool:
        """Return whether the last update left a weight that is absurd beside those before it."""
        if len(self._weights) < 2:
            return False
        old, new = self._weights[-2], self._weights[-1]
        is_read = old.scan.ready and new.scan.ready
        return is_read and bool(new.peak > THRESHOLDS.absurd_weight_jump * old.peak > 0)

    def jumped_weights(self) -> list[Corruption]:
        """Return the few weights that one step has made far larger than any weight was."""
        found: list[Corruption] = []
        for old, new in pairwise(self._weights):
            jumped = np.flatnonzero(new.peaks > THRESHOLDS.weight_jump * old.peak).tolist()
            most = max(len(new.ids) * THRESHOLDS.jumped_share, 1)
            if not found and old.ids == new.ids and len(jumped) <= most:
                for index in jumped:
                    before, peak = old.peaks[index], new.peaks[index]
                    evidence = (
                        f"its peak went from {figure(before)} to {figure(peak)} between the "
                        f"updates of steps {old.step:,} and {new.step:,}"
                    )
                    found.append(Corruption(new.ids[index], evidence, peak, new.step))
        return found

    def impossible_state(
        self, step: int, optimizer: Optimizer, grad_peaks: Mapping[int, float]
    ) -> list[Corruption]:
        """Return the state that gradients with these peaks, by step, could not have led to."""
        samples, found = [*self._states, _sample(step, optimizer)], {}
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        states = (each for each in optimizer.state.items() if isinstance(each[1], dict))
        counts = {id(p): float(state["step"]) for p, state in states if "step" in state}
        weight_peak = self._weights[0].peak if self._weights else math.inf
        for old, new in pairwise(samples):
            peaks = dict(zip(old.keys, old.scan.peaks, strict=True))
            steps = [each for each, _ in self.rates if old.step < each <= new.step]
            largest = max((grad_peaks.get(each, math.inf) for each in steps), default=0.0)
            # A state that is reset along with its step count gets its bias corrected again.
            since = sum(each > old.step for each, _ in self.rates)
            begun_anew = {key for key, count in counts.items() if count <= since}
            for key, peak in zip(new.keys, new.scan.peaks, strict=True):
                if key in peaks and key[0] in groups and key not in found:
                    group = groups[key[0]]
                    decay = float(group.get("weight_decay") or 0)
                    bound = largest + (decay and decay * weight_peak)
                    low, high = _possible_peaks(key[1], group, peaks[key], len(steps), bound)
                    if peak > high or (peak < low and key[0] not in begun_anew):
                        evidence = (
                            f"its peak went from {figure(peaks[key])} after step {old.step:,} to "
                            f"{figure(peak)}, which no gradient of those steps could do"
                        )
                        factor, onset = _factor(peaks[key], peak), old.step + 1
                        found[key] = Corruption(key[0], evidence, factor, onset, key[1], optimizer)
        largest = max(grad_peaks.values(), default=math.inf)
        onset = self._weights[0].step if self._weights else step
        return list(found.values()) or unmatched_moments(optimizer, largest, onset)


def are_meant(old: Collection[float], new: Collection[float], largest: float, share: float) -> bool:
    """Return whether tensors went from the `old` peaks to the `new` ones on purpose.

    `largest` is the model's largest weight before, and `share` the part of its tensors that were
    written. Trained weights that are copied over a whole model may be far larger than random ones.
    """
    if len(new) > 1 and share > THRESHOLDS.loaded_share:
        return all(peak <= THRESHOLDS.loaded_peak * max(largest, 1.0) for peak in new)
    return all(
        peak <= max(THRESHOLDS.peak_margin * before, largest, THRESHOLDS.initial_peak)
        for before, peak in zip(old, new, strict=True)
    )


def _of_group(steps: list[tuple[int, list[float]]], group: int) -> list[tuple[int, float]]:
    return [(step, rates[group]) for step, rates in steps if group < len(rates)]


def _factor(old: float, new: float) -> float:
    low, high = sorted((float(old), float(new)))
    return high / max(low, 1e-12 * high) if high else 1.0


def _sample(step: int, optimizer: Optimizer) -> _State:
    keys, tensors = state_of(optimizer, parameters_of([optimizer]))
    return _State(step, keys, measure.scan_peaks(tensors))


def _possible_peaks(
    name: str, group: dict[str, object], peak: float, updates: int, grad_peak: float
) -> Sequence[float]:
    """Return the range in which a moving average or sum can lie after so many updates."""
    betas, alpha = group.get("betas"), group.get("alpha")
    decay = betas[1] if isinstance(betas, tuple | list) else alpha
    if name in ("exp_avg_sq", "square_avg") and isinstance(decay, float):
        low = peak * decay**updates / THRESHOLDS.moment_margin
        return low, THRESHOLDS.peak_margin**2 * max(peak, grad_peak * grad_peak)
    if name == "exp_avg":
        return 0, THRESHOLDS.peak_margin * max(peak, grad_peak)
    if name == "momentum_buffer" and alpha is None:
        return 0, THRESHOLDS.peak_margin * (peak + updates * grad_peak)
    return 0, math.inf


def unmatched_moments(
    optimizer: Optimizer, grad_peak: float = math.inf, onset: int = 0
) -> list[Corruption]:
    """Return Adam's state in which the first moment is over the bound that the second sets.

    This needs no history, so it also finds state that was wrong when it was loaded.
    """
    found = []
    for group in optimizer.param_groups:
        first, second = map(float, group.get("betas", (1, 0))[:2])
        if not first * first < second < 1:
            continue
        bound = (1 - first) / math.sqrt((1 - second) * (1 - first * first / second))
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            moments = [compat.local(state[k]) for k in ("exp_avg", "exp_avg_sq") if k in state]
            if len(moments) < 2 or not all(map(holds_floats, moments)):
                continue
            with measure.hidden():
                mean, square = moments
                ratio = measure.peak(mean.float() / (square.float().sqrt() + 1e-8))
            if ratio > THRESHOLDS.moment_margin * bound:
                is_huge = measure.peak(mean) > THRESHOLDS.weight_jump * grad_peak
                name = "exp_avg" if is_huge else "exp_avg_sq"
                evidence = (
                    f"exp_avg / sqrt(exp_avg_sq) reaches {figure(ratio)}, and with these betas no "
                    f"gradients can take it past {figure(bound)}"
                )
                found.append(Corruption(id(parameter), evidence, ratio, onset, name, optimizer))
    return found
