"""One recorded call, and the references by which calls name their tensors."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from amp_guard.hooks import compat, patches
from amp_guard.hooks.call_sites import NOWHERE, Site
from amp_guard.hooks.compat import TensorRef
from amp_guard.replay.call_state import Attributes
from amp_guard.replay.history import Writer
from amp_guard.state import RandomState, is_copyable

_ACCELERATOR = torch.accelerator.current_accelerator()
"""The one that torch was built for. Asking for it starts no driver."""
_AUTOCAST_DEVICES = ("cpu",) if _ACCELERATOR is None else ("cpu", _ACCELERATOR.type)

Use = Literal["tested", "exported", "validated"]
"""The attributes of a `RecordedCall` that say how the loop has looked at its result."""


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    caches_casts: bool
    default_dtype: torch.dtype


_new = tuple.__new__  # a NamedTuple's own constructor is a Python function


def current_modes() -> Modes:
    return RecordedCall(None, "", NOWHERE).modes


class RecordedCall:
    """The class attributes are the values of an ordinary torch call."""

    arguments: tuple[Any, Any] = (), {}
    name = ""
    function: Any = None
    random: RandomState | None = None
    attributes: Attributes | None = None
    """For a model: those of its modules."""
    training: bool | None = None
    """For a module: the mode it was in."""
    is_model = False
    """A root module or a compiled function, whose insides are not recorded."""
    nodes = range(0)
    """For a model: the sequence numbers of the autograd nodes that it made."""
    is_backward = False
    writes: tuple[Hashable, ...] = ()
    """What it changes in place: outside storages, and the calls whose results it changes."""
    written: tuple[Tensor, ...] = ()
    """The outside tensors among those."""
    writes_state = False
    """It changes a parameter or a gradient."""
    gradient_of: Tensor | None = None
    """A parameter whose gradient went into its result."""
    from_model = False
    """A model's output went into its result."""
    tested = False
    """The loop has looked for non-finite values in its result, or in what was computed from it."""
    exported = False
    """The loop has handed non-finite values of either to Python, and may have tested them there."""
    validated = False
    """`torch.distributions` has tested it, and raises an error for a NaN."""
    scalars: tuple[Tensor, ...] | None = None
    """Under `no_grad`, for a model: the single numbers, such as a loss, computed from its results.
    For a call that made one, an empty tuple."""
    last_write: RecordedCall | None = None
    """The last call that changed its result in place."""
    objects: dict[int, Any] | None = None
    """For a model: the earlier state of each argument that is an object, by the object's id."""
    dropped = False
    survived = 0
    """How many trims or updates."""
    load = 0
    """The number of the DataLoader's batch that it follows, if no model has run in between."""

    def __init__(self, function: Any, name: str, site: Site) -> None:
        self.function, self.name, self.site = function, name, site
        autocast: tuple[tuple[str, torch.dtype], ...] = ()
        if compat.any_autocast():
            for device in _AUTOCAST_DEVICES:
                if torch.is_autocast_enabled(device):
                    autocast += ((device, torch.get_autocast_dtype(device)),)
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        caches, dtype = torch.is_autocast_cache_enabled(), torch.get_default_dtype()
        self.modes = _new(Modes, (grad, inference, autocast, caches, dtype))
        self.parents: list[RecordedCall] = []
        self.inputs: list[tuple[Tensor, int]] = []
        """The outside tensors among the arguments, with their versions."""
        self.storages: list[Hashable] = []
        """Those that it keeps alive."""

    def as_writer(self, version: int, in_place: bool) -> Writer:
        return Writer(self.name, self.site, version, in_place, self.from_model, self.is_model)

    @property
    def is_compiled_function(self) -> bool:
        if not self.is_model or isinstance(self.function, nn.Module):
            return False
        return not patches.is_torchs(self.function)


@dataclass(slots=True, eq=False)
class Slot:
    """The `index`th tensor that a call returned."""

    call: RecordedCall
    index: int


@dataclass(slots=True, eq=False)
class GradientOf:
    parameter: Tensor


class WeakInput:
    """An outside tensor that did not fit under the cap. It serves while the user keeps it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = TensorRef(tensor), compat.version(tensor)
        self._view: tuple[Any, ...] | None = None
        if is_copyable(tensor) and not tensor.requires_grad:
            # A slice of a data set dies long before its memory does.
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            self._view = weakref.ref(tensor.untyped_storage()), tensor.dtype, layout

    def get(self) -> Tensor | None:
        if (tensor := compat.revive(self._tensor)) is not None:
            return tensor if compat.version(tensor) == self._version else None
        if self._view is None or (storage := self._view[0]()) is None:
            return None
        _, dtype, layout = self._view
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


Reference = Slot | GradientOf | WeakInput | Tensor
REFERENCES = Slot, GradientOf, WeakInput, Tensor


def ancestors(calls: list[RecordedCall], of: set[RecordedCall]) -> set[RecordedCall]:
    """Those of `calls` that are in `of`, that made their arguments, or that wrote to those."""
    if not of:
        return set()
    read: set[Hashable] = set(of)
    found = set()
    for call in reversed(calls):
        if call in read or not read.isdisjoint(call.writes):
            found.add(call)
            read.update(call.parents, call.storages)
    return found


def from_models(calls: list[RecordedCall]) -> dict[RecordedCall, None]:
    """Return the calls of models, and those that their results go into, in order."""
    found: dict[RecordedCall, None] = {}
    for call in calls:
        if call.is_model or not found.keys().isdisjoint(call.parents):
            found[call] = None
    return found
