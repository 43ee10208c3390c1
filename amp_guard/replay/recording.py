"""A step, written down so that it can be run again.

A model's call is one entry, and so is each torch call between models. An entry refers to what an
earlier one made by a `Slot`, so the tape keeps alive only what came from outside: the batch.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.replay.state import RandomState
from amp_guard.trace.nested import map_tensors, tensors_in

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_ALIASES = frozenset({"data", "detach"})
# Larger than any batch: a whole data set, which is alive with or without us.
_LARGEST_COUNTED = 2**28
_LONGEST_CARRY = 3


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> Modes:
        autocast: tuple[tuple[str, torch.dtype], ...] = ()
        if compat.any_autocast():
            devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
            autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


@dataclass(slots=True, eq=False)
class RecordedCall:
    function: Callable[..., Any]
    name: str
    arguments: tuple[Any, Any]
    site: Site
    modes: Modes
    versions: list[tuple[torch.Tensor, int]]
    """The outside tensors among the arguments."""
    random: RandomState | None = None
    training: bool | None = None
    """For a module: the mode it was in."""
    is_model: bool = False
    """A root module or a compiled function, whose insides are not on the tape."""
    nodes: range = range(0)
    """For a model: the sequence numbers of the autograd nodes that it made."""
    is_backward: bool = False
    on_tape: bool = True
    carried: int = 0

    @property
    def is_compiled_function(self) -> bool:
        return self.is_model and not isinstance(self.function, nn.Module)

    def slots(self) -> list[Slot]:
        return tensors_in(self.arguments, Slot)


@dataclass(slots=True, frozen=True)
class Slot:
    """The `index`th tensor that an entry returned."""

    entry: RecordedCall
    index: int


@dataclass(slots=True, frozen=True, eq=False)
class GradientOf:
    parameter: torch.Tensor


Reference = Slot | GradientOf | torch.Tensor


class OldValues(NamedTuple):
    """An outside tensor's values from before the step wrote over them."""

    tensor: torch.Tensor
    values: torch.Tensor


@dataclass(eq=False)
class Recording:
    entries: list[RecordedCall] = field(default_factory=list)
    saved: dict[int, OldValues] = field(default_factory=dict)
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    """The parameter of each gradient that the step has read, by the gradient's id."""
    functions: dict[int, RecordedCall] = field(default_factory=dict)
    """Custom autograd functions, by the sequence number of their node."""
    written: set[compat.StorageKey | None] = field(default_factory=set)
    """Outside storages whose changes are entries of the tape."""
    gaps: set[str] = field(default_factory=set)
    """Why the tape is not the whole step."""
    held_bytes: int = 0
    _made: dict[int, tuple[weakref.ref[torch.Tensor], Slot]] = field(default_factory=dict)
    _counted: set[int] = field(default_factory=set)

    def add(self, function: Any, name: str, args: Any, kwargs: Any, site: Site) -> RecordedCall:
        versions = []

        def refer(tensor: torch.Tensor) -> Reference:
            reference = self.reference(tensor)
            if reference is tensor:
                versions.append((tensor, compat.version(tensor)))
                self._hold(tensor)
            return reference

        arguments = map_tensors(refer, (args, kwargs))
        entry = RecordedCall(function, name, arguments, site, Modes.now(), versions)
        self.entries.append(entry)
        return entry

    def finish(self, entry: RecordedCall, result: Any) -> None:
        for index, tensor in enumerate(tensors_in(result)):
            known = self._slot(tensor) is not None or id(tensor) in self._counted
            # An in-place op returns its argument, which keeps the name it has.
            if (
                not known
                and not isinstance(tensor, nn.Parameter)
                and id(tensor) not in self.gradients
            ):
                self._made[id(tensor)] = weakref.ref(tensor), Slot(entry, index)

    def reference(self, tensor: torch.Tensor) -> Reference:
        slot = self._slot(tensor)
        node = tensor.grad_fn
        if self.functions and node is not None and hasattr(node, "_forward_cls"):
            entry = self.functions.get(compat.sequence_nr(node) or 0)
            if entry is not None and entry.on_tape:
                return Slot(entry, tensor.output_nr)
        if slot is not None:
            return slot
        parameter = self.gradients.get(id(tensor))
        return (
            GradientOf(parameter) if parameter is not None and parameter.grad is tensor else tensor
        )

    def owner(self, tensor: torch.Tensor) -> Reference:
        """What a write to `tensor` lands in, through views, `.data` and `detach()`."""
        reference = self.reference(compat.base(tensor))
        while isinstance(reference, Slot) and reference.entry.name in _ALIASES:
            reference = reference.entry.arguments[0][0]
            if isinstance(reference, torch.Tensor):
                reference = self.reference(compat.base(reference))
        return reference

    def alive(self) -> list[tuple[torch.Tensor, Slot]]:
        """What the entries made, and something still holds."""
        made = ((compat.revive(reference), slot) for reference, slot in self._made.values())
        return [(tensor, slot) for tensor, slot in made if tensor is not None]

    def needed(self) -> list[RecordedCall]:
        """The entries that a backward pass, past or to come, goes back to."""
        done = max((n for n, entry in enumerate(self.entries) if entry.is_backward), default=-1)
        kept = self._graphs(self.entries) | set(self.entries[: done + 1])
        for entry in self.entries[done + 1 :]:
            # A write through a view is nobody's ancestor, and still matters.
            makers = [slot.entry in kept for slot in entry.slots()]
            if makers and all(makers) and not entry.is_model:
                kept.add(entry)
        return [entry for entry in self.entries if entry in kept]

    def _graphs(self, entries: list[RecordedCall]) -> set[RecordedCall]:
        """Those of `entries` whose results still have a graph, with their ancestors."""
        found = {slot.entry for tensor, slot in self.alive() if tensor.grad_fn is not None}
        return ancestors(entries, found.union(self.functions.values()))

    def keep(self, entries: list[RecordedCall]) -> None:
        """Drop all other entries. What they made now counts as coming from outside."""
        kept = set(entries)
        for entry in self.entries:
            if entry not in kept:
                entry.on_tape = False
                entry.arguments, entry.versions, entry.function = ((), {}), [], _dropped
        self.entries = entries
        self._made = {key: made for key, made in self._made.items() if made[1].entry.on_tape}
        self.functions = {key: entry for key, entry in self.functions.items() if entry.on_tape}
        self.held_bytes, self._counted = 0, set()
        for tensor, _ in (held for entry in entries for held in entry.versions):
            self._hold(tensor)
        self.saved = {key: saved for key, saved in self.saved.items() if entries}
        if not entries:
            self.gradients, self.written, self.gaps = {}, set(), set()

    def end_step(self, is_stale: Callable[[RecordedCall], bool] | None = None) -> None:
        """Release the step, but for calls of models that it did not update.

        A GAN's generator runs before the discriminator's update, and backward after it.
        """
        fresh: dict[RecordedCall, None] = {}
        if is_stale is not None:
            for entry in self.entries:
                usable = (
                    not (entry.is_backward or is_stale(entry)) and entry.carried < _LONGEST_CARRY
                )
                if usable and all(slot.entry in fresh for slot in entry.slots()):
                    entry.carried += 1
                    fresh[entry] = None
        carried = self._graphs(list(fresh)) if fresh else set()
        self.saved = {}
        self.keep([entry for entry in fresh if entry in carried])

    def _slot(self, tensor: torch.Tensor) -> Slot | None:
        made = self._made.get(id(tensor))
        return made[1] if made is not None and made[0]() is tensor else None

    def _hold(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._counted:
            self._counted.add(id(tensor))
            if type(tensor) is torch.Tensor and not tensor.is_nested:
                size = tensor.numel() * tensor.element_size()
                self.held_bytes += size if size < _LARGEST_COUNTED else 0


def ancestors(entries: list[RecordedCall], of: set[RecordedCall]) -> set[RecordedCall]:
    """Those of `entries` that are in `of`, with all that they took an argument from."""
    found = of.intersection(entries)
    for entry in reversed(entries):
        if entry in found:
            found.update(slot.entry for slot in entry.slots())
    return found


def _dropped(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("this call is no longer on the tape")
