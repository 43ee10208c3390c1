"""Advice for an overflow. What can be tried on the failed step is tried before it is given."""

import json
import math
from collections.abc import Sequence

import torch

from amp_guard.diagnose.names import NameIndex
from amp_guard.float32.keep import keep_float32
from amp_guard.replay.player import ReplayedValue, ReplayInput, Wanted, replay
from amp_guard.trace.events import Birth, BirthKind
from amp_guard.trace.provenance import earliest

_MOST_MODULES = 6


class FixTrial:
    """The failed step, to be run again with one thing changed."""

    def __init__(self, source: ReplayInput, wanted: Sequence[Wanted], backward: bool) -> None:
        self._source, self._wanted, self._backward = source, wanted, backward
        self.uses_float16 = any(
            dtype == torch.float16
            for call in source.recording.calls
            for _, dtype in call.modes.autocast
        )

    def run(self, autocast_to: torch.dtype | None = None) -> tuple[bool, Birth | None]:
        """Whether the harm is gone, and if not, where it is born now."""
        outcomes = replay(
            self._source, self._wanted, backward=self._backward, autocast_to=autocast_to
        ).outcomes
        reached = [outcome for outcome in outcomes if isinstance(outcome, ReplayedValue)]
        cured = len(reached) == len(outcomes) and all(math.isfinite(o.peak) for o in reached)
        taint = earliest(outcome.taint for outcome in reached)
        return cured, taint.birth if taint else None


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
    names = _modules_to_keep(birth, catalog, trial) if trial else None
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
    if trial and trial.uses_float16 and trial.run(torch.bfloat16)[0]:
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


def _modules_to_keep(birth: Birth | None, catalog: NameIndex, trial: FixTrial) -> list[str] | None:
    """A value that float32 can hold often overflows in the next module: follow it."""
    names: list[str] = []
    model = None
    while birth is not None and birth.kind is BirthKind.MADE and len(names) < _MOST_MODULES:
        origin = birth.event.origin
        module = catalog.running(origin.forward or origin.site)
        if module is None or (model is not None and catalog.model_of(module) is not model):
            return None
        model, name = catalog.model_of(module), catalog.modules[module]
        if not name or any(f"{name}.".startswith(f"{kept}.") for kept in names):
            return None
        names = [kept for kept in names if not kept.startswith(f"{name}.")] + [name]
        with keep_float32(model, names):
            cured, birth = trial.run()
        if cured:
            return names
    return None
