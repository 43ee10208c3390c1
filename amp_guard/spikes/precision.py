"""Tests whether float32 cures a step, and finds the fewest modules that need it."""

import contextlib
import json
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.experiments import Float32Search, Names, OverBudget
from amp_guard.float32.widening import NARROW
from amp_guard.hooks.model_tree import walk
from amp_guard.spikes.micro_batches import MicroBatchCalls
from amp_guard.spikes.suspect import SuspectStep
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.verdicts import spike
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import figure

Size = Callable[..., float]
"""Replays a micro-batch with a `Variant`'s changes, and returns its loss or its gradient's norm."""


def find_imprecise_loss(step: SuspectStep) -> Diagnosis | None:
    reading, parts = step.reading, step.micro_batches
    if not (reading.excess and parts):
        return None
    batch = max(parts, key=lambda each: each.value)
    usual = (reading.loss - reading.excess) / len(parts)
    return find_imprecision(step, batch, step.loss, batch.value, usual, "loss")


def find_imprecision(
    step: SuspectStep, batch: MicroBatchCalls, size: Size, now: float, usual: float, what: str
) -> Diagnosis | None:
    """Test whether float32 takes most of the way from `now` back to `usual`."""
    names = step.view.names()
    if (dtype := _narrow_dtype(batch, names.models)) is None:
        return None
    gain = THRESHOLDS.float32_gain * (now - usual)
    if (wide := size(batch, dtype=torch.float32)) > now - gain:
        return None
    # Another dtype may draw another dropout mask, and one batch may be lucky in it.
    if not step.track.streak:
        calm = size(batch, evaluating=True) - size(batch, evaluating=True, dtype=torch.float32)
        if calm < THRESHOLDS.confirmed_gain * gain:
            return None
    place, kept = 0, list[str]()

    def is_cure(number: int, keep: Names) -> bool:
        nonlocal wide, place, kept
        with contextlib.suppress(OptionError):
            cured = size(batch, float32_modules={names.models[number]: sorted(keep)})
            if cured <= now - gain:
                wide, place, kept = cured, number, sorted(keep)
                return True
        return False

    with contextlib.suppress(OverBudget):
        for number, model in enumerate(names.models):
            if not kept:
                modules = [names.modules[m] for m in walk(model) if m in names.modules]
                _search(modules, partial(is_cure, number))
    widened = ", ".join(name or "the model" for name in kept) or "the whole step"
    said = (
        f"this batch has a {what} of {figure(now)} in {dtype_name(dtype)}, where {figure(usual)} "
        f"is usual; with {widened} in float32 it has {figure(wide)}"
    )
    found = spike(step.view, StepPhase.FORWARD, Cause.PRECISION, said, lasts=True)
    if not kept:
        advice = ["compute the loop's own part of the loss in float32, with autocast off"]
        return found.replace(advice=advice)
    these = "this module" if len(kept) == 1 else "these modules"
    advice = [
        f"run {these} in float32 (tried on this step):",
        f"  amp_guard.keep_float32({names.variable(names.models[place])}, {json.dumps(kept)})",
    ]
    return found.replace(module=kept[0] or None, float32=kept, float32_model=place, advice=advice)


def _search(modules: list[str], is_cure: Callable[[Names], bool]) -> None:
    """Try ever smaller sets of modules. The last that cures is the least."""

    def children(parent: str) -> list[str]:
        return [name for name in modules if name and name.rpartition(".")[0] == parent]

    # A LightningModule is never called itself, so its children come first.
    if children("") and is_cure(top := frozenset(children(""))):
        Float32Search(is_cure, children).pare(top)
    else:
        is_cure(frozenset([""]))


def _narrow_dtype(batch: MicroBatchCalls, models: list[nn.Module]) -> torch.dtype | None:
    autocast = (dtype for call in batch.calls for _, dtype in call.modes.autocast)
    weights = (parameter.dtype for model in models for parameter in model.parameters())
    return next((dtype for each in (autocast, weights) for dtype in each if dtype in NARROW), None)
