"""What a dump holds of the failed step: its batches, and the state from before it."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from amp_guard.evidence.dump_tensors import Saved, Selection, select, size_text, stored_bytes
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site, user_frame
from amp_guard.hooks.model_tree import Table, buffer_table, names_of, parameter_table
from amp_guard.state import RandomState
from amp_guard.state.generators import host_state
from amp_guard.vocabulary.records import Frame

BATCHES, BUFFERS, WEIGHTS = "batches", "buffers", "weights"
FROZEN, OPTIMIZER = "frozen weights", "optimizer state"


@dataclass(frozen=True)
class SavedUse:
    """Where the loop gave one of a batch's tensors to a model or to a torch function."""

    function: str
    source: str
    column: int
    """These three say where the call stands, in a way that outlasts edits of other lines."""
    name: str
    """Of the torch function. It is empty for a model."""
    with_grad: bool
    place: int | None = None
    """Among the call's tensors. None marks a model's call itself."""
    tensor: Any = None
    """As `dump_values.pack` writes it."""

    @classmethod
    def at(cls, site: Site, name: str, with_grad: bool) -> "SavedUse":
        frame = user_frame(site) or Frame("", 0, "")
        source = frame.source or str(frame.line)
        column = (frame.start or 0) - (len(source) - len(source.lstrip()))
        return cls(frame.function, source.strip(), column, name, with_grad)


@dataclass
class SavedBatch:
    """`data`, `indices` and the generators are as `dump_values.pack` writes them."""

    data: Any
    loader: int | None = None
    """Which of the step's DataLoaders made it. None for tensors that were taken from the calls."""
    indices: Any = None
    epoch: int | None = None
    batch_index: int | None = None
    random: Any = None
    """The generators when the loop began to work on it."""
    dataset_size: int | None = None
    random_at_load: Any = None
    """The generators when it was loaded, if that was ahead of its use."""
    uses: list[SavedUse] = field(default_factory=list)
    """For a batch that no DataLoader made."""


@dataclass
class SavedModel:
    """The values of its tensor `NAME` are under `model N/NAME`."""

    type: str
    parameters: dict[str, tuple[int, ...]]
    buffers: list[str] = field(default_factory=list)
    trained: bool = True
    training: bool = True
    """Its mode."""
    called: list[str] = field(default_factory=list)
    """The names of its modules that the step called as models."""
    shards: dict[str, str] = field(default_factory=dict)
    """For each tensor of which only this rank's part is saved, how it was split."""


@dataclass
class SavedOptimizer:
    type: str
    parameters: list[str]
    """The names under which their values are saved. That of one in no model starts `optimizer`."""
    shapes: list[tuple[int, ...]]
    groups: list[Any] = field(default_factory=list)
    state: list[Any] = field(default_factory=list)
    """For each parameter. This and `groups` are packed."""


@dataclass
class SavedStep:
    """`step.json`."""

    batches: list[SavedBatch] = field(default_factory=list)
    models: list[SavedModel] = field(default_factory=list)
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    loss_scale: float | None = None
    growth_tracker: int = 0
    backwards: int = 0
    evaluates: bool = False
    """The step trained nothing, as in validation."""
    autocast: str | None = None
    compiled: bool = False
    forward_random: list[Any] = field(default_factory=list)
    """The generators at the first call of a model for each backward, packed."""
    omitted: dict[str, str] = field(default_factory=dict)
    """Why there are no `batches`, `buffers`, `weights`, `frozen weights` or `optimizer state`."""
    gaps: list[str] = field(default_factory=list)
    """What else the step depended on, and the dump lacks."""
    batch_tensors: dict[str, Saved] = field(default_factory=dict)
    state_tensors: dict[str, Saved] = field(default_factory=dict)

    @property
    def has_loaded_batches(self) -> bool:
        return any(batch.loader is not None for batch in self.batches)

    def why_not_again(self) -> str | None:
        """Return why `from_dump` cannot run the step, or None if it can."""
        if not self.batches:
            return f"the dump holds no batches: {self.omitted.get(BATCHES, 'none was seen')}"
        if self.has_loaded_batches or all(batch.uses for batch in self.batches):
            return None
        return "the guard saw no DataLoader make its batches, and no call of a module use them"


@dataclass
class StepDraft:
    """A step on its way into a dump."""

    saved: SavedStep = field(default_factory=SavedStep)
    groups: dict[str, dict[str, Tensor]] = field(
        default_factory=lambda: {key: {} for key in (BATCHES, BUFFERS, WEIGHTS, FROZEN, OPTIMIZER)}
    )
    """Its tensors, in order of priority."""

    @classmethod
    def without_values(cls, reason: str) -> "StepDraft":
        """Return a draft that says why none of the step's tensors is saved."""
        return cls(SavedStep(omitted=dict.fromkeys((BATCHES, BUFFERS, WEIGHTS, OPTIMIZER), reason)))

    def select(self, room: float) -> tuple[Selection, Selection, int]:
        """Copy the groups that fit, each whole or not at all. Return batches, state and bytes."""
        saved, batches, state, used = self.saved, Selection(), Selection(), 0
        for name, tensors in self.groups.items():
            if name in (FROZEN, OPTIMIZER) and WEIGHTS in saved.omitted and tensors:
                saved.omitted.setdefault(name, saved.omitted[WEIGHTS])
            # A batch's strings and bytes are kept in `step.json`.
            data = [(each.data, each.indices) for each in saved.batches] if name == BATCHES else []
            text = len(json.dumps(data)) if data else 0
            if name in saved.omitted or not (tensors or text):
                continue
            if (size := text + sum(map(stored_bytes, tensors.values()))) > room:
                saved.omitted[name] = (
                    f"{size_text(size)} did not fit the {size_text(room)} that max_dump_mb left "
                    "(save_state=true lifts that limit)"
                )
            elif (chosen := select(tensors, float("inf"))).omitted:
                key, reason = next(iter(chosen.omitted.items()))
                saved.omitted[name] = f"{key} was not saved, as {reason}"
            elif packed := [key for key, tensor in tensors.items() if _is_packed(tensor)]:
                saved.omitted[name] = f"{packed[0]} is quantized, or wraps other tensors"
            else:
                (batches if name == BATCHES else state).add(chosen)
                room, used = room - size, used + size
        if BATCHES in saved.omitted:
            saved.batches, saved.forward_random = [], []
        if OPTIMIZER in saved.omitted:
            for optimizer in saved.optimizers:
                optimizer.groups, optimizer.state = [], []
        saved.batch_tensors, saved.state_tensors = batches.saved, state.saved
        return batches, state, used


def _is_packed(tensor: Tensor) -> bool:
    """What a dump stores of such a tensor can be looked at, and cannot be put back."""
    tensor = compat.local(tensor)
    return tensor.is_quantized or tensor.is_nested or hasattr(tensor, "__tensor_flatten__")


class Member(NamedTuple):
    """A parameter or buffer of a live model, and where the model keeps it."""

    name: str
    tensor: Any
    table: Table
    key: str


def parameters_in(model: nn.Module) -> list[Member]:
    """Return each parameter once, however often it is tied, with no prefix of a wrapper's."""
    found: dict[int, Member] = {}
    for member in _members(model, parameter_table):
        if member.tensor is not None:
            found.setdefault(id(member.tensor), member)
    return list(found.values())


def buffers_in(model: nn.Module) -> list[Member]:
    """Return the buffers, also those that are None."""
    return list(_members(model, buffer_table))


def _members(model: nn.Module, table_of: Any) -> Iterator[Member]:
    for module, prefix in names_of(model).items():
        for key, tensor in table_of(module).items():
            yield Member(f"{prefix}.{key}".removeprefix("."), tensor, table_of(module), key)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def sharding_of(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"{list(tensor.placements)} at {list(mesh.get_coordinate() or ())} of {list(mesh.shape)}"


def random_values(state: RandomState) -> dict[str, Any]:
    """Return the generators' states as data. Of the GPUs', only this process's is kept."""
    # A call that was not seen to draw from these has left them as they are now.
    python, numpy = state.host or host_state()
    values = {"cpu": state.states[0], "python": python, "numpy": numpy}
    if torch.cuda.is_initialized():
        own = torch.cuda.default_generators[torch.cuda.current_device()]
        if own in state.generators:
            values["cuda"] = state.states[state.generators.index(own)]
    return values


def set_random(values: dict[str, Any]) -> None:
    torch.default_generator.set_state(values["cpu"])
    random.setstate(values["python"])
    if values["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(values["numpy"])
    if "cuda" in values and torch.cuda.is_available():
        torch.cuda.set_rng_state(values["cuda"])
