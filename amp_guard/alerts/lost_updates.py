"""Updates that are too small to move a weight that is stored in 16 bits.

A weight counts only if it has not moved since the guard first saw it, although its gradients have
pushed it far enough. One that has moved and then settled may simply have converged.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, optim
from torch.optim import Optimizer

from amp_guard.alerts import loop_code, sampling
from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.sampling import NARROW, Sample, Values
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.optimizers import optimizers_in, parameters_of
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import counted, figure, listed

_ELEMENTS, _VECTORS, _MATRICES = 64, 12, 12
_LEAST_STEPS = 20
_OF_A_TENSOR, _OF_ALL = 0.9, 0.7
"""The share of values that must be stuck."""
_IF_PUSHED_FAR, _FAR = 0.5, 8
"""A smaller share will do, of values that have been pushed this many times as far."""
# In spacings, how far the gradients must have pushed a value. An optimizer that is not torch's may
# keep the remainders or round at random, and by then either would have moved it.
_PUSH_ADAPTIVE, _PUSH_SGD, _PUSH_UNKNOWN = 0.5, 2.0, 16.0
_ADAPTIVE = (
    *(optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax),
    *(optim.RMSprop, optim.Adagrad),
)
_SQUARES = "exp_avg_sq", "square_avg", "sum"
_PLAIN_STATE = frozenset({"step", "exp_avg", "momentum_buffer", "max_exp_avg_sq", *_SQUARES})
_dtype = attrgetter("dtype")


class _Rule(NamedTuple):
    """How a parameter is being updated at one step."""

    rate: float
    is_full_rate: bool
    """No warm-up or decay is known to hold it down."""
    push: float
    eps: float | None = None
    """None where the update is the gradient times the rate."""


_Rules = dict[int, _Rule]
"""By the parameter's id."""


@dataclass
class _Track:
    """The sampled values of one parameter."""

    first: Values
    moved: Any = False
    pushed: Any = 0.0
    largest_update: Any = 0.0
    rates: list[float] = field(default_factory=list)
    """The last two."""
    rule: _Rule | None = None

    def add(self, steps: int, rule: _Rule, weights: Values, grad: Values, squares: Values) -> None:
        if not len(self.first) == len(weights) == len(grad) == len(squares):
            return
        if rule.eps is not None:
            # Without the bias correction this is too large at first, hence the limit.
            size = np.maximum(np.sqrt(np.abs(squares)), np.abs(grad))
            grad = grad / (size + max(rule.eps, 1e-30))
        self.moved |= weights != self.first
        self.pushed += steps * rule.rate * grad
        self.largest_update = np.maximum(self.largest_update, rule.rate * abs(grad))
        self.rates, self.rule = [*self.rates[-1:], rule.rate], rule


class _Taken(NamedTuple):
    steps: int
    """Since the sample before."""
    sample: Sample
    rules: _Rules
    """For each of these, the sample has the values, the gradient and the second moment."""


class _Weights:
    """What is known of one optimizer's narrow weights."""

    def __init__(self, step: int, parameters: list[Tensor]) -> None:
        vectors = [p for p in parameters if p.dim() < 2]
        matrices = [p for p in parameters if p.dim() >= 2]
        chosen = sampling.spread(vectors, _VECTORS) + sampling.spread(matrices, _MATRICES)
        self.ids, self.since, self.last = list(map(id, chosen)), step, step - 1
        self.is_told = False
        self._tracks: dict[int, _Track] = {}
        self._first = Sample(chosen, _ELEMENTS)
        self._unread: list[_Taken] = []

    def take(self, step: int, tensors: list[Tensor], rules: _Rules) -> None:
        self._unread.append(_Taken(step - self.last, Sample(tensors, _ELEMENTS), rules))
        self.last = step

    def when_read(self, view: StepView, then: Callable[[dict[int, _Track]], None]) -> None:
        """Give `then` the tracks, by the parameters' ids, once they are up to date."""
        unread, self._unread = self._unread, []

        def follow() -> None:
            if not self._tracks:
                self._tracks = dict(zip(self.ids, map(_Track, self._first.values()), strict=True))
            for steps, sample, rules in unread:
                values = sample.values()
                for number, (key, rule) in enumerate(rules.items()):
                    self._tracks[key].add(steps, rule, *values[3 * number : 3 * number + 3])
            then(self._tracks)

        sampling.when_read([self._first, *(each.sample for each in unread)], view, follow)


class LostUpdates:
    def __init__(self) -> None:
        self._known: WeakKeyDictionary[object, _Weights] = WeakKeyDictionary()
        self._rates_by_hand: dict[int, float] = {}

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        owner = self if update is None else update.optimizer
        if not (narrow := _narrow(view, update)):
            return
        known, step = self._known.get(owner), view.number
        if known is None or step < known.last or not set(known.ids) <= set(map(id, narrow)):
            if not (usable := list(filter(holds_floats, narrow))):
                return
            known = self._known[owner] = _Weights(step, usable)
        if update is None and not view.skipped:
            # The loop will have cleared the gradients by the time that its update is over.
            rates = self._rates_by_hand.items()
            rules = {key: _Rule(rate, True, _PUSH_SGD) for key, rate in rates}
            _look(known, narrow, rules, {}, view)

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        known = self._known.get(self if update is None else update.optimizer)
        if known is None or known.is_told or view.skipped:
            return
        if update is None:
            self._rates_by_hand = _rates_by_hand(view, set(known.ids))
        else:
            optimizer = update.optimizer
            if type(optimizer).__module__.startswith("torch.distributed."):
                optimizer = optimizers_in(optimizer)[-1]  # It updates this rank's share.
            rules = _rules(optimizer, set(known.ids))
            _look(known, _narrow(view, update), rules, optimizer.state if rules else {}, view)


def _narrow(view: StepView, update: UpdateView | None) -> list[Tensor]:
    """With master weights, the optimizer's own parameters are not narrow."""
    own = view.trainable() if update is None else parameters_of([update.optimizer])
    return [] if NARROW.isdisjoint(map(_dtype, own)) else [p for p in own if p.dtype in NARROW]


def _rules(optimizer: Optimizer, ids: set[int]) -> _Rules:
    kind = next(base for base in type(optimizer).__mro__ if "step" in vars(base))
    is_torchs = kind in (*_ADAPTIVE, optim.SGD) and not compat.has_step_hooks(optimizer)
    if not is_torchs and len(optimizers_in(optimizer)) > 1:
        return {}
    rules = {}
    for group in optimizer.param_groups:
        wanted = [p for p in group["params"] if id(p) in ids]
        if not wanted or (rate := _number(group.get("lr"))) is None:
            continue
        full = max(_number(group.get(key)) or 0.0 for key in ("initial_lr", "max_lr"))
        for parameter in wanted:
            state = optimizer.state.get(parameter, {})
            if is_torchs:
                push = _PUSH_SGD if kind is optim.SGD else _PUSH_ADAPTIVE
            elif _PLAIN_STATE.issuperset(k for k, value in state.items() if _is_array(value)):
                push = _PUSH_UNKNOWN
            else:
                continue
            adapts = kind in _ADAPTIVE or not state.keys().isdisjoint(_SQUARES)
            eps = _number(group.get("eps")) or 0.0 if adapts else None
            gain = 1.0 if adapts else 1 / max(1 - (_number(group.get("momentum")) or 0.0), 0.01)
            rules[id(parameter)] = _Rule(rate * gain, rate >= full / 2, push, eps)
    return rules


def _is_array(state: object) -> bool:
    """Whether it could hold remainders or master weights."""
    return state.numel() > 1 if isinstance(state, Tensor) else not isinstance(state, Real | None)


def _number(setting: object) -> float | None:
    is_number = isinstance(setting, Real) or (isinstance(setting, Tensor) and setting.numel() == 1)
    return float(setting) if is_number else None  # type: ignore[arg-type]


def _rates_by_hand(view: StepView, ids: set[int]) -> dict[int, float]:
    """Of updates that take from a parameter its gradient times some numbers."""
    rates = {}
    for call, index, target in loop_code.writes(view.recording):
        terms = loop_code.terms_of(call, index) if id(target) in ids else None
        if terms and terms.factors and list(map(id, terms.gradients)) == [id(target)]:
            rate = abs(math.prod(terms.factors))
            if rate < math.inf and set(map(id, terms.tensors)) <= {id(target)}:
                rates[id(target)] = rate
    return rates


def _look(known: _Weights, narrow: list[Tensor], rules: _Rules, state: Any, view: StepView) -> None:
    """Sample the weights that have a rule, and judge them. `state` is their optimizer's."""
    step, tensors, taken = view.number, [], {}
    parameters = {id(p): p for p in narrow if id(p) in rules}
    for key, parameter in parameters.items():
        own = state.get(parameter, {})
        squares = next((own[name] for name in _SQUARES if name in own), parameter.grad)
        three: list[Any] = [parameter, parameter.grad, squares]
        if all(map(holds_floats, three)):
            tensors += three
            taken[key] = rules[key]
    if not taken or known.is_told or step <= known.last:
        return
    known.take(step, tensors, taken)
    if step - known.since < _LEAST_STEPS:
        return
    site = call_sites.here()

    def judge(tracks: dict[int, _Track]) -> None:
        found = (_Stuck.of(parameters[key], tracks[key]) for key in taken)
        if not known.is_told and (stuck := _worth_an_alert(list(filter(None, found)))):
            known.is_told = True
            _report(stuck, len(taken), step - known.since, site, view)

    known.when_read(view, judge)


def _worth_an_alert(judged: list[_Stuck]) -> list[_Stuck]:
    """The worst comes first. Once one proves the fault, those that are as stuck are named too."""
    active, stuck = sum(e.active for e in judged), sum(e.share * e.active for e in judged)
    least = _OF_ALL if stuck >= _OF_ALL * active else _OF_A_TENSOR
    worth = [
        each
        for each in judged
        if (each.share >= least and each.pushed >= 1)
        or (each.share >= _IF_PUSHED_FAR and each.pushed >= _FAR)
    ]
    if worth:
        worth = [each for each in judged if each.share >= min(w.share for w in worth)]
    return sorted(worth, key=lambda each: (-each.share, -each.spacing / each.update))


class _Stuck(NamedTuple):
    parameter: Tensor
    active: int
    """Of the sampled values that have had a gradient."""
    share: float
    """Of those, the ones that have never moved and whose updates are too small to move them."""
    pushed: float
    """How far, over the distance that its rule asks for."""
    value: float
    spacing: float
    update: float
    """These three are medians of the stuck values."""

    @classmethod
    def of(cls, parameter: Tensor, track: _Track) -> _Stuck | None:
        rule = track.rule
        if rule is None or not rule.is_full_rate or not 0 < track.rates[-1] <= track.rates[0]:
            return None
        spacing, active = sampling.spacing(track.first, parameter.dtype), track.largest_update > 0
        if not (count := int(active.sum())):
            return None
        stuck = active & ~track.moved & (track.largest_update < spacing / 2)
        if not stuck.any():
            return cls(parameter, count, 0.0, 0.0, 0.0, 0.0, 1.0)
        sizes = abs(track.pushed) / spacing, abs(track.first), spacing, track.largest_update
        pushed, *medians = (float(np.quantile(s[stuck], 0.5, method="lower")) for s in sizes)
        return cls(parameter, count, stuck.sum() / count, pushed / rule.push, *medians)


def _report(stuck: list[_Stuck], sampled: int, steps: int, site: Site, view: StepView) -> None:
    worst, index = stuck[0], view.names()
    names = [index.tensor(each.parameter) for each in stuck]
    dtype = dtype_name(worst.parameter.dtype)
    is_in_a_model = index.storage(compat.storage_key(worst.parameter))
    found = Diagnosis(
        AlertKind.LOST_UPDATES,
        StepPhase.OPTIMIZER,
        title=f"updates of {listed(names, 1)} round away in {dtype}",
        module=names[0].rpartition(".")[0] if is_in_a_model else None,
        harmed_names=names,
        event=f"the weights are stored in {dtype}",
        explanation=[
            f"{worst.share:.0%} of {counted(worst.active, 'sampled value')} of {names[0]} are "
            f"where they were {steps:,} steps ago, although they have gradients",
            f"{dtype} has a spacing of {figure(worst.spacing)} at {figure(worst.value)}, and an "
            f"update is about {figure(worst.update)}. Less than half a spacing is lost",
        ],
        notes=[f"{len(stuck)} of {counted(sampled, 'sampled tensor')}: others may be stuck too"],
        advice=[
            "keep the weights in float32 and run the model under autocast, or use an optimizer "
            "with master weights, Kahan summation or stochastic rounding"
        ],
    )
    view.alert(found, site)
