"""What is known of a fault, in the form that the guard's logic reads."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import Site
from amp_guard.measure.ranks import own_rank
from amp_guard.vocabulary.records import (
    Frame,
    Hit,
    Hop,
    Incident,
    OpCall,
    Sample,
    StepRecord,
    TensorInfo,
)


class Harm(enum.StrEnum):
    """What was harmed. The values are those of `Incident.harm`."""

    LOSS = enum.auto()
    GRADIENT = enum.auto()
    HYPERPARAMETER = enum.auto()
    STATE = enum.auto()
    SCALE = enum.auto()
    OUTPUT = enum.auto()
    STRICT = enum.auto()
    WATCHPOINT = enum.auto()
    ERROR = enum.auto()
    SPIKE = enum.auto()
    ALERT = enum.auto()


class Cause(enum.StrEnum):
    """Why it happened. The values are those of `Incident.cause`."""

    OVERFLOW = enum.auto()
    DIVIDE_BY_ZERO = enum.auto()
    INVALID = enum.auto()
    BAD_INPUT = enum.auto()
    BAD_STATE = enum.auto()
    SCALE_COLLAPSE = enum.auto()
    LEARNING_RATE = enum.auto()
    PRECISION = enum.auto()
    ATTENTION_LOGITS = enum.auto()
    WATCHPOINT = enum.auto()
    DEVICE_LOST = enum.auto()
    UNKNOWN = enum.auto()


class StepPhase(enum.StrEnum):
    """Where in the step it began. The values are those of `Incident.phase`."""

    INPUT = enum.auto()
    STATE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    UNKNOWN = enum.auto()


class Remedy(enum.StrEnum):
    """What `recover` did. The values are those of `Incident.remedy`."""

    SKIP = enum.auto()
    RESET = enum.auto()
    FLOAT32 = enum.auto()
    ROLLBACK = enum.auto()


class FailureKind(enum.Enum):
    """The check that failed. Of several in one step, the first here is diagnosed first."""

    UPDATE = enum.auto()
    """A parameter or optimizer state, written by the optimizer."""
    STRICT = enum.auto()
    LOSS = enum.auto()
    HYPERPARAMETER = enum.auto()
    GRADIENT = enum.auto()
    SCALE = enum.auto()
    """Gradients overflow at the lowest loss scale."""
    STATE = enum.auto()
    """A buffer or parameter, written by the model or by the loop."""
    OUTPUT = enum.auto()
    LEFTOVER = enum.auto()
    """Still alive at the end of a block that ran no backward."""
    ERROR = enum.auto()
    """An exception may be due to the value."""
    SPIKE = enum.auto()
    """Finite harm. Its failure comes with its diagnosis."""
    WATCHPOINT = enum.auto()
    ALERT = enum.auto()
    """A fault that shows no NaN. It is reported, and no step is dropped for it."""

    @property
    def harm(self) -> Harm:
        shared = {FailureKind.UPDATE: Harm.STATE, FailureKind.LEFTOVER: Harm.OUTPUT}
        return shared.get(self) or Harm[self.name]

    @property
    def is_of_gradients(self) -> bool:
        return self in (FailureKind.GRADIENT, FailureKind.SCALE)

    @property
    def ruins(self) -> bool:
        """Whether such harm is reported whatever the op and module lists say."""
        return self.harm in (Harm.GRADIENT, Harm.SCALE, Harm.HYPERPARAMETER, Harm.STATE)


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """One fault: its kind, its evidence, and what that means for the run.

    Whoever learns more returns a new one, through `replace` or `adding`. A field that is not
    described here becomes the field of `Incident` that has its name.
    """

    cause: enum.StrEnum
    """A `Cause`. For an alert, a member of its feature's own enum."""
    phase: StepPhase
    kind: FailureKind = FailureKind.ALERT
    step: int = 0
    _: KW_ONLY
    title: str = ""
    """The start of an alert's headline."""
    headline: str = ""
    """The whole headline, where it is not the usual one."""

    rank: int = field(default_factory=own_rank)
    stage: str = "train"
    epoch: int | None = None
    batch_index: int | None = None
    loader: int | None = None
    samples: Sequence[Sample] = ()
    op: str | None = None
    module: str | None = None
    frame: Frame | None = None
    context: Sequence[Frame] = ()
    stack: Sequence[Frame] = ()
    forward_stack: Sequence[Frame] = ()
    harm_stack: Sequence[Frame] = ()

    found_by: str = "scan"
    call: OpCall | None = None
    inputs: Sequence[TensorInfo] = ()
    outputs: Sequence[TensorInfo] = ()
    true_peak: float | None = None
    spread: Sequence[Hop] = ()
    hops: int = 0
    harmed: Sequence[TensorInfo] = ()
    harmed_names: Sequence[str] = ()
    loss_scale: float | None = None
    module_peaks: Mapping[str, float] = field(default_factory=dict)
    history: Sequence[StepRecord] = ()
    onset: int | None = None

    event: str = ""
    explanation: Sequence[str] = ()
    onset_notes: Sequence[str] = ()
    state: Sequence[str] = ()
    advice: Sequence[str] = ()
    notes: Sequence[str] = ()

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """For the dump, the most telling first."""
    can_drop: bool = False
    """Dropping the step would leave the run as if the batch had never come."""
    ruined: bool = False
    """The weights or the optimizer's state are damaged already."""
    spoilt: Sequence[str] = ()
    """Buffers that the same step made non-finite."""
    lasts: bool = False
    """Tensors that the loop keeps are non-finite, and would still be after a dropped step."""
    is_from_constant: bool = False
    """The value goes back to an infinity or NaN that the code wrote as such."""
    met_in_backward: bool = False
    """The op that made or first read the value ran in backward."""
    may_trace: bool = False
    """Tracing the next steps live would fit in memory, and would undo no compiling."""
    may_replay: bool = False
    """This rank may replay the step again, on its own."""
    hit: Hit | None = None
    """The watchpoint that fired."""
    float32: Sequence[str] = ()
    """Modules that cured the step when they were kept in float32."""
    float32_model: int = 0
    """Their model's place in `NameIndex.models`."""
    has_diverged: bool = False
    """The weights have grown while the loss got worse, so no layer is at fault."""
    incurable: bool = False
    """The cause would still be there after a rollback, as growing attention logits are."""

    @property
    def harm(self) -> Harm:
        return self.kind.harm

    @property
    def file(self) -> str | None:
        return None if self.frame is None else self.frame.file

    @property
    def line(self) -> int | None:
        return None if self.frame is None else self.frame.line

    @property
    def signature(self) -> tuple[object, ...]:
        """What is the same for every repeat of a fault."""
        what = self.harmed_names[:1] if self.cause is Cause.WATCHPOINT else ()
        return self.phase, self.cause, self.op, self.module, self.file, self.line, *what

    @property
    def is_unplaced(self) -> bool:
        """Whether a non-finite value was born in an op that is not known."""
        is_vague = self.cause in (Cause.UNKNOWN, Cause.SCALE_COLLAPSE)
        return is_vague and self.op is None and self.harm is not Harm.SPIKE

    def replace(self, **changes: Any) -> Diagnosis:
        """Return a copy with other values in these fields."""
        return dataclasses.replace(self, **changes)

    def adding(self, **items: Sequence[object]) -> Diagnosis:
        """Return a copy with more items at the end of these fields."""
        return self.replace(**{key: (*getattr(self, key), *more) for key, more in items.items()})

    def at(self, site: Site, stack_depth: int) -> Diagnosis:
        """Return a copy that blames the user's line in `site`."""
        frame = call_sites.user_frame(site)
        context = () if frame is None else call_sites.surroundings(frame)
        stack = call_sites.frames(site, stack_depth)
        return self.replace(frame=frame, context=context, stack=stack)

    def charged_to(self, op: str, event: str) -> Diagnosis:
        """Return a copy that blames a call whose operands are not known."""
        return self.replace(op=op, event=event, call=None, inputs=(), outputs=())


class Reported(NamedTuple):
    """An incident that the user has been given, with the enums that the guard decides from."""

    diagnosis: Diagnosis
    """Without its tensors."""
    incident: Incident
    remedy: Remedy | None = None
