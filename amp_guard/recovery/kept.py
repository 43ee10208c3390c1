"""The modules that `recover` keeps in float32: finding them, holding them, saving their names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from amp_guard.core.repairer import RepairView
from amp_guard.diagnose import fixes
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import Failure
from amp_guard.experiments import Variant
from amp_guard.experiments.runner import Gather
from amp_guard.float32.keep import keep_float32
from amp_guard.float32.widening import NARROW
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.notices import warn_once

_FROM_BACKWARD = (FailureKind.GRADIENT, FailureKind.SCALE)
# T5 overflows in one module of every layer.
_MOST_TRIALS = 96


class KeptModules:
    """They stay in float32 after the guard exits, as the weights that are trained so need that."""

    def __init__(self) -> None:
        self._names: dict[int, list[str]] = {}
        self.waiting: dict[int, list[str]] = {}
        """From a checkpoint, until their model is known. Both are by the model's place."""
        self._removers: list[Callable[[], None]] = []

    def keep(self, models: list[nn.Module], place: int, names: Sequence[str]) -> None:
        known = self._names.get(place, [])
        self._removers.append(keep_float32(models[place], list(names)).weak_remove())
        self._names[place] = list(dict.fromkeys([*known, *names]))

    def resume(self, models: list[nn.Module]) -> None:
        for place in [place for place in self.waiting if place < len(models)]:
            for name in self.waiting.pop(place):
                try:
                    self.keep(models, place, [name])
                except OptionError:
                    warn_once(
                        f"the checkpoint keeps {name!r} in float32, and "
                        f"{type(models[place]).__name__} has no such module. It is left out."
                    )

    def remove(self) -> None:
        while self._removers:
            self._removers.pop()()
        self._names, self.waiting = {}, {}

    def state_dict(self) -> list[dict[str, Any]]:
        places = self._names | self.waiting
        return [{"model": place, "modules": list(names)} for place, names in places.items()]

    def load_state_dict(self, saved: Iterable[Mapping[str, Any]]) -> None:
        try:
            self.waiting = {int(each["model"]): list(map(str, each["modules"])) for each in saved}
        except (KeyError, TypeError, ValueError) as error:
            warn_once(f"the checkpoint's list of modules in float32 is left out: {error!r}.")


def find_cure(
    failures: list[Failure], view: RepairView, widens: bool, gather: Gather
) -> tuple[int, list[str]]:
    """Return a model's place, and modules of it with which the step stays finite on every rank.

    With ranks, all must call. `widens` lets a module that does not cure give way to its parent.
    """
    runner = view.runner(healthy=False, gather=gather if view.ranks else None)
    if any(gather(runner.obstacle)):
        return 0, []
    kind, bad = (failures[0].kind, failures[0].bad_tensors) if failures else (None, [])
    wanted = [each.wanted for each in bad if each.wanted is not None]
    # With narrow weights, a backward that recomputes may not take the float32 modules.
    backward = kind in _FROM_BACKWARD or any(p.dtype in NARROW for p in view.parameters())
    trial = fixes.FixTrial(runner, wanted, Variant(backward=backward))
    search = fixes.OverflowSearch(view.names(), trial, _MOST_TRIALS, widens, gather)
    return search.from_the_start()
