"""State that a cast or a load has spoilt: buffers that overflowed, and Adam's second moments."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.alerts import sampling
from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.sampling import Sample, Values
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import call_sites, model_tree
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.numbers import counted, figure, listed

_ROUNDS_TO_INF = 65520.0
_LEAST_SENTINEL = 1e9
_STATISTICS = "running_var", "running_mean"
_ELEMENTS, _TENSORS = 128, 48
_LARGE_UPDATE, _LEAST_SHARE = 20, 0.01
"""In units of the learning rate. Adam's own moments keep an update below about 7."""
_Moments = tuple[Tensor, Tensor, Tensor, float]
"""A parameter, its two moments and its group's `eps`."""


class SpoiltState:
    def __init__(self) -> None:
        self._seen: WeakSet[object] = WeakSet()
        self._loads: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._too_large: dict[str, float] = {}
        """The peaks of the tensors that the running cast will overflow."""

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        """What was cast or loaded before the guard began."""
        for model in view.models:
            if model not in self._seen:
                self._seen.add(model)
                if view.has_bad_members(model):
                    _check_statistics(model, view.site, False, view)
        if update is not None and update.optimizer not in self._seen:
            self._seen.add(update.optimizer)
            if update.had_state and not view.history(1):
                _check_moments(update.optimizer, call_sites.here(), False, view)

    def after_load(self, view: StepView, owner: nn.Module | Optimizer, loaded: object) -> None:
        count = self._loads[owner] = self._loads.get(owner, 0) + 1
        # A target network may be loaded on every step, and each look is a wait.
        if count > 4 and count & (count - 1):
            return
        self._seen.add(owner)
        site = call_sites.here()
        if isinstance(owner, Optimizer):
            return _check_moments(owner, site, True, view)
        if isinstance(loaded, Mapping):
            halves = (name for name, t in _members(owner).items() if t.dtype is torch.float16)
            if peaks := _too_large({name: loaded.get(name) for name in halves}):
                return _report_overflow(owner, peaks, site, view)
        _check_statistics(owner, site, True, view)

    def before_cast(self, module: nn.Module, arguments: list[object]) -> None:
        wanted = (getattr(each, "dtype", each) for each in arguments or [torch.float16])
        halves = any(x is torch.float16 or (type(x) is str and "Half" in x) for x in wanted)
        self._too_large = _too_large(_members(module)) if halves else {}

    def after_cast(self, view: StepView, module: nn.Module) -> None:
        peaks, self._too_large = self._too_large, {}
        now = _members(module) if peaks else {}
        if cast := {name: peak for name, peak in peaks.items() if now[name].dtype is torch.float16}:
            _report_overflow(module, cast, call_sites.here(), view)


def _members(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_buffers(), *module.named_parameters()])


def _too_large(tensors: Mapping[str, Any]) -> dict[str, float]:
    """The peaks of those with finite values that float16 cannot hold, and that are no masks."""
    wide = {name: t for name, t in tensors.items() if holds_floats(t) and t.dtype != torch.float16}
    peaks = measure.scan_peaks(list(wide.values())).peaks
    names = [name for name, peak in zip(wide, peaks, strict=True) if not peak < _ROUNDS_TO_INF]
    scan, found = measure.scan_stats([wide[name] for name in names]), {}
    for index, name in enumerate(names):
        low, high = scan.stats(index).min or 0.0, scan.stats(index).max or 0.0
        if high >= _ROUNDS_TO_INF and not _is_sentinel(high):
            found[name] = high
        elif low <= -_ROUNDS_TO_INF and not _is_constant(-low):
            found[name] = -low
    return found


def _is_sentinel(size: float) -> bool:
    """Whether it stands for infinity. 100,000 may be a count, and 999,999 hardly."""
    return _is_constant(size) and (size >= _LEAST_SENTINEL or math.log10(size + 1).is_integer())


def _is_constant(size: float) -> bool:
    """Whether someone wrote it: a number of one digit, a power of two, or a dtype's limit."""
    is_round = math.isclose(float(f"{size:.1g}"), size, rel_tol=2**-8)
    return is_round or size > 1e30 or math.frexp(size)[0] == 0.5


def _report_overflow(model: nn.Module, peaks: dict[str, float], site: Site, view: StepView) -> None:
    name, peak = next(iter(peaks.items()))
    found = Diagnosis(
        AlertKind.SPOILT_STATE,
        StepPhase.STATE,
        title=f"{listed(list(peaks), 1)} overflowed in a cast to float16",
        module=name.rpartition(".")[0],
        harmed_names=list(peaks),
        true_peak=peak,
        explanation=[
            f"{name} reached {figure(peak)}, and float16 ends at {figure(FLOAT16_MAX)}. It is now "
            "infinite, and a cast back will not restore it"
        ],
        advice=["keep it in float32 and run the model under autocast, or cast to bfloat16"],
    )
    view.alert(found, site, explains=_buffer_keys(model, peaks))


def _check_statistics(model: nn.Module, site: Site, loaded: bool, view: StepView) -> None:
    """Other buffers may hold an infinity on purpose."""
    buffers = {
        name: table[key]
        for name, table, key in _buffer_places(model)
        if key in _STATISTICS and holds_floats(table[key])
    }
    peaks = measure.scan_peaks(list(buffers.values())).peaks
    if bad := [name for name, peak in zip(buffers, peaks, strict=True) if peak == math.inf]:
        when = "after this load" if loaded else "when the guard first saw the model"
        found = Diagnosis(
            AlertKind.SPOILT_STATE,
            StepPhase.STATE,
            title=f"{listed(bad, 1)} is infinite",
            module=bad[0].rpartition(".")[0],
            harmed_names=bad,
            explanation=[
                f"it was so {when}. Training does not read it, but in eval mode its channels are "
                "lost"
            ],
            advice=[
                f"if it was cast to float16, which ends at {figure(FLOAT16_MAX)}, load a "
                "checkpoint that has it in float32; or call the module's reset_running_stats()"
            ],
        )
        view.alert(found, site, explains=_buffer_keys(model, bad))


def _buffer_keys(model: nn.Module, names: Container[str]) -> list[tuple[int, str]]:
    """Return the keys under which the run remembers these buffers."""
    return [(id(table), key) for name, table, key in _buffer_places(model) if name in names]


def _buffer_places(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each buffer's full name, the table that holds it, and its key there."""
    for module, prefix in model_tree.names_of(model).items():
        table = model_tree.buffer_table(module)
        for key, _ in table.items():
            yield f"{prefix}.{key}".removeprefix("."), table, key


def _moments(optimizer: Optimizer) -> Iterator[_Moments]:
    for group in optimizer.param_groups:
        if not isinstance(eps := group.get("eps"), float):
            continue
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            first, second = state.get("exp_avg"), state.get("exp_avg_sq")
            is_plain = holds_floats(first) and holds_floats(second)
            if is_plain and first.shape == second.shape:
                yield parameter, first, second, eps


def _check_moments(optimizer: Optimizer, site: Site, loaded: bool, view: StepView) -> None:
    if not (chosen := sampling.spread(list(_moments(optimizer)), _TENSORS)):
        return
    sample = Sample([moment for each in chosen for moment in each[1:3]], _ELEMENTS)
    when = "after this load" if loaded else "at the first update that the guard saw"

    def judge() -> None:
        if found := _judge_moments(chosen, sample.values(), when, view):
            view.alert(found, site)

    # After a load the host waits, so that no update can use them first.
    view.when_read([] if loaded else sample.scans, judge)


def _judge_moments(
    chosen: list[_Moments], values: list[Values], when: str, view: StepView
) -> Diagnosis | None:
    flushed, infinite, total, largest, harmed = 0, 0, 0, 0.0, []
    for (parameter, *_, eps), first, second in zip(chosen, values[::2], values[1::2], strict=True):
        updates = np.abs(first[second == 0]) / max(eps, 1e-30)
        zeros, infinities = int((updates > _LARGE_UPDATE).sum()), int(np.isinf(second).sum())
        flushed, infinite, total = flushed + zeros, infinite + infinities, total + len(first)
        if zeros + infinities > _LEAST_SHARE * len(first):
            harmed.append(parameter)
            largest = max(largest, updates.max(initial=0))
    if not harmed:
        return None
    index = view.names()
    index.find_model_of(harmed[0])
    what = "flushed to zero" if flushed >= infinite else "infinite"
    count = f"{when}, {max(flushed, infinite):,} of {counted(total, 'sampled value')} of exp_avg_sq"
    return Diagnosis(
        AlertKind.SPOILT_STATE,
        StepPhase.STATE,
        title=f"the optimizer's second moments are {what}",
        harmed_names=[f"{index.tensor(parameter)}.exp_avg_sq" for parameter in harmed],
        explanation=[
            f"{count} are zero where exp_avg is not. Adam divides by their root, and until new "
            f"gradients fill them, an update can be {figure(largest)} times the learning rate"
            if flushed >= infinite
            else f"{count} are infinite. Adam divides by their root, so those weights no "
            "longer move"
        ],
        advice=[
            "save and load the optimizer's state in float32 or bfloat16, never in float16. If that "
            "state is gone, start a new optimizer, with a warm-up"
        ],
    )
