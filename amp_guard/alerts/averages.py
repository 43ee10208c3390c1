"""Averages and target networks that the loop updates, in steps too small for their 16 bits."""

from collections.abc import Iterator
from itertools import chain, compress, islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp_guard.alerts import loop_code, sampling
from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.sampling import NARROW, Sample
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.replay.calls import RecordedCall
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import counted

_ELEMENTS, _TENSORS, _CANDIDATES, _LINES = 128, 12, 96, 4
_LEAST_STEPS, _LEAST_SAMPLES = 20, 3
_SPACINGS, _SHARE_OF_VALUE = 8, 0.05
"""By both of these, a value must differ from the weight that it follows."""
_LEAST_VALUES, _STUCK = 8, 0.3
_inputs, _tensor, _dtype = attrgetter("inputs"), itemgetter(0), attrgetter("dtype")


class _Pair(NamedTuple):
    weight: Tensor
    old: Tensor
    new: Tensor
    """The average before and after. They are one tensor where it is written in place."""


class _Window(NamedTuple):
    """Samples of the averages that one line updates."""

    weights: list[int]
    steps: list[int]
    samples: list[Sample]
    states: set[object]
    """The places and versions that the averages have had."""


class LostAverages:
    """An average may follow at first, while its decay warms up, so each window is judged anew."""

    def __init__(self) -> None:
        self._windows: dict[object, _Window] = {}
        """By line."""
        self._told: set[object] = set()

    def look(self, view: StepView) -> None:
        calls = [call for call in view.recording.calls if not call.from_model]
        if NARROW.isdisjoint(map(_dtype, map(_tensor, chain.from_iterable(map(_inputs, calls))))):
            return
        lines: dict[object, tuple[Site, dict[int, _Pair]]] = {}
        for call, pair in _updates(view):
            pairs = lines.setdefault(_line(call), (call.site, {}))[1]
            pairs.setdefault(id(pair.weight), pair)
        for line, (site, pairs) in islice(lines.items(), _LINES):
            if line not in self._told:
                self._follow(line, site, sampling.spread(list(pairs.values()), _TENSORS), view)

    def _follow(self, line: object, site: Site, pairs: list[_Pair], view: StepView) -> None:
        step, weights = view.number, [id(pair.weight) for pair in pairs]
        window = self._windows.get(line)
        if window is None or window.weights != weights or window.steps[-1] > step:
            window = self._windows[line] = _Window(weights, [], [], set())
        elif window.steps[-1] == step:
            return
        window.steps.append(step)
        window.samples.append(Sample(list(chain.from_iterable(pairs)), _ELEMENTS))
        window.states.add(tuple((_place(pair.old), compat.version(pair.old)) for pair in pairs))
        steps = step - window.steps[0]
        if len(window.steps) < _LEAST_SAMPLES or steps < _LEAST_STEPS:
            return
        self._windows[line] = _Window(weights, [step], window.samples[-1:], set())
        if len(window.states) == 1 and _place(pairs[0].old) != _place(pairs[0].new):
            return  # The result is not stored back: it is a blend with fixed weights.
        samples = [window.samples[0], *window.samples[-2:]]

        def judge() -> None:
            behind, stuck = _count_stuck(pairs, samples)
            if stuck.sum() >= max(_LEAST_VALUES, _STUCK * behind.sum()):
                self._told.add(line)
                self._windows.pop(line, None)
                harmed = list(compress(pairs, stuck))
                view.alert(_describe(harmed, stuck.sum(), behind.sum(), steps, view), site)

        sampling.when_read(samples, view, judge)


def _count_stuck(pairs: list[_Pair], samples: list[Sample]) -> np.ndarray:
    """Return for each pair how many values lag behind, and how many of those have not moved."""
    first, before, now = map(Sample.values, samples)
    counts = np.zeros((2, len(pairs)), np.int64)
    for number, pair in enumerate(pairs):
        weight, old, new = now[3 * number : 3 * number + 3]
        gap, earlier_gap = weight - old, before[3 * number] - old
        spacing = sampling.spacing(old, pair.old.dtype)
        least = np.maximum(_SPACINGS * spacing, _SHARE_OF_VALUE * abs(old))
        lags = (abs(gap) >= least) & (gap * earlier_gap > 0) & (old != 0)
        stays = (abs(new - old) < spacing / 2) & (old == first[3 * number + 1])
        counts[:, number] = lags.sum(), (lags & stays).sum()
    return counts


def _updates(view: StepView) -> Iterator[tuple[RecordedCall, _Pair]]:
    """Where a narrow tensor becomes a weighted sum of itself and of one trained weight."""
    recording, optimizers = view.recording, view.optimizers
    trained = parameters_of(optimizers) or [p for p in view.trainable() if p.grad is not None]
    weights = {_place(weight): weight for weight in trained if holds_floats(weight)}
    if not weights:
        return
    made = [(slot.call, slot.index, tensor) for tensor, slot in recording.alive()]
    # In the loop's order, so that every step samples the same tensors.
    order = {call: number for number, call in enumerate(recording.calls)}
    made.sort(key=lambda each: (order.get(each[0], -1), each[1]))
    writes = list(loop_code.writes(recording))
    written = {_place(target) for _, _, target in writes if holds_floats(target)}
    by_line: dict[object, list[tuple[RecordedCall, int, Tensor]]] = {}
    for call, index, new in chain(writes, made):
        if not call.from_model and call.gradient_of is None:
            by_line.setdefault(_line(call), []).append((call, index, new))
    for same_line in by_line.values():
        for call, index, new in sampling.spread(same_line, _CANDIDATES):
            terms = loop_code.terms_of(call, index)
            if terms is None or terms.gradients or 0 in terms.factors:
                continue
            if not all(map(holds_floats, [new, *terms.tensors])):
                continue
            sources = {_place(tensor): tensor for tensor in terms.tensors}
            followed = [weights[place] for place in sources if place in weights]
            others = [tensor for place, tensor in sources.items() if place not in weights]
            if len(followed) == len(others) == 1 and _place(new) not in weights:
                pair = _Pair(followed[0], others[0], new)
                # Where the loop writes the average, that write counts, and not what led to it.
                is_final = _place(new) == _place(pair.old) or _place(pair.old) not in written
                first = min((order.get(each, 0) for each in call.parents), default=order[call])
                rounds_at_random = any(each.random for each in recording.calls[first : order[call]])
                if _fits(pair) and is_final and not rounds_at_random:
                    yield call, pair


def _line(call: RecordedCall) -> object:
    """With its caller, since one function may update several averages."""
    return tuple(call.site.stack[:2])


def _fits(pair: _Pair) -> bool:
    return pair.old.dtype in NARROW and len({compat.local(tensor).shape for tensor in pair}) == 1


def _place(tensor: Tensor) -> tuple[int, torch.device]:
    """The same for a parameter and for its entry in a `state_dict`."""
    local = compat.local(tensor)
    return local.data_ptr(), local.device


def _describe(pairs: list[_Pair], stuck: int, behind: int, steps: int, view: StepView) -> Diagnosis:
    dtype, names = dtype_name(pairs[0].old.dtype), view.names()
    return Diagnosis(
        AlertKind.LOST_UPDATES,
        StepPhase.STATE,
        title=f"updates of an average round away in {dtype}",
        harmed_names=[f"the average of {names.tensor(pair.weight)}" for pair in pairs],
        event=f"the result is stored in {dtype}",
        explanation=[
            f"of {counted(behind, 'sampled value')} that are {_SHARE_OF_VALUE:.0%} or more away "
            f"from the weights that they follow, {stuck:,} are where they were {steps:,} steps ago",
            f"{dtype} loses a change of less than half its spacing, which is at least "
            f"{torch.finfo(pairs[0].old.dtype).eps / 4:.2%} of the value",
        ],
        advice=["keep the average in float32, and cast a copy of it where you need one"],
    )
