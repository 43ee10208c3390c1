"""What must be exactly the same in two runs, and the likely causes that their records show."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from amp_guard.diffing.folder import OF_A_RANK
from amp_guard.diffing.steps import Sketch, Step
from amp_guard.vocabulary.numbers import counted, figure

FIRST_WEIGHTS = "the runs start from other values: another seed or checkpoint, or an earlier step"
WRITTEN = "something other than the optimizer has written it since the last step"
STATE = "the optimizer's state was restored from other values, cast, or written by the loop"
BATCH = (
    "the model is given something else: look at the seed, the sampler, the position after a "
    "resume, and any state that the loop carries"
)
RNG = "the model draws from it: its state was not restored, or one run has drawn more"
SKIP = "the gradients overflowed in one run only, or the guard dropped its step"
UPDATE = "the optimizers compute something else from the same gradients, state and settings"
_SAME_SETTING = 1e-6
"""A rate that is held in a float32 tensor is rounded."""


class Gap(NamedTuple):
    """Something whose bits are not the same in both runs."""

    stage: str
    name: str
    distance: float = math.inf
    allowed: float = 0.0
    values: tuple[Any, ...] | None = None
    """In `a` and in `b`."""
    cause: str | None = None
    replayed: bool = False
    """It is between the float32 replays."""
    step: int = 0

    @property
    def differs(self) -> bool:
        return self.distance > self.allowed

    @property
    def share(self) -> float:
        """How much of its allowance it uses."""
        return self.distance / (self.allowed or 1e-300)


def values(a: Sketch, b: Sketch) -> tuple[str, str]:
    if a.shape != b.shape:
        return f"shape {list(a.shape)}", f"shape {list(b.shape)}"
    return f"norm {a.norm:.6g}", f"norm {b.norm:.6g}"


def other_weights(a: Step, b: Step) -> Iterator[Gap]:
    for name in a.ties | b.ties:
        if (ties := (a.ties.get(name), b.ties.get(name)))[0] != ties[1]:
            said = tuple(f"tied to {first}" if first else "not tied" for first in ties)
            cause = "a load or a resize has undone a tie: tie them again after it"
            yield Gap("weights", name, values=said, cause=cause)
    for name in a.gradients | b.gradients:
        has = [name in step.weights or name in step.ties for step in (a, b)]
        if not all(has) and OF_A_RANK not in name:
            yield Gap("weights", name, values=tuple("a weight" if x else "absent" for x in has))


def other_optimizers(a: Step, b: Step) -> Iterator[Gap]:
    for mine, other, order in (a, b, 1), (b, a, -1):
        # Another optimizer may keep its state under other names, and a new one may hold zeros.
        owners = {name.rpartition(".")[0] for name, s in other.state.items() if s.squares}
        for name, sketch in mine.state.items():
            owner = name.rpartition(".")[0]
            if sketch.squares and owner in other.updated and owner not in owners:
                said = (f"norm {figure(sketch.norm)}", "none")[::order]
                cause = "the optimizer's state was not restored, or was reset"
                yield Gap("optimizer", name, values=said, cause=cause)
    for name, both in _changed(a.counts, b.counts):
        cause = "the optimizers have made other numbers of steps"
        yield Gap("optimizer", name, values=both, cause=cause)
    others = {name: settings for settings, names in b.groups for name in names}
    for settings, names in a.groups:
        seen = set()
        for name in filter(others.__contains__, names):
            if id(others[name]) not in seen:
                seen.add(id(others[name]))
                yield from _other_settings(name, settings, others[name])
    if a.loss_scale and b.loss_scale and a.loss_scale != b.loss_scale:
        cause = "the GradScaler's state was not restored, or it has other settings"
        yield Gap("optimizer", "loss scale", values=(a.loss_scale, b.loss_scale), cause=cause)


def _other_settings(name: str, a: dict[str, Any], b: dict[str, Any]) -> Iterator[Gap]:
    for key, both in _changed(a, b):
        is_number = all(isinstance(each, float) for each in both)
        if is_number and (math.isclose(*both, rel_tol=_SAME_SETTING) or all(map(math.isnan, both))):
            continue
        cause = "its parameter group has another setting, or it is in another group"
        if key == "lr":
            cause = "the schedule differs, was not restored, or is stepped at other times"
        yield Gap("optimizer", f"{name}.{key}", values=both, cause=cause)


def other_modes(a: Step, b: Step) -> list[Gap]:
    cause = "one run has left it in eval mode, or has set it up in another way"
    changed = _changed(a.modes, b.modes)
    return [Gap("forward", name, values=both, cause=cause) for name, both in changed]


def lacking_gradients(a: Step, b: Step) -> Iterator[Gap]:
    for mine, other, order in (a, b, 1), (b, a, -1):
        for name, sketch in mine.gradients.items():
            if sketch.squares and name.partition(OF_A_RANK)[0] not in other.gradients:
                said = (f"norm {figure(sketch.norm)}", "none")[::order]
                cause = "in one run it is frozen, unused, or not in the optimizer"
                yield Gap("gradients", name, values=said, cause=cause)


def _changed(a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, tuple[Any, Any]]]:
    return [(key, (value, b[key])) for key, value in a.items() if key in b and value != b[key]]


def _are_split_apart(a: Step, b: Step) -> bool:
    return (a.backwards, a.ranks) != (b.backwards, b.ranks)


def of_forward(a: Step, b: Step) -> str | None:
    draws = any(drew for step in (a, b) for _, drew in step.generators.values())
    if draws and (_are_split_apart(a, b) or a.compiled != b.compiled):
        return (
            "the model draws random numbers, which change with micro-batches, ranks and "
            "torch.compile: turn dropout off to compare the rest"
        )
    if _are_split_apart(a, b) and "train mode" in a.modes.values():
        return "a batch norm takes its statistics from each micro-batch and rank by itself"
    return None


def of_loss(a: Step, b: Step) -> str | None:
    if not _are_split_apart(a, b):
        return "the loss is computed in another way, or from labels that the model is not given"
    first, second = (counted(step.backwards * step.ranks, "part") for step in (a, b))
    return (
        f"the batch is in {first} in a and {second} in b: a mean of the parts' means weighs "
        "samples in another way, unless the parts count the same"
    )


def of_gradients(a: Step, b: Step) -> str | None:
    norms = a.applied_norm(), b.applied_norm()
    if not (a.grad_norm and b.grad_norm) or math.isclose(*norms, rel_tol=0.02):
        return None
    if math.isclose(a.grad_norm, b.grad_norm, rel_tol=0.02):
        norm = figure(a.grad_norm)
        return f"the norms were the same after backward, {norm}: look at the clipping"
    ratio = max(norms) / (min(norms) or math.inf)
    counts = {"ranks": max(a.ranks, b.ranks), "micro-batches": max(a.backwards, b.backwards)}
    for noun, count in counts.items():
        if count > 1 and math.isclose(ratio, count, rel_tol=0.05):
            times = figure(ratio)
            return f"one is {times} times the other, as many as the {noun}: a sum for a mean"
    return None
