"""Looks at what models and their modules return."""

import sys
from functools import partial
from typing import Any

from torch import nn

from amp_guard import measure
from amp_guard.checks.detectors import FLOATING, OutputCheck, floating
from amp_guard.core.context import Context
from amp_guard.core.judge import Judge
from amp_guard.core.registry import Record
from amp_guard.hooks import compat, model_tree, parallel
from amp_guard.replay.calls import RecordedCall
from amp_guard.trace.nested import tensors_in


def after_model(
    context: Context, judge: Judge, call: RecordedCall, record: Record | None, result: Any, ok: bool
) -> None:
    """`record` is None for a compiled function that is not known to call a model."""
    if record is not None and record.call_state.is_watching:
        record.call_state.end_watch(call.random)
    if call.dropped:
        return
    step, with_grad = context.step, call.modes.grad
    outputs = step.recording.finish(call, result)
    if record is None or not ok or (module := record.inner()) is None:
        return
    if len(outputs) != 1 or outputs[0].dtype not in FLOATING:
        outputs = floating(outputs)
    if with_grad and parallel.PIPELINING in sys.modules and parallel.running_stage():
        step.recording.note_edges(outputs)
    for tensor, version in call.inputs:
        if is_written := compat.version(tensor) != version:
            record.writes_its_input, call.written = True, (*call.written, tensor)
        if not with_grad and id(tensor) in map(id, outputs[is_written:]):
            # Labels with gaps, or a cache with unused slots, handed on beside the result.
            outputs = [output for output in outputs if output is not tensor]
    if context.probing:
        probe(context, module, outputs, True)
    elif context.observers is not None:
        context.observers.show_outputs(step, module, outputs)
    if not outputs or (with_grad and context.probing) or step.probes.note_at_once(module, outputs):
        return
    if with_grad:
        return step.probes.note(module, measure.scan_peaks(outputs))
    check = OutputCheck(outputs, step.recording, call.site, module)
    check.keep_evidence(outputs, traced=context.tracer is not None)
    step.probes.note(module, check.scan)
    judge.add_outputs(check)


def probe(context: Context, module: nn.Module, result: Any, ok: bool) -> None:
    if not ok or compat.is_capturing():
        return
    step, observers, outputs = context.step, context.observers, floating(tensors_in(result))
    on_gradient = None
    if observers is not None and observers.logs_tensors:
        on_gradient = partial(observers.show_output_gradient, step)
    for tensor in outputs:
        step.probes.probe(module, tensor, on_gradient)
    if observers is not None and model_tree.unwrap(module) is module:
        observers.show_outputs(step, module, outputs)
