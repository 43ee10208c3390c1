"""One shadowed forward pass finds the suspects. Further runs prove them, and try their fixes."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

import torch
from torch import nn

from amp_guard.auditing import sampling
from amp_guard.auditing.by_op import states
from amp_guard.auditing.by_op.draws import SameDraws
from amp_guard.auditing.by_op.float8 import Float8Casts
from amp_guard.auditing.by_op.places import Place, Places
from amp_guard.auditing.by_op.shadow_mode import MOST_OPS, ShadowMode
from amp_guard.auditing.by_op.suspects import (
    Names,
    Suspect,
    advise_computing,
    advise_keeping,
    advise_storing,
)
from amp_guard.auditing.by_op.watching import WatchingMode
from amp_guard.auditing.by_op.widened import Widened
from amp_guard.auditing.runs import Outcome, Watcher, entered
from amp_guard.diagnose.diagnosis import Diagnosis
from amp_guard.experiments import ReplayError
from amp_guard.float32.keep import keep_float32
from amp_guard.hooks.call_sites import Site
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.numbers import counted

MOST_RUNS = 16
_ROUNDS = 3
# Relative changes, from the step as it ran to the step with the fix.
_HARM = 0.1
_SLIGHT_HARM = 0.03
_ABOVE_ROUNDING = 4


class OpAudit:
    """One audit of one step's ops.

    Args:
        rerun: Runs the step inside the watchers, with backward or without, and leaves no trace.
        names: The modules to follow.
        variable_of: Gives what the user calls the model that a module is in.
    """

    def __init__(
        self,
        rerun: Callable[[list[Watcher], bool], Outcome],
        names: Names,
        variable_of: Callable[[nn.Module], str] = lambda module: "model",
    ) -> None:
        self._rerun, self._places, self._variable_of = rerun, Places(names), variable_of
        self._names = names
        self._runs = 0
        self.loss = math.nan
        """Of the first run."""
        self.gaps: list[str] = []
        """What was not checked."""
        self._keeps_graph = False

    def run(self) -> list[tuple[Diagnosis, Site]]:
        """Raises `ReplayError` if the step cannot be run at all."""
        try:
            mode, self.loss = self._shadow()
        except ReplayError:
            # The forward pass may differentiate, as a gradient penalty does.
            self._keeps_graph = True
            mode, self.loss = self._shadow()
        if mode.too_large:
            self.gaps.append(f"{counted(mode.too_large, 'op')} had tensors too large to copy")
        if mode.followed >= MOST_OPS:
            self.gaps.append(f"only the first {MOST_OPS:,} ops were compared")
        for suspect in *self._stuck_states(mode), *self._float8_casts(mode):
            mode.suspects.setdefault(suspect.key, suspect)
        suspects = list(mode.suspects.values())
        found = [self._with_fix(each) for each in suspects if not each.needs_proof]
        doubtful = [each for each in suspects if each.needs_proof]
        # The last is nearest to the loss, and its fix covers the ops before it.
        for suspect in reversed(doubtful):
            covered = {place.frame for each in found for place in each.to_widen}
            if suspect.blame.place.frame not in covered and (proof := self._prove(suspect)):
                cured = [each for each in doubtful if each.shows_at in suspect.to_widen]
                worst = max([suspect, *cured], key=lambda each: each.growth)
                evidence, advice = [*worst.evidence, proof[0]], proof[1]
                found.append(
                    replace(worst, evidence=evidence, advice=advice, to_widen=suspect.to_widen)
                )
        return [(each.diagnosis(self._names), each.blame.site) for each in found]

    def _stuck_states(self, mode: ShadowMode) -> list[Suspect]:
        if not (stuck := states.stuck(mode.changes)):
            return []
        nudged = self._shadow(nudged=stuck)[0].changes
        judged = (states.judge(state, change, nudged.get(state)) for state, change in stuck.items())
        return list(filter(None, judged))

    def _float8_casts(self, mode: ShadowMode) -> list[Suspect]:
        """Gradients are cast too, so this run has a backward pass."""
        if not mode.met_float8:
            return []
        casts = Float8Casts(self._places)
        try:
            self._run(casts, backward=True)
            _raise_own_failure(casts)
        except ReplayError as error:
            self.gaps.append(f"not all casts to float8 were checked: {error}")
        return casts.suspects

    def _run(self, *changes: Watcher, backward: bool) -> Outcome:
        if self._runs >= MOST_RUNS:
            raise ReplayError(f"the audit had used its {MOST_RUNS} runs")
        self._runs += 1
        # These runs are compared with one another. The others keep the step's own draws.
        draws = [SameDraws()] if backward else []
        return self._rerun([*draws, self._places.following_modules(), *changes], backward)

    def _shadow(
        self, *changes: Watcher, nudged: Collection[states.State] = ()
    ) -> tuple[ShadowMode, float]:
        mode = ShadowMode(self._places, nudged)
        lean = [] if self._keeps_graph else [_nothing_kept()]
        outcome = self._run(*lean, *changes, mode, backward=False)
        _raise_own_failure(mode)
        return mode, outcome.loss

    def _remains(self, suspect: Suspect, change: Watcher) -> list[Suspect]:
        """What is left of the fault after `change`."""
        mode = self._shadow(change)[0]
        stuck = self._stuck_states(mode) if suspect.is_state else []
        return [
            each
            for each in (*mode.suspects.values(), *stuck)
            if not each.needs_proof
            and (each.key == suspect.key or each.shows_at.frame == suspect.shows_at.frame)
        ]

    def _with_fix(self, suspect: Suspect) -> Suspect:
        """Return it with advice, and with all the places that the advice covers."""
        if advice := suspect.advice or self._one_line_fix(suspect):
            return replace(suspect, advice=advice)
        for _ in range(_ROUNDS if suspect.to_widen else 0):
            widened = Widened(self._places, suspect.to_widen)
            try:
                remains = self._remains(suspect, widened)
            except ReplayError:
                break
            if not remains:
                advice = advise_computing(suspect, self._names, True, widened.casts_back)
                return replace(suspect, advice=advice)
            # A later cast, which had nothing to do before, may round the values now.
            more = {place: None for each in remains for place in each.to_widen}
            if more.keys() <= suspect.to_widen.keys():
                break
            suspect = replace(suspect, to_widen=suspect.to_widen | more)
        return replace(suspect, advice=advise_computing(suspect, self._names))

    def _one_line_fix(self, suspect: Suspect) -> list[str]:
        with suppress(ReplayError, OptionError):
            if (member := suspect.member) and suspect.to_widen:
                if not self._remains(suspect, self._places.in_float32(member)):
                    return advise_storing(member, self._variable_of(member.module))
            # `keep_float32` would round a state again.
            elif not suspect.is_state and (modules := self._modules_of(suspect.to_widen)):
                kept = entered(keep_float32(module, "") for module in modules)
                if not self._remains(suspect, kept):
                    return advise_keeping(modules, self._variable_of(modules[0]), self._names)
        return []

    def _modules_of(self, places: Collection[Place]) -> list[nn.Module]:
        """Return none unless each place is in a module, other than the whole model."""
        names, modules = self._names, dict.fromkeys(place.module for place in places)
        inner = [module for module in modules if module is not None and names[module]]
        if len(inner) < len(modules):
            return []
        prefixes = tuple(f"{names[module]}." for module in inner)
        return [module for module in inner if not names[module].startswith(prefixes)]

    @functools.cached_property
    def _as_it_ran(self) -> Outcome:
        return self._run(backward=True)

    def _prove(self, suspect: Suspect) -> tuple[str, list[str]] | None:
        """Return the evidence of its harm, and the advice."""
        places = suspect.to_widen
        widened = Widened(self._places, places)
        try:
            if not self._as_it_ran.gradients:
                return None
            fixed = self._run(widened, backward=True)
            evidence = self._harm(suspect, fixed) or self._harm_to_come(suspect, fixed)
        except ReplayError as error:
            self.gaps.append(f"{suspect.shows_at.of('a cancellation')} was not tested: {error}")
            return None
        if evidence is None:
            return None
        try:
            again = self._shadow(Widened(self._places, places))[0].suspects
        except ReplayError:
            return evidence, advise_computing(suspect, self._names)
        is_gone = suspect.key not in again
        return evidence, advise_computing(suspect, self._names, is_gone, widened.casts_back)

    def _harm(self, suspect: Suspect, fixed: Outcome) -> str | None:
        """Float32 must change the step much more than the rounding of the model's outputs does."""
        loss, gradients = _apart(self._as_it_ran, fixed)
        # A loss near zero is easily far off, so alone it proves nothing.
        counts_loss = suspect.of_squares or gradients >= _SLIGHT_HARM
        if gradients < _HARM and not (counts_loss and loss >= _HARM):
            return None
        changes = zip((loss, gradients), self._floors(suspect, fixed), strict=True)
        if all(change < max(_HARM, _ABOVE_ROUNDING * floor) for change, floor in changes):
            return None
        return (
            f"with this in float32 the loss is {fixed.loss:.4g}, not {self._as_it_ran.loss:.4g}; "
            f"the step's gradients are {sampling.percent(gradients)} off what they are then"
        )

    def _harm_to_come(self, suspect: Suspect, fixed: Outcome) -> str | None:
        """While a policy is still near its reference, their sums round alike and hide the harm."""
        if suspect.long_sum is None:
            return None
        noisy = Widened(self._places, suspect.to_widen, dither_at=suspect.long_sum)
        change = _apart(self._run(noisy, backward=True), fixed)[1]
        if change < _SLIGHT_HARM or change < _ABOVE_ROUNDING * self._floors(suspect, fixed)[1]:
            return None
        return f"errors the size of that sum's rounding change the step's gradients by {change:.0%}"

    def _floors(self, suspect: Suspect, fixed: Outcome) -> tuple[float, float]:
        dithered = Widened(self._places, suspect.to_widen, dither=True)
        return _apart(self._run(dithered, backward=True), fixed)


def _raise_own_failure(mode: WatchingMode) -> None:
    if isinstance(mode.error, torch.OutOfMemoryError | MemoryError):
        raise ReplayError("it ran out of memory")
    if mode.error is not None:
        raise mode.error


def _apart(outcome: Outcome, exact: Outcome) -> tuple[float, float]:
    """The relative errors of the loss and of the gradients."""
    if not (outcome.gradients and exact.gradients):
        raise ReplayError("a run of the step gave no gradients")
    if outcome.gradients.keys() != exact.gradients.keys():
        raise ReplayError("two runs of the step reached different weights")
    gradients = sampling.joint_error(outcome.gradients, exact.gradients, exact.gradients) or 0.0
    if not math.isfinite(gradients):
        raise ReplayError("the gradients are not finite")
    return abs(outcome.loss / exact.loss - 1) if exact.loss else 0.0, gradients


@contextmanager
def _nothing_kept() -> Iterator[None]:
    """Neither for backward nor in autocast's cache, so that each shadow dies with its use."""

    def refuse(_: None) -> NoReturn:
        raise RuntimeError("the audit has kept no activations")

    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
