"""Wires a thread's cycle to torch, from its first block's entry to its last one's exit."""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import Any

from amp_guard.cycle import aftermath, before_update, block_end, by_hand, tidying
from amp_guard.cycle.backward import Backward
from amp_guard.cycle.cycle import Block, Cycle
from amp_guard.cycle.each_op import EachOp
from amp_guard.cycle.forward import Forward
from amp_guard.cycle.instruments import Instruments
from amp_guard.cycle.run import run_of
from amp_guard.cycle.updates import Updates
from amp_guard.hooks import patches
from amp_guard.hooks.patches import Finish
from amp_guard.replay.recorder import Recorder


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


class Listener:
    def __init__(self, first: Block) -> None:
        cycle = self.cycle = Cycle(first)
        cycle.instruments = Instruments(Recorder(cycle.tape, self))
        cycle.on_op = EachOp(cycle)
        self.updates = updates = Updates(cycle)
        forward, backward = Forward(cycle, updates), Backward(cycle, updates)

        shield = cycle.instruments.shield
        self.module_call = shield(forward.module_call)
        self.compiled_call = shield(forward.compiled_call)
        self.check_outputs = shield(forward.check_outputs)
        self.backward = shield(backward.backward)
        self.scale, self.unscale = shield(backward.scale), shield(backward.unscale)
        self.before_gradient_write = shield(backward.before_gradient_write)
        self.before_parameter_write = shield(partial(by_hand.before_parameter_write, cycle))
        self.before_strict_norm = shield(partial(before_update.before_strict_norm, cycle))
        self.scaler_step = shield(updates.scaler_step)
        self.step_begins, self.step_ends = shield(updates.step_begins), shield(updates.step_ends)
        self.refresh, self.settle = shield(self._refresh), shield(self._settle)
        self.load, self.zero_grad = shield(self._load), shield(self._zero_grad)
        self._resume = shield(self._record_again)
        self.annotate = shield(partial(aftermath.annotate, cycle))
        self._tidy = shield(partial(tidying.tidy, cycle))
        self.judge_last_update = shield(partial(block_end.judge_last_update, cycle))

    def tape_grew(self) -> None:
        if tidying.is_due(self.cycle):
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
        self.updates.is_running()
        block_end.settle(self.cycle)


def enter(block: Block) -> Listener:
    listener = _thread.listener
    if listener is None:
        listener = _thread.listener = Listener(block)
        patches.attach(listener)
    else:
        listener.cycle.blocks.append(block)
    listener.refresh()
    return listener


def leave(listener: Listener, block: Block, error: BaseException | None) -> None:
    cycle = listener.cycle
    try:
        if error is not None:
            # Nothing is judged after the user's own error: ours would hide it.
            listener.annotate(error)
        elif block is cycle.block:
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
        listener.updates.abandon()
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
