"""Runs the step again, as recorded and in plainer ways, and explains where the gradients differ."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from amp_guard.auditing import sampling
from amp_guard.auditing.gradients.capture import Capture
from amp_guard.auditing.gradients.checkpoints import Checkpoints
from amp_guard.auditing.gradients.custom_nodes import CustomNodes
from amp_guard.auditing.gradients.findings import Finding, GradientKind
from amp_guard.auditing.gradients.op_watcher import OpWatcher
from amp_guard.auditing.gradients.saved_tensors import Saved, SavedTensors
from amp_guard.auditing.runs import Outcome, Watcher
from amp_guard.auditing.sampling import Sketches
from amp_guard.auditing.step_replay import StepReplay
from amp_guard.core.view import StepView
from amp_guard.experiments import ReplayError, Variant
from amp_guard.hooks import compat, model_tree
from amp_guard.hooks.call_sites import Site

_OFF = 0.1
_ABOVE_ROUNDING = 5
"""Times the gap between a replay and its float32 twin. Healthy runs reached 1.6."""
_NOISE = 1e-4
"""Of the largest gradient. A bias before a norm has a gradient of pure noise, in float32 too."""
_MOST_SUSPECTS = 4
Errors = dict[Tensor, float]
"""The relative errors of some parameters' gradients, the largest first."""
Line = TypeVar("Line")


class GradientAudit:
    """One audit of one step. `gaps` says what was not checked."""

    def __init__(self, view: StepView, replay: StepReplay, capture: Capture) -> None:
        self.gaps: list[str] = []
        self._view, self._replay, self._capture, self._names = view, replay, capture, view.names()
        # Now, because a replay puts stand-ins in their places.
        self._labels = {each: self._names.tensor(each) for each in view.trainable()}
        calls = view.recording.calls
        unedited = [c for c in calls if c.gradient_of is None and c.name != "grad="]
        self._calls = unedited if len(unedited) < len(calls) else None

    def run(self) -> list[Finding]:
        nodes = CustomNodes(self._names, self._view.loss_scale)
        ops = OpWatcher(self._names, nodes)
        saved, checkpoints = SavedTensors(self._names), Checkpoints()
        try:
            recorded = self._run([nodes.watching(), *checkpoints.watching(), saved, ops])
        except ReplayError as error:
            self.gaps.append(f"its backward pass could not be run again ({error})")
            return []
        if ops.error is not None:
            raise ops.error
        self.gaps += sorted(nodes.gaps)
        found = [*nodes.findings.values(), *ops.findings.values()]
        stall = self._capture.find_stall(self._view)
        for comparison in (
            # The replay's own sum over micro-batches has stalled in the same way.
            () if stall else self._of_the_run(recorded, ops),
            self._of_checkpoints(recorded.gradients, checkpoints),
            self._of_saved_tensors(recorded.gradients, saved),
        ):
            try:
                found += comparison
            except ReplayError as error:
                self.gaps.append(f"not all gradients were compared ({error})")
        return [*found, stall] if stall else found

    def _run(self, watchers: list[Watcher], dtype: torch.dtype | None = None) -> Outcome:
        return self._replay.run(Variant(self._calls, dtype=dtype), list(self._labels), watchers)

    def _wrong(self, found: Sketches, plain: Sketches, watchers: list[Watcher]) -> Errors:
        """Return the gradients that are off by far more than rounding explains.

        `watchers` are like those of the `plain` replay, for its float32 twin.
        """
        errors = _errors(found, plain)
        if not any(weight in found for weight in errors):
            return errors  # What is absent is so in any precision.
        gaps = _errors(plain, self._run(watchers, torch.float32).gradients, 0.0)
        return {
            weight: error
            for weight, error in errors.items()
            if weight not in found or error > _ABOVE_ROUNDING * gaps.get(weight, math.inf)
        }

    def _lines_at_fault(
        self, recorded: Sketches, lines: list[Line], plainly: Callable[[list[Line]], list[Watcher]]
    ) -> Iterator[tuple[Line, Errors]]:
        """Yield each line that gives other gradients when it is run in the plainer way."""

        def compare(chosen: list[Line]) -> Errors:
            return self._wrong(recorded, self._run(plainly(chosen)).gradients, plainly(chosen))

        if lines and (errors := compare(lines)):
            for line in lines[:_MOST_SUSPECTS]:
                if own := compare([line]) if len(lines) > 1 else errors:
                    yield line, own

    def _of_the_run(self, recorded: Outcome, ops: OpWatcher) -> Iterator[Finding]:
        """Only compiled code can differ from the replay, unless the replay is not the step."""
        if not (ops.regions or is_compiled(self._view)):
            return
        recording = self._view.recording
        functions = [call for call in recording.calls if call.is_compiled_function]
        if ops.draws_when_compiled or (ops.draws and (functions or not ops.regions)):
            raise ReplayError("compiled code draws random numbers, which no replay can repeat")
        backwards = sum(call.is_backward for call in recording.calls)
        is_other = self._replay.real_loss_unlike(recorded.loss) is not None
        if backwards != self._capture.backwards or recording.gaps or is_other:
            raise ReplayError("the replay is not the whole step")
        errors = self._wrong(sampling.sketches(self._capture.made), recorded.gradients, [])
        if not errors:
            return
        # A wrong backward spoils the weights that are read in it, or before it.
        last = max(ops.weights.get(compat.storage_key(weight), 0) for weight in errors)
        sites = [each.site for each in ops.regions if each.end > last] + [c.site for c in functions]
        if not sites:
            raise ReplayError("the run's gradients differ from the replay's for no known reason")
        advice = "run it without torch.compile, or with another backend, and report the difference"
        kind, title = GradientKind.WRONG_COMPILED_GRADIENT, "compiled code gives other gradients"
        yield self._finding(kind, title, errors, "in eager mode", advice, sites[0])

    def _of_checkpoints(self, recorded: Sketches, seen: Checkpoints) -> Iterator[Finding]:
        for line, errors in self._lines_at_fault(
            recorded, list(seen.lines), lambda lines: Checkpoints(lines).watching()
        ):
            site = seen.lines[line]
            absent = [self._labels[weight] for weight in errors if weight not in recorded]
            if absent and line in seen.reentrant:
                title = "weights inside a checkpoint get no gradient"
                said = "with the call made plainly they get one (tried on this step)"
                fix = "pass use_reentrant=False: the reentrant kind needs an input with a gradient"
                yield Finding(GradientKind.UNTRAINED_WEIGHTS, title, [said], [fix], absent, site)
                continue
            fix = (
                "pass all that the function depends on as arguments, let it write no state that it "
                "reads, and leave preserve_rng_state on"
            )
            if line in seen.reentrant:
                fix += ". Use use_reentrant=False if it keeps a tensor aside for the loss"
            kind, title = GradientKind.WRONG_RECOMPUTATION, "a checkpoint recomputes something else"
            yield self._finding(kind, title, errors, "without recomputation", fix, site)

    def _of_saved_tensors(self, recorded: Sketches, seen: SavedTensors) -> Iterator[Finding]:
        def copying(groups: list[list[Saved]]) -> list[Watcher]:
            return [SavedTensors(self._names, {each.number for group in groups for each in group})]

        for group, errors in self._lines_at_fault(recorded, seen.overwritten(), copying):
            name, kind = group[0].name, GradientKind.OVERWRITTEN_TENSOR
            title = f"{name or 'a saved tensor'} is overwritten before backward reads it"
            fix = "give this op a clone of it, or write it only after backward"
            finding = self._finding(kind, title, errors, "with a copy saved", fix, group[0].site)
            yield finding._replace(harmed=[*finding.harmed, *filter(None, [name])])

    def _finding(
        self, kind: GradientKind, title: str, errors: Errors, other: str, advice: str, site: Site
    ) -> Finding:
        names = [self._labels[weight] for weight in errors]
        error = sampling.percent(next(iter(errors.values())))
        evidence = f"the gradient of {names[0]} is {error} off what the same step gives {other}"
        return Finding(kind, title, [evidence], [advice], names, site)


def is_compiled(view: StepView) -> bool:
    """Return whether the step has called a compiled function or model."""
    has_function = any(call.is_compiled_function for call in view.recording.calls)
    return has_function or any(map(model_tree.is_compiled, view.roots()))


def _errors(found: Sketches, exact: Sketches, bound: float = _OFF) -> Errors:
    """Return those over the bound. An absent gradient is 100% off."""
    sizes = {key: sampling.norm(values) for key, values in exact.items()}
    least, errors = _NOISE * max(sizes.values(), default=0.0), {}
    for key, size in sizes.items():
        apart = sampling.norm(found[key] - exact[key]) if key in found else size
        if size > least and bound * size <= apart < math.inf:
            errors[key] = apart / size
    return dict(sorted(errors.items(), key=lambda each: -each[1]))
