"""Names the op behind a run that has stopped learning. Such a run is worth a replay."""

from typing import Any

import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.alerts.kinds import AlertKind
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnoser import Diagnoser
from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind, StepPhase
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.experiments import ReplayedValue, Variant
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.replay.calls import GradientOf
from amp_guard.trace.events import Origin
from amp_guard.trace.nested import map_tensors
from amp_guard.trace.origins import Origins

KIND = AlertKind.NO_PROGRESS
STREAK = 20
"""Steps in a row."""
_MOST_ALERTS = 3
"""Each costs a replay, and a run may stall and recover again and again."""
_LOST = 0.9


def has_told_enough(view: StepView) -> bool:
    told = (each.incident for each in view.alerts.values() if each.diagnosis.cause is KIND)
    return sum(alert.count for alert in told) >= _MOST_ALERTS


def tell(
    view: StepView, title: str, evidence: str, found: Diagnosis | None, site: Site, *advice: str
) -> None:
    """Give the alert. `found` diagnoses the value behind it. Without that, `site` is shown."""
    if found is None or found.file is None:
        notes = () if found is None else found.notes
        found = Diagnosis(KIND, StepPhase.OPTIMIZER, notes=notes).at(site, view.config.stack_depth)
    explanation = [evidence, *found.explanation]
    found = found.replace(cause=KIND, title=f"no progress: {title}", explanation=explanation)
    view.alert(found.adding(advice=advice))


def diagnose(kind: FailureKind, bad: list[BadTensor], view: StepView) -> Diagnosis | None:
    failure = Failure(kind, view.number, view.site, bad, view.read_scale())
    failure.loss_is_finite = bool(view.losses) and all(each.scan.finite for each in view.losses)
    provenance = view.tracer.provenance if view.tracer else None
    variant = _up_to_backward(view) if kind is FailureKind.GRADIENT else Variant()
    runner = view.runner(healthy=False)
    diagnoser = Diagnoser(view.config, view.names(), runner, provenance, variant=variant)
    return diagnoser.first_diagnosis([failure])


def diagnose_gradients(parameters: list[Tensor], view: StepView) -> Diagnosis | None:
    """Of non-finite gradients, which the loop may have cleaned or cleared since."""
    if loss := next((each for each in view.losses if not each.scan.finite), None):
        return diagnose(FailureKind.LOSS, [BadTensor("loss", loss.tensor, loss.wanted)], view)
    bad = [BadTensor(".grad", None, GradientOf(p), p) for p in parameters]
    return diagnose(FailureKind.GRADIENT, bad, view)


def _up_to_backward(view: StepView) -> Variant:
    """Return the step without what the loop has done to the gradients since."""
    calls = view.recording.calls
    ends = [number for number, call in enumerate(calls, 1) if call.is_backward]
    return Variant(calls[: max(ends, default=None)])


def diagnose_last_value(view: StepView) -> Diagnosis | None:
    """Diagnose the last non-finite value that the step made, if it made one."""
    runner = view.runner(healthy=False)
    if runner.obstacle or not (taint := runner.trace(Variant()).last):
        return None
    found = diagnose(FailureKind.ERROR, [BadTensor("", None, taint=taint)], view)
    return found and found.replace(harmed_names=(), spread=(), found_by="replay")


def bad_in_replay(parameters: list[Tensor], view: StepView) -> list[Tensor]:
    """Those to which the step's backward passes give a non-finite gradient."""
    if (runner := view.runner(healthy=False)).obstacle:
        return []
    outcomes = runner.trace(_up_to_backward(view), list(map(GradientOf, parameters))).outcomes
    pairs = zip(parameters, outcomes, strict=True)
    return [p for p, outcome in pairs if isinstance(outcome, ReplayedValue) and outcome.taint]


def find_underflow(view: StepView) -> tuple[Origin, float] | None:
    """The first op in backward whose float16 result is lost, and that result's true peak."""
    if (runner := view.runner(healthy=False)).obstacle:
        return None
    with compat.eager(), _Underflows() as mode:
        runner.trace(Variant())
    return mode.found


class _Underflows(compat.TorchDispatchMode):
    """Redoes in float32 each op of a backward pass whose float16 result is mostly zeros."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = Origins()
        self.found: tuple[Origin, float] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        self._origins.note(name, writes_view=False)
        result = func(*args, **kwargs)
        is_half = type(result) is Tensor and result.dtype is torch.float16 and not types
        if is_half and self.found is None and compat.current_node() is not None:
            schema = compat.schema(func)
            if schema is not None and not schema.is_mutable and "empty" not in name:
                with measure.hidden():
                    peak = _lost_peak(func, args, kwargs, result)
                self.found = (self._origins.of(name), peak) if peak else None
        return result


def _lost_peak(func: Any, args: Any, kwargs: Any, result: Tensor) -> float | None:
    if result.layout is not torch.strided or result.count_nonzero() > (1 - _LOST) * result.numel():
        return None
    args, kwargs = map_tensors(_widened, (args, kwargs), (Tensor, torch.dtype))
    exact = func(*args, **kwargs)
    lost = (exact != 0) & (result == 0)
    is_lost = lost.count_nonzero() > _LOST * exact.count_nonzero()
    return exact[lost].abs().max().item() if is_lost else None


def _widened(given: Tensor | torch.dtype) -> Tensor | torch.dtype:
    if isinstance(given, Tensor):
        return given.float() if given.dtype is torch.float16 else given
    return torch.float32 if given is torch.float16 else given
