"""Scans what an update wrote, counts the step, and releases it."""

import weakref

import torch
from torch import nn
from torch.optim import Optimizer

from amp_guard.cycle import investigation
from amp_guard.cycle.cycle import Cycle, LastUpdate, Limits
from amp_guard.cycle.gradients import parameters_of
from amp_guard.cycle.state_checks import UpdateCheck
from amp_guard.cycle.verdict import judge
from amp_guard.cycle.window import Window
from amp_guard.hooks.call_sites import Site
from amp_guard.replay.recording import RecordedCall


def finish_step(cycle: Cycle, optimizer: Optimizer | None, site: Site, *, had_state: bool) -> None:
    window, run = cycle.window, cycle.run
    parameters = cycle.trainable() if optimizer is None else parameters_of([optimizer])
    try:
        if cycle.covered:
            _check_update(cycle, optimizer, parameters, site, had_state)
    finally:
        if cycle.covered:
            _count(cycle, window)
        run.step += 1
        last = cycle.last_update
        if optimizer is not None and (last is None or last.optimizer() is optimizer):
            cycle.last_update = LastUpdate(weakref.ref(optimizer), window.incident, window.dropped)
        _release(cycle, window, parameters)


def _check_update(
    cycle: Cycle,
    optimizer: Optimizer | None,
    parameters: list[torch.Tensor],
    site: Site,
    had_state: bool,
) -> None:
    window, watcher = cycle.window, cycle.watcher
    if window.dropped:
        window.restore()
    if window.dropped or window.overflowed:
        return None if watcher is None else watcher.discard_update()
    if watcher is not None and window.watched is not None:
        watcher.after_update(cycle.run.step, *window.watched)
    check = UpdateCheck(cycle.run, optimizer, parameters, site, had_state=had_state)
    if cycle.logs_tensors:
        labels = check.labels()[len(parameters) :]
        names = [cycle.catalog().tensor(owner) + suffix for owner, suffix in labels]
        cycle.log("state", names, check.tensors[len(parameters) :])
    if not check.scan.ready:
        check.late = True
        cycle.late.append(check)
    elif cycle.ranks() is None:
        if watcher is not None or cycle.run.known or not check.scan.finite:
            judge(cycle, [check])
    elif harms := check.harms(cycle.run.step):
        # Now, while the gradients are there; the ranks hear of it at the next step.
        cycle.carried = investigation.investigate(cycle, harms)


def _count(cycle: Cycle, window: Window) -> None:
    run = cycle.run
    run.overflowed = window.overflowed
    run.skipped_steps += window.overflowed or window.dropped
    run.dropped_steps += window.dropped
    if not (window.dropped or window.overflowed or window.incident):
        run.dropped_in_a_row = 0
    if window.incident is None and not cycle.carried:
        run.latest, run.streak, run.ruined = None, 0, False
    run.history.append(window.record(run.step))
    if cycle.config.depth != "step" and window.probes.peaks:
        run.peaks.add(run.step, window.probes.peaks)
        run.largest_output = window.probes.largest


def _release(cycle: Cycle, window: Window, parameters: list[torch.Tensor]) -> None:
    tape = cycle.tape
    roots = {e.function for e in tape.entries if isinstance(e.function, nn.Module)}
    if len(roots) > 1:
        updated = set(map(id, parameters))
        stale = {root for root in roots if any(id(p) in updated for p in root.parameters())}

        def is_stale(entry: RecordedCall) -> bool:
            return entry.is_compiled_function or (entry.is_model and entry.function in stale)

        tape.end_step(is_stale)
    else:
        tape.end_step()
    tracer = cycle.instruments.tracer
    if tracer is not None:
        tracer.end_step()
    cycle.limits = Limits()
    cycle.open_window()
    if tape.entries:
        cycle.window.models, cycle.window.trained = dict(window.models), True
