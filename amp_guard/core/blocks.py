"""The guards that one thread has entered. The innermost one's options hold, and all are told."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from amp_guard.core.run_state import RunState
from amp_guard.diagnose.position import Position, Positions
from amp_guard.evidence import announcing
from amp_guard.evidence.tensor_log import TensorLog
from amp_guard.measure.ranks import Ranks, own_rank
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Hit, Incident

Item = TypeVar("Item")

DEFAULT_FOLDER = "amp_guard_dumps"
_MOST_INCIDENTS, _MOST_HITS = 100, 2000


@dataclass(eq=False, repr=False)
class GuardData:
    """What a guard was given, and what it has found."""

    config: GuardConfig
    model: nn.Module | None
    optimizers: list[Optimizer]
    run: RunState
    on_incident: Callable[[Incident], object] | None = None
    base_folder: str | None = None
    send_to_loggers: Callable[[Incident], None] | None = None
    positions: Positions = field(default_factory=Positions)
    """These three come from a trainer's callback."""
    dropped_batches: int = 0
    """Of validation, test and predict."""
    last_bad_batch: tuple[Position, int] | None = None
    """The last of those, and how many there were in a row."""
    has_checked: bool = False
    """It has met a model or an optimizer."""
    has_unrepaired: bool = False
    """It has had an incident that `recover` did not repair."""
    incidents: list[Incident] = field(default_factory=list)
    """In order. Of more than 100, the first and the last 50."""
    alerts: list[Incident] = field(default_factory=list)
    """Faults that show no NaN, in order. Each is listed once."""
    hits: list[Hit] = field(default_factory=list)
    """Watchpoint hits, in order. Of more than 2,000, the first and the last 1,000."""

    def add_incident(self, incident: Incident, *, is_repaired: bool) -> None:
        self.has_unrepaired |= not is_repaired
        _append(self.incidents, [incident], _MOST_INCIDENTS)


@dataclass(eq=False)
class Block:
    """One entry of a guard."""

    guard: GuardData
    checks_leftovers: bool
    """Until the block has seen training."""
    agreements: int = 0
    ranks: Ranks | None = None
    run: RunState | None = None
    """Those of its last agreement. Since then, this rank alone may have trained another model."""
    log: TensorLog | None = None


class Blocks(list[Block]):
    """The open blocks, the innermost last."""

    check_leftovers = False
    """One of them has yet to see training."""

    def note_change(self) -> None:
        self.check_leftovers = any(block.checks_leftovers for block in self)

    @property
    def model(self) -> nn.Module | None:
        for block in reversed(self):
            if block.guard.model is not None:
                return block.guard.model
        return None

    @property
    def folder(self) -> str:
        base = next(filter(None, (block.guard.base_folder for block in reversed(self))), "")
        return self[-1].guard.config.dump_dir or os.path.join(base, DEFAULT_FOLDER)

    @property
    def positions(self) -> Positions | None:
        """Of the innermost guard that a trainer drives."""
        told = (block.guard.positions for block in reversed(self))
        return next((positions for positions in told if positions.current), None)

    def bad_batches_before(self, position: Position) -> int:
        """How many came in a row just before this one. Without an index, since the last update."""
        last, count = self[-1].guard.last_bad_batch or (position, 0)
        if position.batch_index is not None:
            position = position._replace(batch_index=position.batch_index - 1)
        return count if position == last else 0

    def has_dropped(self, position: Position) -> bool:
        last = self[-1].guard.last_bad_batch
        return position.batch_index is not None and last is not None and last[0] == position

    def drop_batch(self, position: Position) -> int:
        """Returns how many that makes in a row."""
        count = self.bad_batches_before(position) + 1
        for guard in {block.guard for block in self}:
            guard.dropped_batches += 1
            guard.last_bad_batch = position, count
        return count

    def log(self) -> TensorLog | None:
        block, config = self[-1], self[-1].guard.config
        if block.log is None and (config.level >= 2 or config.strict):
            to_disk = config.dump_dir or (config.level >= 2 and config.max_dumps)
            block.log = TensorLog(config, self.folder if to_disk else None, own_rank())
        return block.log

    def use_run(self, run: RunState) -> None:
        for block in self:
            block.guard.run = run

    def note_agreement(self, ranks: Ranks, run: RunState) -> None:
        self[-1].agreements += 1
        self[-1].ranks, self[-1].run = ranks, run

    def note_training(self) -> None:
        for block in self:
            block.checks_leftovers = self.check_leftovers = False

    def add_incident(self, incident: Incident, *, is_repaired: bool) -> None:
        for guard in {block.guard for block in self}:
            guard.add_incident(incident, is_repaired=is_repaired)

    def add_alert(self, alert: Incident) -> None:
        for guard in {block.guard for block in self}:
            _append(guard.alerts, [alert], _MOST_INCIDENTS)

    def call_hooks(self, incident: Incident, *, keep_random: bool = True) -> None:
        """Hand the incident to each guard's loggers and `on_incident`, the innermost first."""
        guards = dict.fromkeys(block.guard for block in reversed(self))
        senders = [guard.send_to_loggers for guard in guards if guard.send_to_loggers is not None]
        hooks = [guard.on_incident for guard in guards if guard.on_incident is not None]
        announcing.call_hooks(incident, senders, hooks, keep_random)

    def add_hits(self, hits: list[Hit]) -> None:
        self[-1].guard.run.count_hits(sum(hit.not_evaluated is None for hit in hits))
        for guard in {block.guard for block in self}:
            _append(guard.hits, hits, _MOST_HITS)


def _append(kept: list[Item], new: list[Item], most: int) -> None:
    kept += new
    del kept[most // 2 : max(len(kept) - most // 2, 0)]
