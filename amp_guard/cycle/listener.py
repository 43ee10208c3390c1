"""Wires a thread's cycle to torch, from its first block's entry to its last one's exit."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

import torch

from amp_guard.cycle.backward import Backward
from amp_guard.cycle.checks import Check, LeftoverCheck
from amp_guard.cycle.cycle import Block, Cycle
from amp_guard.cycle.each_op import EachOp
from amp_guard.cycle.forward import Forward
from amp_guard.cycle.instruments import Instruments
from amp_guard.cycle.run import run_of
from amp_guard.cycle.tidying import Tidier
from amp_guard.cycle.updates import Updates
from amp_guard.cycle.verdict import judge
from amp_guard.trace import internals, patches, sites
from amp_guard.trace.patches import Finish
from amp_guard.trace.recorder import Recorder


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


class Listener:
    def __init__(self, first: Block) -> None:
        cycle = self.cycle = Cycle(first)
        cycle.instruments = Instruments(Recorder(cycle.tape, self))
        cycle.on_op = EachOp(cycle)
        self._tidier = Tidier(cycle)
        self._updates = updates = Updates(cycle, self._tidier)
        forward, backward = Forward(cycle, updates, self._tidier), Backward(cycle, updates)

        shield = cycle.instruments.shield
        self.module_call = shield(forward.module_call)
        self.compiled_call = shield(forward.compiled_call)
        self.check_outputs = shield(forward.check_outputs)
        self.backward = shield(backward.backward)
        self.scale, self.unscale = shield(backward.scale), shield(backward.unscale)
        self.before_gradient_write = shield(backward.before_gradient_write)
        self.before_parameter_write = shield(updates.before_parameter_write)
        self.before_strict_norm = shield(updates.before_strict_norm)
        self.scaler_step = shield(updates.scaler_step)
        self.step_begins, self.step_ends = shield(updates.step_begins), shield(updates.step_ends)
        self.refresh, self.settle = shield(self._refresh), shield(self._settle)
        self.load, self.zero_grad = shield(self._load), shield(self._zero_grad)
        self._resume = shield(self._record_again)
        self._tidy = shield(self._tidier.tidy)

    def tape_grew(self) -> None:
        if self._tidier.is_due():
            self._tidy()

    def _load(self, iterator: Any, args: Any, kwargs: Any) -> Finish:
        """A DataLoader's batch is the step's input: how it was made is not recorded."""
        self.cycle.instruments.lift()
        return self._resume

    def _zero_grad(self, owner: Any, args: Any, kwargs: Any) -> Finish:
        """It touches every parameter several times, which is slow under the recorder."""
        self.cycle.window.zeroed = self.cycle.window.backwards > 0
        self.cycle.instruments.lift()
        return self._resume

    def _record_again(self, result: Any, ok: bool) -> None:
        self.cycle.instruments.lower()

    def _refresh(self) -> None:
        cycle = self.cycle
        cycle.instruments.rebase()
        if cycle.model is not None:
            cycle.run = run_of(cycle.model)
        cycle.refresh()

    def _settle(self) -> None:
        """Judge what no later step will."""
        cycle, block = self.cycle, self.cycle.block
        self._updates.is_running()
        self._updates.catch_up()
        window = cycle.window
        ranks = cycle.ranks() if block.agreements else None
        # Replicas come to the same verdict on an update, and a guard a step must stay cheap.
        if block.agreements == 1 and not any(map(internals.is_sharded, cycle.trainable())):
            ranks = None
        outermost = len(cycle.blocks) == 1
        if outermost and window.backwards and cycle.covered and not window.abandoned:
            self._updates.judge_without_optimizer(ranks=ranks, may_drop=True)
            return self._drop_unfinished()
        checks: list[Check] = window.state_checks(cycle.run, sites.here())
        if (
            block.judges_leftovers
            and not block.trained
            and cycle.covered
            and not cycle.config.strict
        ):
            tracer = cycle.tracer
            if tracer is not None:
                tracer.resolve()
            checks.append(
                LeftoverCheck(cycle.tape, tracer.ledger if tracer else None, sites.here())
            )
        judge(cycle, checks, ranks=ranks, may_drop=bool(window.backwards))
        if outermost:
            self._drop_unfinished()

    def _drop_unfinished(self) -> None:
        """The update lies beyond the block, and maybe beyond any: leave it nothing to apply."""
        cycle, window, run = self.cycle, self.cycle.window, self.cycle.run
        if not window.dropped:
            if window.backwards and not run.optimizers:
                run.dropped_in_a_row = 0
            for model, (holdings, _) in window.holdings.items():
                if window.backwards and cycle.config.skip_bad_steps:
                    holdings.keep_while_accumulating(model)
            return
        window.restore()
        run.dropping = True
        for parameter in cycle.trainable():
            if window.scale is None:
                parameter.grad = None
            elif parameter.grad is not None and parameter.grad.layout is torch.strided:
                # A scaler refuses to step without gradients, and skips a step with these.
                parameter.grad.detach().fill_(math.inf)


def enter(block: Block) -> Listener:
    listener = _thread.listener
    if listener is None:
        listener = _thread.listener = Listener(block)
        patches.attach(listener)
    else:
        listener.cycle.blocks.append(block)
    listener.refresh()
    return listener


def leave(listener: Listener, block: Block, *, settle: bool) -> None:
    cycle = listener.cycle
    try:
        if settle and block is cycle.block:
            listener.settle()
    finally:
        if block.lines is not None:
            block.lines.close()
        if len(cycle.blocks) > 1:
            cycle.blocks.remove(block)
            listener.refresh()
        else:
            _detach(listener)


def _detach(listener: Listener) -> None:
    cycle = listener.cycle
    try:
        listener._updates.abandon()
        cycle.window.probes.unhook()
    finally:
        _thread.listener = None
        cycle.instruments.close()
        patches.detach()
        cycle.close()


def _go_deaf() -> None:
    """A forked DataLoader worker inherits the guard, and has no use for it."""
    if (listener := _thread.listener) is not None:
        _thread.listener = patches.thread.listener = None
        patches.thread.unobserved = True
        listener.cycle.instruments.recorder.active = False


os.register_at_fork(after_in_child=_go_deaf)
