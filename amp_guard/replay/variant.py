"""What a replay is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_guard.replay.calls import RecordedCall, Reference
from amp_guard.replay.recording import Recording
from amp_guard.state.buffers import OldAttribute, OldBuffer
from amp_guard.trace.events import Taint


@dataclass
class ReplayInput:
    """A step's recording, with the state of its models from before it."""

    recording: Recording
    models: list[nn.Module]
    buffers: list[OldBuffer] = field(default_factory=list)
    attributes: list[OldAttribute] = field(default_factory=list)


@dataclass(frozen=True)
class Variant:
    """How a replay differs from the step. `Variant()` is the step as it ran, in eager mode."""

    calls: Sequence[RecordedCall] | None = None
    """Only these calls are run, such as those of one micro-batch."""
    backward: bool = True
    dtype: torch.dtype | None = None
    """What autocast casts to, where it was on. With float32, narrow weights are widened too."""
    float32_modules: Mapping[nn.Module, Sequence[str]] = field(default_factory=dict)
    """For each model, the names to give `keep_float32`."""
    replaced: Mapping[int, Tensor] = field(default_factory=dict)
    """Other values for parameters and for the calls' arguments, by their ids."""
    at_models: bool = False
    """Arguments are replaced only from the models on, after the loop has prepared them."""
    evaluating: bool = False
    """The models are in eval mode, so that no dropout is drawn."""
    mutes_hooks: bool = False
    """A forward hook that is about to do what cannot be undone ends there, and returns None."""


@dataclass(frozen=True, eq=False)
class BufferOf:
    buffers: dict[str, Any]
    name: str


Wanted = Reference | BufferOf


@dataclass(frozen=True)
class ReplayedValue:
    """How one wanted tensor came out in the replay."""

    peak: float
    taint: Taint | None = None


class Replayed(NamedTuple):
    """What a traced replay found."""

    outcomes: list[ReplayedValue | str]
    """For each wanted tensor; a string says why the replay did not reach it."""
    values: dict[int, Tensor]
    """The watched results that it reached, by the ids of their slots."""
    sent: Taint | None
    peaks: dict[nn.Module, float]
    """Of each module's outputs, in the order in which the modules finished."""
    met: list[nn.Module]
    """Models that were not on the recording, because compiled code had called them."""
    last: Taint | None
    """Of the last non-finite value that was not deliberate."""
    out_of_memory: bool
    exports: list[Taint]
    """The last that went to Python or NumPy."""
    left_out: str | None
    """Why an op was not run."""
