"""The state of one guarded thread, which its nested guards share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.cycle.gradients import parameters_of
from amp_guard.cycle.instruments import Instruments
from amp_guard.cycle.lines import Lines
from amp_guard.cycle.ranks import Ranks, own_rank
from amp_guard.cycle.run import Run, run_of, runs
from amp_guard.cycle.state_checks import UpdateCheck
from amp_guard.cycle.window import Window
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks import compat
from amp_guard.measure import Scan
from amp_guard.replay.recording import Recording
from amp_guard.trace.tracer import Observer, Tracer
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Hit, Incident
from amp_guard.watch import Watcher

DEFAULT_FOLDER = "amp_guard_dumps"

_hidden_models: weakref.WeakKeyDictionary[Any, weakref.WeakSet[nn.Module]] = (
    weakref.WeakKeyDictionary()
)


class Holder(Protocol):
    """A guard, as the cycle sees it."""

    config: GuardConfig
    model: nn.Module | None
    optimizers: list[Optimizer]
    base_folder: str | None
    run: Run

    def take_incident(self, incident: Incident) -> None: ...
    def take_hits(self, hits: list[Hit]) -> None: ...


@dataclass(eq=False)
class Block:
    """One entry of a guard."""

    guard: Holder
    judges_leftovers: bool
    trained: bool = False
    agreements: int = 0
    lines: Lines | None = None


class LastUpdate(NamedTuple):
    """Kept until a backward follows it: another optimizer may step on the same gradients."""

    optimizer: weakref.ref[Optimizer]
    incident: Incident | None
    dropped: bool


@dataclass
class Limits:
    """When the tape is next tidied."""

    entries: int = 2000
    held_bytes: int = 2**26
    calls_left: int = 4
    idle_calls: int = 0


class Cycle:
    """The innermost guard's options hold, and every guard hears of what is found."""

    instruments: Instruments
    on_op: Observer

    def __init__(self, first: Block) -> None:
        self.blocks = [first]
        self.config = first.guard.config
        self.run = first.guard.run
        self.tape = Recording()
        self.window = Window()
        self.limits = Limits()
        self.last_update: LastUpdate | None = None
        self.covered = True
        self.inside_root = False
        self.watcher: Watcher | None = None
        self.tracer: Tracer | None = None
        self.late: list[UpdateCheck] = []
        """Of the last update. Read with the next step's numbers."""
        self.carried: Diagnosis | None = None
        """Found after the last update, and waiting for the other ranks."""
        self.ddp: weakref.ref[nn.Module] | None = None
        self._catalog: tuple[list[nn.Module], NameIndex] | None = None

    @property
    def block(self) -> Block:
        return self.blocks[-1]

    @property
    def model(self) -> nn.Module | None:
        return next(
            (b.guard.model for b in reversed(self.blocks) if b.guard.model is not None), None
        )

    @property
    def folder(self) -> str:
        bases = (block.guard.base_folder for block in reversed(self.blocks))
        return self.config.dump_dir or os.path.join(next(filter(None, bases), ""), DEFAULT_FOLDER)

    def refresh(self) -> None:
        """The options, the run or its step have changed."""
        config = self.config = self.block.guard.config
        for block in self.blocks:
            block.guard.run = self.run
        self.covered = self.instruments.recorder.active = config.covers(self.run.step)
        self.watcher = self.run.watcher(tuple(config.watch)) if config.watch else None
        live = config.depth == "op" or self.run.step < self.run.trace_until
        self.tracer = tracer = self.instruments.trace(live and self.covered)
        if tracer is not None:
            tracer.observe_finite = config.level >= 2 and config.depth == "op"
            tracer.observer = self.on_op if config.strict or tracer.observe_finite else None
            tracer.may_defer = not config.strict

    def adopt(self, owner: nn.Module | Optimizer, *, trained: bool) -> None:
        """Models that are trained in one step share a run. Any other borrows the present one."""
        given, window, own = self.model, self.window, runs.get(owner)
        if given is not None:
            run = run_of(given)
        elif window.trained:
            older = trained and own is not None and own.birth < self.run.birth
            run = own if own is not None and older else self.run
        elif own is not None:
            run = own
        else:
            run = Run() if trained and self.run.claimed else self.run
        if trained or (own is None and not run.claimed):
            runs[owner] = run
        run.claimed |= trained
        if window.trained and run is not self.run:
            for model in filter(self.run.models.__contains__, window.models):
                runs[model], run.models[model] = run, None
        if isinstance(owner, nn.Module):
            window.models[owner] = None
            if trained:
                run.models[owner] = None
        window.trained |= trained
        if run is not self.run:
            self.run = run
            self.refresh()

    def open_window(self) -> None:
        self.window.probes.unhook()
        self.window = Window()
        self.refresh()

    def close(self) -> None:
        """Let go of the model and the batch now: this object waits for the garbage collector."""
        self.tape.keep([])
        self.window, self.late, self.carried, self._catalog = Window(), [], None, None
        self.blocks = []

    def models_behind(self, compiled: Any) -> list[nn.Module]:
        return list(_hidden_models.get(compiled, ())) if isinstance(compiled, FunctionType) else []

    def note_hidden(self, model: nn.Module) -> None:
        """This step's compiled functions have called `model`, and will again."""
        for entry in self.tape.entries:
            if entry.is_model and isinstance(entry.function, FunctionType):
                _hidden_models.setdefault(entry.function, weakref.WeakSet()).add(model)

    def waits_for_update(self) -> bool:
        """Whether harm is left for the update to judge, which can drop the step or agree on it."""
        return self.config.skip_bad_steps > 0 or self.ranks() is not None

    def ranks(self) -> Ranks | None:
        if not self.config.sync_ranks:
            return None
        ddp: Any = self.ddp and self.ddp()
        if ddp is not None and compat.is_joining(ddp):
            warn_once(
                "under join(), a collective would deadlock once a rank runs out of data, "
                "so each rank is guarded on its own."
            )
            return None
        return Ranks.of(None if ddp is None else ddp.process_group, self._weights)

    def _weights(self) -> Iterator[torch.Tensor]:
        for model in (*self.window.models, *self.run.models):
            yield from model.parameters()
        yield from parameters_of(self.run.optimizers)

    def catalog(self, *, fresh: bool = False) -> NameIndex:
        models = list({**self.run.models, **self.window.models})
        if fresh:
            return NameIndex(self.model, models)
        if self._catalog is None or self._catalog[0] != models:
            self._catalog = models, NameIndex(self.model, models)
            if self.watcher is not None:
                self.watcher.expect("outputs", self._catalog[1].modules.values())
        return self._catalog[1]

    def lines(self) -> Lines | None:
        config, block = self.config, self.block
        if block.lines is None and (config.level >= 2 or config.strict):
            to_disk = config.dump_dir or (config.level >= 2 and config.max_dumps)
            block.lines = Lines(config, self.folder if to_disk else None, own_rank())
        return block.lines

    def is_shown(self, target: str) -> bool:
        """Whether a watchpoint or the log wants to see this target's tensors at this step."""
        watched = self.watcher is not None and self.watcher.wants(target, self.run.step)
        return watched or self.logs_tensors

    @property
    def logs_tensors(self) -> bool:
        """At op depth the tracer logs each op's output in their place."""
        return self.config.level >= 2 and self.config.depth != "op"

    def show(
        self,
        target: str,
        names: Sequence[str],
        tensors: Sequence[torch.Tensor],
        stats: Scan | None = None,
        scale: torch.Tensor | None = None,
    ) -> None:
        if self.watcher is not None and self.watcher.wants(target, self.run.step):
            self.watcher.observe(target, self.run.step, names, tensors, stats, scale)
        self.log(target, names, tensors, stats)

    def log(
        self,
        kind: str,
        names: Sequence[str],
        tensors: Sequence[torch.Tensor],
        stats: Scan | None = None,
    ) -> None:
        if self.logs_tensors and (lines := self.lines()):
            lines.note(
                kind, names, tensors, measure.scan_stats(tensors) if stats is None else stats
            )

    def names(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        return list(map(self.catalog().tensor, tensors))

    def trainable(self) -> list[torch.Tensor]:
        """Every parameter that the step may have given a gradient, with no optimizer to ask."""
        given = (optimizer for block in self.blocks for optimizer in block.guard.optimizers)
        found = [*self.window.parameters(), *parameters_of([*given, *self.run.optimizers])]
        if not found:
            held = (tensor for entry in self.tape.entries for tensor, _ in entry.versions)
            made = (tensor for tensor, _ in self.tape.alive())
            found = [tensor for tensor in (*held, *made) if tensor.is_leaf]
        return list({id(tensor): tensor for tensor in found if tensor.requires_grad}.values())

    def seal(self, parameters: Sequence[torch.Tensor], *, scaled: bool) -> None:
        scale = self.window.scale if scaled else None
        seal = self.window.gradients.seal(parameters, scaled=scale is not None)
        if seal is not None and self.is_shown("grads"):
            gradients = [p.grad for p in seal.parameters if p.grad is not None]
            self.show("grads", self.names(seal.parameters), gradients, seal.scan, scale)
