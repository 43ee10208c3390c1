"""Runs a recorded step again, where that is safe and within a budget."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.float32.keep import keep_float32
from amp_guard.hooks import compat, model_tree, zero
from amp_guard.replay.calls import Reference, Slot
from amp_guard.replay.errors import NO_MEMORY, ReplayError, is_out_of_memory
from amp_guard.replay.player import Player
from amp_guard.replay.tracer import OpWatcher, ReplayTracer
from amp_guard.replay.variant import Replayed, ReplayInput, Variant, Wanted
from amp_guard.state import Irreversible, hidden_random_state, isolated, stopping_at_effects
from amp_guard.vocabulary.errors import OptionError

Gather = Callable[[Any], list[Any]]
"""Takes this rank's item, and returns every rank's."""


class OverBudget(ReplayError):
    """The replays, or their time, have been used up."""


class LastingEffect(ReplayError):
    """The step was about to do what cannot be undone, such as to write a file."""


class Budget:
    """Limits the replays of one search. Its clock starts when it is made."""

    def __init__(self, replays: float = math.inf, seconds: float = math.inf) -> None:
        self.spent = 0
        self._replays, self._seconds, self._began = replays, seconds, time.monotonic()

    def spend(self, replays: int) -> None:
        self.spent += replays
        if self.spent > self._replays or time.monotonic() - self._began > self._seconds:
            limit = f"{self._replays} replays or {self._seconds} s"
            raise OverBudget(f"the limit of {limit} was reached")


class StepRunner:
    """Runs one step again, as it was or with something changed, always inside `isolated`.

    `run` and `trace` raise `ReplayError` if there is an `obstacle` or the `budget` is spent.

    Args:
        source: The recorded step.
        healthy: The run may go on as if nothing had happened, so what cannot be put back is an
            obstacle. One that shows only as the step runs, such as a hook's write to a file,
            stops the first replay before it happens, and is the `obstacle` from then on.
        budget: By default there is no limit.
        gather: With it every rank must make a runner. A model that talks to other ranks can then
            be replayed, by all ranks at once.
    """

    def __init__(
        self,
        source: ReplayInput,
        *,
        healthy: bool,
        budget: Budget | None = None,
        gather: Gather | None = None,
    ) -> None:
        self.source, self.recording, self.models = source, source.recording, source.models
        self.budget, self._healthy = budget or Budget(), healthy
        self._watched: set[bool] = set()
        """Whether a replay with backward, and one without, have had no lasting effect."""
        self._used: list[object] = []
        """The user's functions and objects that those replays were seen to run."""
        self.obstacle = self._find_obstacle()
        """Why the step cannot be replayed, in words for the user."""
        self.with_all_ranks = model_tree.needs_all_ranks(self.models)
        """Every rank must make the same replays."""
        if gather is not None:
            needs, obstacles = zip(*gather((self.with_all_ranks, self.obstacle)), strict=True)
            if any(needs):
                self.with_all_ranks, self.obstacle = True, next(filter(None, obstacles), None)
        elif self.with_all_ranks:
            self.with_all_ranks, self.obstacle = False, "the model needs the other ranks to run"

    def run(
        self,
        variant: Variant,
        wanted: Sequence[Reference],
        *,
        inside: AbstractContextManager[Any] | None = None,
        watcher: OpWatcher | None = None,
    ) -> list[Tensor | None]:
        """Return the values of `wanted`, with None for an absent gradient. No op is scanned.

        The calls run inside `inside`, which may be a dispatch mode. A call that fails, or a lack
        of memory, is a `ReplayError`.
        """
        with within_memory(), self._played(variant, wanted, False, inside, watcher) as player:
            return player.values(wanted)

    def trace(
        self, variant: Variant, wanted: Sequence[Wanted] = (), watched: Sequence[Slot] = ()
    ) -> Replayed:
        """Scan every op, and return where each non-finite value of `wanted` was born."""
        with self._played(variant, [*wanted, *watched], True) as player:
            return player.findings(wanted, watched)

    def _find_obstacle(self) -> str | None:
        if zero.partitions_parameters(self.models):
            return "DeepSpeed ZeRO-3 keeps track of the order in which modules run"
        for tensor, version in (each for call in self.recording.models for each in call.inputs):
            changed = compat.version(tensor) != version and not tensor.requires_grad
            if changed and not self.recording.was_written(tensor):
                return "the model's input has been changed in place"
        return hidden_random_state(self.models) if self._healthy else None

    @contextlib.contextmanager
    def _played(
        self,
        variant: Variant,
        wanted: Sequence[Wanted],
        scans: bool,
        inside: AbstractContextManager[Any] | None = None,
        watcher: OpWatcher | None = None,
    ) -> Iterator[Player]:
        if self.obstacle is not None:
            raise ReplayError(self.obstacle)
        self.budget.spend(1)
        with contextlib.ExitStack() as stack:
            isolation = stack.enter_context(isolated(self.models, logs_writes=False))
            isolation.objects.add_used(self._used)
            for model, names in variant.float32_modules.items():
                stack.enter_context(keep_float32(model, names))
            for model in self.models if variant.dtype is torch.float32 else ():
                # A model that is never called itself, such as a LightningModule, by its children.
                with contextlib.suppress(OptionError):
                    stack.enter_context(keep_float32(model, ["", *model_tree.child_table(model)]))
            tracer = ReplayTracer(isolation, scans=scans, with_all_ranks=self.with_all_ranks)
            tracer.watcher = watcher
            player = Player(
                self.source, variant, tracer, stack, healthy=self._healthy or variant.mutes_hooks
            )
            try:
                with contextlib.ExitStack() as playing:
                    playing.enter_context(tracer)
                    playing.enter_context(inside or contextlib.nullcontext())
                    unproven = self._healthy and variant.backward not in self._watched
                    if unproven or variant.mutes_hooks:
                        watch_again = playing.enter_context(stopping_at_effects(isolation))
                        if variant.mutes_hooks:
                            _mute_hooks(player.modules, watch_again)
                    player.play(wanted)
            except Irreversible as effect:
                self.obstacle = str(effect)
                raise LastingEffect(self.obstacle) from None
            if not variant.mutes_hooks:
                self._watched.add(variant.backward)
            self._used = isolation.objects.used
            yield player


def _mute_hooks(modules: set[nn.Module], watch_again: Callable[[], None]) -> None:
    """Wrap the forward hooks, until `isolated` puts their tables back."""

    def muted(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                return hook(*args)
            except Irreversible:
                return watch_again()

        return call

    tables = (vars(m).get(k, {}) for m in modules for k in ("_forward_pre_hooks", "_forward_hooks"))
    for table in (*tables, *compat.global_module_hooks()[:2]):
        table.update({key: muted(hook) for key, hook in table.items()})


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turn a lack of memory into a `ReplayError`. Inference mode is off inside."""
    try:
        with torch.inference_mode(False):
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise ReplayError(NO_MEMORY) from None
        raise
