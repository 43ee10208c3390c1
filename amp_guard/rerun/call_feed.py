"""Hands a dump's tensors to a loop that cuts its own batches, at the calls that used them."""

import dataclasses
import linecache
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_guard.evidence.dump_restore import StoredStep
from amp_guard.evidence.dump_step import SavedBatch, SavedUse
from amp_guard.hooks import call_sites, compat
from amp_guard.measure import hidden
from amp_guard.trace.nested import map_tensors, tensors_in


class CallFeed(TorchFunctionMode):
    """Owns which of the dump's passes is being served, and which of its uses have been met.

    A call is known by the text of its line. If that line has been edited, the first call of the
    same function with a tensor that fits takes its place.

    Args:
        is_active: Says whether the loop's own code is running.
        backwards: Counts the backward passes since the step began.
        begin: Is called before the first tensor is handed out.
    """

    def __init__(
        self,
        step: StoredStep,
        is_active: Callable[[], bool],
        backwards: Callable[[], int],
        begin: Callable[[], None],
    ) -> None:
        super().__init__()
        self._step, self._is_active = step, is_active
        self._backwards, self._begin = backwards, begin
        self._pass = self._seen_backwards = 0
        self._has_missed = False
        """A pass has ended, and the loop had not used all of its tensors."""
        self._met: Counter[int] = Counter()
        """How often each use of this pass has been met, by its number."""
        self._given: dict[int, tuple[Tensor, Tensor]] = {}
        """The loop's tensors, each with the dump's, which takes its place wherever it goes."""
        self._values: dict[str, Tensor] = {}

    @property
    def has_served_pass(self) -> bool:
        """Whether each use has been met, or its tensor has been handed out at another."""
        given = [self._batch.uses[number].tensor for number in self._met]
        uses = enumerate(self._batch.uses)
        return all(n in self._met or (use.tensor and use.tensor in given) for n, use in uses)

    def has_served_all(self) -> bool:
        self._follow_backward()
        return not self._has_missed and (self._pass > 0 or self.has_served_pass)

    @property
    def _batch(self) -> SavedBatch:
        batches = self._step.saved.batches
        return batches[self._pass % len(batches)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").split(".")[0], kwargs or {}
        if self._is_active() and compat.current_node() is None and name != "__set__":
            args, kwargs = self.substitute(name, args, kwargs)
        return func(*args, **kwargs)

    def substitute(self, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the call's arguments with the dump's tensors. `name` is empty for a model."""
        with compat.no_torch_function():
            self._follow_backward()
            tensors = tensors_in((args, kwargs))
            given = self._given
            chosen = {n: given[id(t)][1] for n, t in enumerate(tensors) if id(t) in given}
            may_fit = not name or any(t.requires_grad for t in tensors)
            if may_fit or any(use.name == name for use in self._batch.uses):
                chosen |= self._match(name, tensors)
        if not chosen:
            return args, kwargs
        places = count()
        return map_tensors(lambda tensor: chosen.get(next(places), tensor), (args, kwargs))

    def _follow_backward(self) -> None:
        if (backwards := self._backwards()) != self._seen_backwards:
            self._seen_backwards, self._given, self._values = backwards, {}, {}
            # Another optimizer's backward may come in the middle of the dump's pass.
            if self.has_served_pass or len(self._step.saved.optimizers) < 2:
                self._has_missed |= not self.has_served_pass
                self._pass, self._met = self._pass + 1, Counter()

    def _match(self, name: str, tensors: list[Tensor]) -> dict[int, Tensor]:
        site = call_sites.here()
        here, frame = SavedUse.at(site, name, torch.is_grad_enabled()), call_sites.user_frame(site)
        uses = {n: u for n, u in enumerate(self._batch.uses) if u.function == here.function}
        if not uses or frame is None:
            return {}
        lines = set(map(str.strip, linecache.getlines(frame.file)))
        is_known = any(use.source == here.source for use in uses.values())
        edited = {} if is_known else {n: u for n, u in uses.items() if u.source not in lines}
        chosen = {}
        for place, tensor in [(None, None), *enumerate(tensors)][bool(name) :]:
            exact = dataclasses.replace(here, place=place)
            found = [n for n, use in uses.items() if dataclasses.replace(use, tensor=None) == exact]
            found = found or [n for n in edited if self._may_replace(n, here, tensor)]
            found = [number for number in found if self._is_alike(uses[number], tensor)]
            if found:
                number = min(found, key=self._met.__getitem__)
                self._meet(number)
                if place is not None and tensor is not None:
                    chosen[place] = self._value(uses[number], tensor)
        return chosen

    def _may_replace(self, number: int, here: SavedUse, tensor: Tensor | None) -> bool:
        """Return whether a call on a new line may take the place of one on an edited line."""
        use = self._batch.uses[number]
        is_same_kind = use.with_grad == here.with_grad and bool(use.name) == bool(here.name)
        if self._met[number] or not is_same_kind:
            return False
        if tensor is None or use.tensor is None or not use.name:
            return True
        is_same_call = use.name == here.name or self._saved(use).shape == tensor.shape
        return is_same_call and not tensor.requires_grad

    def _is_alike(self, use: SavedUse, tensor: Tensor | None) -> bool:
        if tensor is None or use.tensor is None:
            return tensor is None and use.tensor is None
        saved = self._saved(use)
        is_same_kind = saved.is_floating_point() == tensor.is_floating_point()
        return is_same_kind and saved.dim() == tensor.dim()

    def _meet(self, number: int) -> None:
        self._begin()
        if number == next(n for n, use in enumerate(self._batch.uses) if use.place is None):
            self._step.set_random(self._batch.random)
        self._met[number] += 1

    def _saved(self, use: SavedUse) -> Tensor:
        with self._step.using():
            return self._step.batch_tensors[use.tensor["tensor"]]

    def _value(self, use: SavedUse, live: Tensor) -> Tensor:
        if (key := use.tensor["tensor"]) not in self._values:
            # The step's ops are traced, and this is to arrive as data.
            with hidden():
                value = self._saved(use).to(live.device, live.dtype, copy=True)
            self._values[key] = value.requires_grad_(live.requires_grad)
        self._given[id(live)] = live, self._values[key]
        return self._values[key]
