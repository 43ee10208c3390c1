"""What the core knows of a step that has failed, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard.diagnose.diagnosis import Reported
from amp_guard.diagnose.names import NameIndex
from amp_guard.diagnose.peak_history import PeakHistory
from amp_guard.diagnose.position import Positions
from amp_guard.experiments import Wanted
from amp_guard.hooks import model_tree
from amp_guard.measure import Scan
from amp_guard.measure.ranks import Ranks
from amp_guard.replay.calls import RecordedCall
from amp_guard.replay.recording import Recording
from amp_guard.replay.variant import ReplayInput
from amp_guard.samples import Batches
from amp_guard.trace.provenance import Provenance
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import StepRecord


@dataclass(frozen=True, eq=False)
class RunSoFar:
    """The run before the failed step."""

    models: Sequence[nn.Module]
    """Those that it has trained."""
    optimizers: Sequence[Optimizer]
    history: Sequence[StepRecord]
    gradient_scans: Mapping[int, Scan]
    """By step. Each has the norm of every gradient."""
    peaks: PeakHistory
    first_peaks: Mapping[int, float]
    """Of each weight, by its id, before its first update."""
    seen: Mapping[object, Reported]
    """The latest report of each fault, by its signature."""
    dropped_in_a_row: int


@dataclass(frozen=True, eq=False)
class FailedStep:
    """The step at the moment when its failure is handled. Making it reads no tensor."""

    config: GuardConfig
    number: int
    run: RunSoFar
    names: NameIndex
    positions: Positions | None
    """What a trainer has said of its batches."""
    given_model: nn.Module | None
    given_optimizers: Sequence[Optimizer]
    """These two were passed to a guard."""

    source: ReplayInput
    batches: Batches
    provenance: Provenance | None
    """Of the tracer that watched the step run, if one did."""
    models: Mapping[nn.Module, bool]
    """Those that the step called, with whether each was being trained."""
    roots: Sequence[nn.Module]
    """The models as they were called, with their wrappers."""
    call_models: Mapping[RecordedCall, Sequence[nn.Module]]
    """The models behind each recorded call under `no_grad`."""
    wrappers: Sequence[object]
    """Those that join the models to other ranks."""
    parameters: Sequence[Tensor]
    """Of the models, frozen ones too."""
    trainable: Sequence[Tensor]
    """Every parameter that the step may have given a gradient."""
    scanned: Sequence[Sequence[Tensor]]
    """The parameters of each scan of the gradients."""
    losses: Sequence[tuple[Wanted, Scan]]
    backwards: int
    scale: Tensor | None
    loss_scale: float | None
    """The value of `scale`, if it has been read."""
    output_peaks: Mapping[nn.Module, float]
    first_bad_gradient: nn.Module | None
    """The first module whose output had a non-finite gradient."""

    restorable: bool
    """Dropping the step would put back every buffer that it has written."""
    can_skip: bool
    """No update has begun, and it can still be kept from happening."""
    updated: bool
    updated_unseen: bool
    """The weights have changed with no update that the guard saw."""
    ranks: Ranks | None
    """Those that handle the failure together."""
    is_alone: bool
    """Other ranks train the model too, and have not heard of the failure."""

    @property
    def recording(self) -> Recording:
        return self.source.recording

    @property
    def is_compiled(self) -> bool:
        in_function = any(call.is_compiled_function for call in self.recording.calls)
        return in_function or any(map(model_tree.is_compiled, self.roots))
