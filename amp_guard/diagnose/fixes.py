"""Advice for an overflow or an update. What can be tried on the failed step is tried first."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from amp_guard import measure
from amp_guard.diagnose.diagnosis import Cause, Diagnosis
from amp_guard.diagnose.failure import Failure
from amp_guard.diagnose.names import NameIndex
from amp_guard.experiments import ReplayedValue, StepRunner, Variant, Wanted
from amp_guard.hooks import call_sites
from amp_guard.replay import optimizer_step
from amp_guard.trace.events import Birth, BirthKind
from amp_guard.trace.provenance import earliest

_MOST_MODULES = 6
_SAFE_EPSILON = 1e-4
_Place = tuple[int, str]


class FixTrial:
    """The failed step, to be run again with one thing changed."""

    def __init__(self, runner: StepRunner, wanted: Sequence[Wanted], variant: Variant) -> None:
        self._runner, self._wanted, self._variant = runner, wanted, variant
        self.uses_float16 = any(
            dtype == torch.float16
            for call in runner.recording.calls
            for _, dtype in call.modes.autocast
        )

    def run(self, **changes: Any) -> tuple[bool, Birth | None]:
        """Return whether the harm is gone, and if not, where it is born now."""
        outcomes = self._runner.trace(replace(self._variant, **changes), self._wanted).outcomes
        reached = [outcome for outcome in outcomes if isinstance(outcome, ReplayedValue)]
        cured = len(reached) == len(outcomes) and all(math.isfinite(o.peak) for o in reached)
        taint = earliest(outcome.taint for outcome in reached)
        return cured, taint.birth if taint else None


def for_update(found: Diagnosis, failure: Failure, birth: Birth) -> Sequence[str]:
    # Advice on how to write the op is of no use where the op is inside torch.
    files = (code.co_filename for code, _ in birth.event.origin.site.stack)
    own = call_sites.is_users(next(f for f in files if not call_sites.is_call_wrapper(f)))
    advice = for_optimizer(failure, birth) or (found.advice if own else ())
    if not advice and found.cause is Cause.OVERFLOW:
        return ["clip the gradients, with torch.nn.utils.clip_grad_norm_"]
    return advice


def for_optimizer(failure: Failure, birth: Birth | None) -> list[str]:
    parameter, optimizer = failure.bad_tensors[0].holder, failure.optimizer
    if optimizer is not None and any(g.get("eps") == 0 for g in optimizer.param_groups):
        return ["the optimizer's eps is 0: give it one above zero"]
    if parameter is None or optimizer is None or parameter.dtype != torch.float16:
        return []
    advice = ["keep the parameters in float32, and get float16 from autocast"]
    if birth and birth.event.rounded and not failure.late and "eps" in optimizer.defaults:
        settings = {"eps": _SAFE_EPSILON}
        again, _ = optimizer_step.redo_update(
            optimizer, parameter, failure.site, had_state=failure.had_state, settings=settings
        )
        if measure.scan_peaks(again).finite:
            advice.append(f"or give the optimizer eps={_SAFE_EPSILON:g} (tried on this update)")
    return advice


def for_overflow(
    birth: Birth, true_peak: float | None, catalog: NameIndex, trial: FixTrial | None
) -> list[str]:
    dtype = next(operand.dtype for operand in birth.event.outputs if operand.bad)
    fits = true_peak is not None and true_peak < torch.finfo(torch.float32).max
    if dtype is None or dtype.itemsize >= 4 or (true_peak is not None and not fits):
        too_large = "" if fits or true_peak is None else "float32 would not hold this either: "
        return [f"{too_large}bound the op's input, or use a stable form"]
    origin = birth.event.origin
    advice = []
    names = OverflowSearch(catalog, trial).from_birth(birth)[1] if trial else None
    if names:
        these = "this module" if len(names) == 1 else "these modules"
        advice += [f"run {these} in float32 (tried on this step, and it stays finite):"]
        module = catalog.running(origin.forward or origin.site)
        model = "model" if module is None else catalog.variable(catalog.model_of(module))
        advice += [f"  amp_guard.keep_float32({model}, {json.dumps(names)})"]
    elif fits and origin.phase == "forward" and not birth.event.info.moves:
        in_module = catalog.running(origin.site) is not None
        if not (in_module and trial):
            advice += ["compute this in float32: cast the inputs with .float(), with autocast off"]
    if trial and trial.uses_float16 and trial.run(dtype=torch.bfloat16)[0]:
        tried = "" if names else " (tried on this step)"
        either = "or " if advice else ""
        advice += [f'{either}autocast to bfloat16{tried}; in Lightning, precision="bf16-mixed"']
    if birth.event.info.moves and origin.phase == "forward" and fits:
        advice += [f"{'or ' if advice else ''}scale these values down before they are cast"]
        if all(o.stats and not o.stats.num_pos_inf for o in birth.event.outputs):
            advice += ["if they are a mask, fill it with torch.finfo(dtype).min, which fits"]
    if not advice and fits and dtype == torch.float16:
        advice += ["use bfloat16 in place of float16: it has the range of float32"]
    return advice


@dataclass
class OverflowSearch:
    """Follows an overflow from module to module, keeping each in float32 until none is left.

    Its results are a model's place in the catalog and names in it, which are empty if none cure.
    """

    catalog: NameIndex
    trial: FixTrial
    most_trials: int = _MOST_MODULES
    widens: bool = False
    """A module that does not cure gives way to its parent, up to the whole model."""
    gather: Callable[[Any], list[Any]] = lambda item: [item]
    """Through which the ranks search as one."""

    def from_birth(self, birth: Birth) -> tuple[int, list[str]]:
        return self._follow({self._place(birth)})

    def from_the_start(self) -> tuple[int, list[str]]:
        """A cure proves nothing unless the step fails again without it."""
        cured, places = self._try(0, [])
        return (0, []) if cured else self._follow(places)

    def _follow(self, places: set[_Place | None]) -> tuple[int, list[str]]:
        names: list[str] = []
        model = None
        for _ in range(self.most_trials):
            found = sorted(filter(None, places))
            model = found[0][0] if found and model is None else model
            if model is None or "" in names or {place for place, _ in found} != {model}:
                break
            for name in [self._next_name(name, names) for _, name in found]:
                if name is None:
                    return 0, []
                names = [kept for kept in names if not _is_inside(kept, name)] + [name]
            cured, places = self._try(model, names)
            if cured:
                return model, names
        return 0, []

    def _next_name(self, name: str, names: list[str]) -> str | None:
        outer = next((kept for kept in names if _is_inside(name, kept)), None)
        if not self.widens:
            return name if name and outer is None else None
        return name if outer is None else outer.rpartition(".")[0]

    def _try(self, model: int, names: list[str]) -> tuple[bool, set[_Place | None]]:
        try:
            cured, birth = self.trial.run(float32_modules={self.catalog.models[model]: names})
            view = cured, self._place(birth)
        except Exception:  # The other ranks are waiting for this one's answer.
            view = False, None
        views = self.gather(view)
        return all(cured for cured, _ in views), {place for _, place in views}

    def _place(self, birth: Birth | None) -> _Place | None:
        if birth is None or birth.kind is not BirthKind.MADE:
            return None
        origin, catalog = birth.event.origin, self.catalog
        if (module := catalog.running(origin.forward or origin.site)) is None:
            return None
        return catalog.models.index(catalog.model_of(module)), catalog.modules[module]


def _is_inside(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")
