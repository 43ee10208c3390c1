"""Follows one guarded thread through its steps."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.core import actions, discovery, readback
from amp_guard.core.actions import Context
from amp_guard.core.blocks import Block, Blocks, GuardData
from amp_guard.core.detectors import (
    FLOATING,
    Check,
    HeldFailure,
    LeftoverCheck,
    OutputCheck,
    WrittenCheck,
    floating,
)
from amp_guard.core.diagnosis import diagnose, failure_behind
from amp_guard.core.distributed import Ranks, has_peers
from amp_guard.core.gradients import GradientCheck, Gradients, GradScan, Scaling
from amp_guard.core.judge import Point, judge, resolve
from amp_guard.core.observers import Observers
from amp_guard.core.optimizer_plan import UpdateCheck, parameters_of
from amp_guard.core.phase import REPORTED, REPORTED_IF_PROBING, TRANSITIONS, Phase
from amp_guard.core.registry import Record, record_of, run_of
from amp_guard.core.run_state import RunState
from amp_guard.core.step import LastUpdate, Outcome, Step
from amp_guard.core.strict import OpDetector
from amp_guard.core.update import Update, check_by_hand, spoil_gradients
from amp_guard.diagnose.failure import Failure
from amp_guard.hooks import call_sites, compat, model_tree, patches
from amp_guard.hooks.hiding import hide_from_dynamo, uncompiled
from amp_guard.hooks.modes import ModeStack
from amp_guard.hooks.patches import Arguments, Event, thread
from amp_guard.replay.recorder import Recorder
from amp_guard.replay.recording import RecordedCall, Recording
from amp_guard.trace.events import OpEvent, Taint
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.tracer import Tracer
from amp_guard.vocabulary.errors import NumericsError, RankError
from amp_guard.vocabulary.notices import own_failure, warn_once

Method = TypeVar("Method", bound=Callable[..., Any])
Finish = Callable[[Any, bool], None]
"""Called with a wrapped function's result, and whether it returned at all."""

Token = tuple[Finish | None, Phase | None, int | None]
"""What to call when a wrapped function ends, the phase to go back to, and the recorder's place."""

_MOST_UNREAD_OUTPUTS = 6
_MODULE, _OPTIMIZER_STEP = Event.MODULE, Event.OPTIMIZER_STEP
_IDLE, _UPDATING, _DROPPED = Phase.IDLE, Phase.UPDATING, Outcome.DROPPED
_CLEARS = ("zero_", "_foreach_zero_")


def _shielded(method: Method) -> Method:
    """`method` is not recorded, traced or compiled, and raises only what the user is due."""

    @functools.wraps(method)
    def shielded(self: Monitor, *args: Any) -> Any:
        modes = self._modes
        above = modes.pause()
        outer, self.is_busy = self.is_busy, True
        try:
            return method(self, *args)
        except Exception as error:
            if _is_for_the_user(error):
                raise
            return None
        finally:
            self.is_busy = outer
            modes.resume(above)

    hide_from_dynamo(shielded.__code__, callees=True)  # type: ignore[attr-defined]
    return shielded  # type: ignore[return-value]


def _is_for_the_user(error: Exception) -> bool:
    """Any other is the guard's own failure, which is said once and ends nothing."""
    if isinstance(error, NumericsError | RankError):
        # The frames that it has come through are ours, and hold the step's tensors.
        error.__traceback__ = None
        return True
    own_failure("a check failed, and was left out", error)
    return False


def _say_what_is_captured() -> None:
    if measure.capturing():
        warn_once("what is captured in a CUDA graph is not checked.")
    elif compat.in_functorch():
        warn_once("code inside torch.func transforms is not recorded, so it is not replayed.")


class Monitor:
    """Owns a thread's blocks, phase, current step and pending checks, from its first block's entry
    to its last one's exit. It only routes events: nothing that it calls is handed the monitor."""

    def __init__(self, first: GuardData) -> None:
        self.blocks = Blocks()
        self.is_busy = False
        self._config, self._run = first.config, first.run
        self._recording = Recording()
        self._step = Step(self._recording)
        self._pending: list[Check] = []
        self._update: Update | None = None
        self._redirecting: nn.Module | None = None
        """The wrapper through which Lightning is running a `training_step`."""
        self._reduced: dict[int, Any] = {}
        self._observers: Observers | None = None
        self._op_detector = OpDetector()
        self._covered = self._probing = False
        self._recorder = Recorder(self._recording, self)
        self._modes = ModeStack(self._recorder, partial(Tracer, self._mutes_tracer))
        self._phase, self._reported = _IDLE, REPORTED
        patches.attach(self)

    # Blocks

    def enter(self, block: Block) -> None:
        self.blocks.append(block)
        self.reconfigure()

    def exit(self, block: Block, error: BaseException | None) -> None:
        try:
            if error is not None:
                # Nothing is judged after the user's own error: ours would hide it.
                self._annotate(error)
            elif block is self.blocks[-1]:
                self._end_block()
        finally:
            self.blocks.remove(block)
            try:
                if block.log is not None:
                    block.log.close()
            finally:
                self.reconfigure() if self.blocks else self._close()

    def _close(self) -> None:
        try:
            if self._update is not None:
                self._update.put_back_gradients()
            self._step.probes.unhook()
            for optimizer in self._run.optimizers:
                record_of(optimizer).optimizer_plan.note_exit(optimizer)
        finally:
            self._recorder.active = False
            self._modes.close()
            patches.detach()
            # Let go of the model and the batch now: this object waits for the garbage collector.
            self._recording.clear()
            self._step, self._pending, self._op_detector = Step(self._recording), [], OpDetector()
            self._update = self._observers = self._redirecting = None

    @_shielded
    def reconfigure(self) -> None:
        """The options or the step's number have changed."""
        self._modes.rebase()
        given = self.blocks.model
        self._config = self.blocks[-1].guard.config
        self._use_run(self._run if given is None else run_of(given))

    def _use_run(self, run: RunState) -> None:
        config, self._run = self._config, run
        for block in self.blocks:
            block.guard.run = run
        log = self.blocks.log()
        wanted = config.watch or log is not None
        if not (wanted and self._observers and self._observers.serves(config, run, log)):
            self._observers = Observers(config, run, self.blocks.model, log) if wanted else None
        self._follow_step_number()

    def _follow_step_number(self) -> None:
        config, run = self._config, self._run
        self._covered = self._recorder.active = covered = config.covers(run.step)
        self._probing = covered and config.probes_modules
        self._reported = REPORTED_IF_PROBING if self._probing else REPORTED
        thread.reported = self._reported[self._phase]
        self._modes.set_tracing(covered and (config.depth == "op" or run.step < run.trace_until))
        if (tracer := self._modes.tracer) is not None:
            tracer.observe_finite = config.level >= 2 and config.depth == "op"
            tracer.observer = self._on_op if config.strict or tracer.observe_finite else None
            tracer.may_defer = not config.strict

    def _mutes_tracer(self) -> bool:
        return self.is_busy or not self._recorder.active

    def _adopt(self, owner: nn.Module | Optimizer, record: Record, *, trained: bool) -> None:
        run = discovery.adopt(
            owner, record, self._run, self._step, self.blocks.model, trained=trained
        )
        if run is not self._run:
            self._use_run(run)

    @_shielded
    def _end_block(self) -> None:
        self._end_update_that_raised()
        self._count_update_by_hand()
        step, block = self._step, self.blocks[-1]
        if step.backwards and len(self.blocks) > 1:
            # The outer block will see the update, or judge in its place.
            return None if self._waits_for_update() else self._sync(Point.FLUSH)
        if step.backwards and self._covered:
            parameters = self._trainable()
            ranks = self._ranks(parameters)
            self._sync_gradients(Point.BEFORE_UPDATE, [] if step.abandoned else parameters, ranks)
            return self._leave_step_open(parameters)
        checks = step.state_checks(self._run, site := call_sites.here())
        if block.checks_leftovers and self._covered and not self._config.strict:
            if (tracer := self._modes.tracer) is not None:
                tracer.resolve()
            recording, provenance = self._recording, tracer.provenance if tracer else None
            checks += filter(
                None, [LeftoverCheck.of(recording, recording.alive(), provenance, site)]
            )
        # Replicas come to the same verdict on an update, so a guard for each step need not ask twice.
        asks = block.agreements > 1 or (
            block.agreements and model_tree.needs_all_ranks(self._run.models)
        )
        if asks and has_peers():
            self._flush(block.ranks)
        self._sync(Point.FLUSH, checks)

    def _leave_step_open(self, parameters: list[Tensor]) -> None:
        """The block ends between a backward and its update."""
        step, run = self._step, self._run
        if step.dropped:
            step.restore()
            run.drop_next_update = not step.abandoned
            spoil_gradients(
                parameters if run.drop_next_update else [], scaled=step.scale is not None
            )
            return
        if not run.optimizers:
            run.dropped_in_a_row = 0
        if self._config.skip_bad_steps:
            for model, plan in step.plans.items():
                plan.snapshot.keep_while_accumulating(model)

    @_shielded
    def _annotate(self, error: BaseException) -> None:
        context = self._context()
        if self._covered and (failure := failure_behind(error, context)):
            tracer = self._modes.tracer
            if diagnosis := diagnose([failure], context, tracer.provenance if tracer else None):
                actions.annotate(error, diagnosis, context)

    # Events

    # These two run for every event, so they do in line what `_shielded` does. The recorder's
    # pause lasts from `begin` to `end`.

    @uncompiled
    def begin(self, event: Event, function: Any, args: Any, kwargs: Any) -> Token | None:
        if self._update is not None:
            self._end_update_that_raised()
        outer = self._phase
        phase = TRANSITIONS[outer].get(event)
        above, token, self.is_busy = self._modes.pause(), None, True
        try:
            if event is _MODULE:
                record = record_of(function) if phase else None
                if record is None or not (record.is_model or record.find_model(function)):
                    return (
                        (finish, None, None)
                        if (finish := self._on_inner_module(function))
                        else None
                    )
                if record.may_redirect and model_tree.is_redirected(function):
                    return self._on_redirecting_wrapper(function), None, None
            elif phase is None:
                return None
            if compat.is_capturing():
                _say_what_is_captured()
                return None
            handler = _HANDLERS[event]
            token = handler and handler(self, function, args, kwargs), outer, above
            self._phase, thread.reported = phase, self._reported[phase]  # type: ignore[assignment,index]
            return token
        except Exception as error:
            if _is_for_the_user(error):
                raise
            return None
        finally:
            self.is_busy = False
            if token is None:
                self._modes.resume(above)

    @uncompiled
    def end(self, token: Token, result: Any, ok: bool) -> None:
        finish, outer, above = token
        try:
            if self._update is not None:
                self._end_update_that_raised()
        finally:
            if outer is None:
                above = self._modes.pause()
            elif self.blocks:
                self._phase, thread.reported = outer, self._reported[outer]
            try:
                if finish is not None and self.blocks:
                    self.is_busy = True
                    finish(result, ok)
            except Exception as error:
                if _is_for_the_user(error):
                    raise
            finally:
                self.is_busy = False
                self._modes.resume(above)

    # Forward

    def _on_root(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        """A model, or a compiled function, is one recorded call: a replay runs it eagerly."""
        is_module, with_grad = isinstance(function, nn.Module), torch.is_grad_enabled()
        if not with_grad and self._recorder.note_custom_function():
            return None
        if self._step.backwards:
            self._count_update_by_hand()
        if self._recording.models_before_trim <= 0 or self._recording.needs_trim:
            self._trim()
        step, record = self._step, None
        roots = [function] if is_module else discovery.models_behind(function)
        for root in roots:
            record = record_of(root)
            if (model := record.model()) is None:
                record.find_model(root)
                model = root if (found := record.model()) is None else found
            trained = with_grad and model_tree.has_parameters(root, True)
            if step.models.get(model, -1) < trained:
                self._note_model(model, trained)
            if model not in step.plans and self._covered and (with_grad or root.training):
                self._pending[:0] = step.hold(model, self._config.skip_bad_steps > 0)
            if with_grad and compat.has_process_group():
                record_of(model).note_wrappers(self._redirecting or root)
        if not self._covered:
            return None
        call = step.record_model(function, roots, args, kwargs)
        if record is not None and record.writes_its_input:
            for tensor, _ in call.inputs:
                self._recording.save(call, tensor)
        first = self._probing and self._modes.tracer is None and not self._run.history
        if first and (call.is_compiled_function or model_tree.is_compiled(roots[0])):
            warn_once("module outputs inside compiled code are not looked at.")
        return partial(self._after_root, call, record)

    def _note_model(self, model: nn.Module, trained: bool) -> None:
        step, record = self._step, record_of(model)
        if record.run is self._run and (record.trains_in is self._run or not trained):
            step.models[model], step.trained = trained, step.trained or trained
        else:
            self._adopt(model, record, trained=trained)

    def _after_root(self, call: RecordedCall, record: Record | None, result: Any, ok: bool) -> None:
        if call.dropped:
            return
        step, outputs = self._step, self._recording.finish(call, result)
        if record is None or not ok or (module := record.inner()) is None:
            return
        if len(outputs) != 1 or outputs[0].dtype not in FLOATING:
            outputs = floating(outputs)
        with_grad = call.modes.grad
        for tensor, version in call.inputs:
            if compat.version(tensor) != version:
                record.writes_its_input = True
            elif not with_grad and id(tensor) in map(id, outputs):
                # Labels with gaps, handed on as they came, would cost a replay for each batch.
                outputs = [output for output in outputs if output is not tensor]
        if self._probing:
            self._probe(module, outputs, True)
        elif self._observers is not None:
            self._observers.show_outputs(step, module, outputs)
        if not outputs or (with_grad and self._probing):
            return
        if step.probes.note_at_once(module, outputs):
            return
        if with_grad:
            step.probes.note(module, measure.scan_peaks(outputs))
        else:
            check = OutputCheck(outputs, self._recording, call.site)
            step.probes.note(module, check.scan)
            self._queue_outputs(check)

    def _on_inner_module(self, module: nn.Module) -> Finish | None:
        """One inside a model, or one with no parameters."""
        phase = self._phase
        looks = phase is Phase.FORWARD or (self._step.models and phase is not _UPDATING)
        return partial(self._probe, module) if self._probing and looks else None

    def _on_redirecting_wrapper(self, wrapper: nn.Module) -> Finish:
        outer, self._redirecting = self._redirecting, self._redirecting or wrapper
        return lambda result, ok: setattr(self, "_redirecting", outer)

    def _probe(self, module: nn.Module, result: Any, ok: bool) -> None:
        if not ok or compat.in_functorch() or measure.capturing():
            return
        step, observers, outputs = self._step, self._observers, floating(tensors_in(result))
        logs = observers is not None and observers.logs_tensors
        on_gradient = partial(observers.show_output_gradient, step) if observers and logs else None
        for tensor in outputs:
            step.probes.probe(module, tensor, on_gradient)
        if observers is not None and model_tree.unwrap(module) is module:
            observers.show_outputs(step, module, outputs)

    @_shielded
    def check_outputs(self, outputs: Any) -> None:
        """Judge what a validation, test or predict step returned, and all that led to it."""
        if self._covered:
            if tensors := floating(tensors_in(outputs)):
                self._pending.append(OutputCheck(tensors, self._recording, call_sites.here()))
            self._read_outputs()
            self._trim()

    def _queue_outputs(self, check: OutputCheck) -> None:
        if check.scan.ready and not check.failures(self._run):
            return self._step.probes.collect()
        self._pending.append(check)
        if check.scan.ready and not self._waits_for_update():
            self._sync(Point.EARLY)
        elif sum(type(each) is OutputCheck for each in self._pending) >= _MOST_UNREAD_OUTPUTS:
            self._read_outputs()

    def _read_outputs(self, also: Sequence[Check] = ()) -> None:
        """Inside a step that may be dropped or agreed on, the first bad one waits for the update."""
        if not (self._step.backwards and self._waits_for_update()):
            return self._sync(Point.EARLY, also)
        outputs = [check for check in self._pending if isinstance(check, OutputCheck)]
        measure.read_back([scan for check in (*outputs, *also) for scan in check.scans])
        self._step.probes.collect()
        bad = [check for check in outputs if check.failures(self._run)]
        self._pending = [check for check in self._pending if check not in outputs] + bad[:1]

    @_shielded
    def trim(self) -> None:
        self._trim()

    def _trim(self) -> None:
        """Keep the recording short where no update comes to release it, as in validation."""
        step, recording = self._step, self._recording
        alive, wanted = recording.alive(), []
        if alive and any(block.checks_leftovers for block in self.blocks):
            leftovers = LeftoverCheck.of(recording, alive)
            if leftovers is not None and recording.needs_trim:
                measure.read_back(leftovers.scans)
            wanted = leftovers.slots() if leftovers else []
        idle = not (
            step.backwards or step.outcome or (alive and recording.has_model_with_graph(alive))
        )
        if (
            idle
            and step.models
            and (checks := step.state_checks(self._run, step.site)) + self._pending
        ):
            self._sync(Point.EARLY, checks)
        for check in self._pending:
            wanted += check.slots() if isinstance(check, OutputCheck) else []
        recording.trim(alive, wanted)
        if recording.is_full:
            self._read_outputs()
            step.probes.unhook()
            recording.give_up()
        if idle and step.models and not step.dropped:
            self._open_step()

    # Backward

    def _on_scale(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        scaler, losses = args[0], tensors_in((args[1:], kwargs))

        def note(result: Any, ok: bool) -> None:
            scale, results = compat.loss_scale(scaler), tensors_in(result)
            if self._covered and scale is not None and len(results) == len(losses):
                self._step.note_scaling(scale, losses, results)

        return note

    def _on_backward(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        if self.blocks[0].checks_leftovers or len(self.blocks) > 1:
            self.blocks.note_training()
        self._recorder.records_parameter_writes = True
        if self._step.backwards:
            self._count_update_by_hand()
        step, run = self._step, self._run
        step.last_update = None
        if not self._covered:
            return None
        if step.backwards and step.abandoned:
            self._start_over()
        leftover = None
        if run.overflowed and not step.backwards:
            leftover = GradScan.of_peaks(self._trainable())
        losses = step.begin_backward(function, args, kwargs, leftover)
        self._pending += losses
        if self._observers is not None and self._observers.wants("loss"):
            for loss in losses:
                self._observers.show("loss", ["loss"], [loss.tensor])
        return self._after_backward

    def _after_backward(self, result: Any, ok: bool) -> None:
        step = self._step
        if not ok:
            return
        if not step.end_backward():
            step.take_sample(self._trainable())
        if self._run.hidden_updates:
            return self._sync_gradients(Point.DURING_UPDATE, self._trainable())
        loss = step.losses[-1].scan if step.losses else None
        if loss is not None and loss.ready and not loss.finite and step.trained:
            if self._phase is not Phase.FORWARD and not self._waits_for_update():
                self._sync(Point.EARLY, step.state_checks(self._run, step.site))

    def _start_over(self) -> None:
        """The loop has thrown its gradients away, and the earlier backward passes with them."""
        step = self._step
        if not self._has_peers():
            self._sync(Point.ABANDONED, step.state_checks(self._run, step.site))
        elif not all(loss.scan.finite for loss in step.losses):
            return
        if step.dropped:
            self._run.count_skip(dropped=True)
            step.restore()
        step.incident, step.outcome = None, Outcome.OPEN
        self._forget_backward()

    def _forget_backward(self) -> None:
        self._pending = [check for check in self._pending if check not in self._step.losses]
        self._step.forget_backward()

    # Gradients

    def _on_unscale(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]

        def scan(result: Any, ok: bool) -> None:
            if ok and self._covered:
                self._scan_gradients(parameters_of([optimizer]), scaled=False)

        return scan

    def _on_grad_norm(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        if _argument(args, kwargs, 2, "error_if_nonfinite") and isinstance(args[0], list):
            given = set(map(id, args[0]))
            self._before_strict_norm([p for p in self._trainable() if id(p.grad) in given])
        return None

    def _on_clip_norm(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        if _argument(args, kwargs, 3, "error_if_nonfinite"):
            self._before_strict_norm(args[0])
        bound, gradients = _argument(args, kwargs, 1, "max_norm"), self._before_clipping(args)
        # The norm of finite gradients may overflow, and only inf / inf makes NaN of that.
        unbounded = isinstance(bound, float) and bound == math.inf
        return lambda norm, ok: gradients.note_clipping(bound, False, norm if unbounded else None)

    def _on_clip_with_norm(self, function: Any, args: Any, kwargs: Any) -> None:
        bound, norm = (
            _argument(args, kwargs, 1, "max_norm"),
            _argument(args, kwargs, 2, "total_norm"),
        )
        self._before_clipping(args).note_clipping(bound, False, norm)

    def _on_clip_value(self, function: Any, args: Any, kwargs: Any) -> None:
        bound = _argument(args, kwargs, 1, "clip_value")
        self._before_clipping(args).note_clipping(bound, True, None)

    def _before_clipping(self, args: Any) -> Gradients:
        gradients = self._step.gradients
        if self._step.backwards and args and type(args[0]) is list:
            # One scan serves a loop that clips layer by layer.
            self._scan_gradients(self._trainable() if gradients.is_clipped else args[0], True)
        return gradients

    def _before_strict_norm(self, parameters: list[Tensor]) -> None:
        """Clipping would raise first, and could not say where the value came from."""
        step = self._step
        if (
            step.backwards
            and type(parameters) is list
            and not step.gradients.scans
            and step.scale is None
        ):
            self._sync_gradients(Point.BEFORE_UPDATE, parameters, self._ranks(parameters))
            for parameter in parameters if step.dropped else []:
                if parameter.grad is not None:
                    parameter.grad.detach().zero_()

    def _on_zero_grad(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        self._step.zeroed = self._step.backwards > 0
        return None

    @_shielded
    def before_gradient_write(self, name: str) -> None:
        step = self._step
        if step.backwards:
            if name in _CLEARS:
                step.zeroed = True
            elif not step.gradients.edited:
                self._scan_gradients(self._trainable(), scaled=True)
            step.gradients.note_edit(clamps="clamp" in name or "clip" in name)

    @_shielded
    def before_other_write(self, tensor: Tensor, name: str) -> None:
        """It may be optimizer state, or a gradient that the loop took hold of in an earlier step."""
        for optimizer in self._run.optimizers:
            record_of(optimizer).optimizer_plan.note_write(tensor)
        if not self._step.gradients.edited and self._step.gradients.covers(tensor):
            self.before_gradient_write(name)

    def gradient_reduced(self, parameter: Tensor, group: Any) -> None:
        self._reduced[id(parameter)] = group

    def _scan_gradients(self, parameters: list[Tensor], scaled: bool) -> None:
        step, observers = self._step, self._observers
        shown = observers is not None and observers.wants("grads")
        made = step.gradients.scan(parameters, scaled=scaled and step.scale is not None, full=shown)
        if observers and shown and made is not None:
            observers.show_gradients(step, made)

    def _trainable(self) -> list[Tensor]:
        return discovery.trainable(self._step, self._run, self.blocks)

    # Updates

    def _on_scaler_step(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        if self._update is not None:
            return None
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs["optimizer"]
        update = self._prepare(optimizer, None)
        if self._covered and (scale := compat.loss_scale(scaler)) is not None:
            self._step.scale = scale
        found_inf = compat.found_inf(scaler, optimizer)
        self._sync_update(update, Scaling(found_inf, self._config.min_scale))
        return self._start_update(update)

    @uncompiled
    def step_begins(self, optimizer: Optimizer, call: Arguments, frame: FrameType) -> Any:
        if self._update is not None:
            self._end_update_that_raised()
        if self._update is not None:
            # Inside a scaler's step, which must see the gradients; or one optimizer in another.
            return self._hide_gradients_from(optimizer) if self._step.outcome else None
        args, kwargs = call
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        token = self.begin(_OPTIMIZER_STEP, optimizer, frame, callable(closure))
        if (update := self._update) is None:
            return None
        update.token = token
        if not callable(closure):
            return None
        followed = self._following(closure, update)
        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, {**kwargs, "closure": followed}

    @uncompiled
    def step_ends(self, frame: FrameType | None) -> None:
        update = self._update
        if update is not None and update.token and (update.frame is frame or update.has_raised):
            token, update.token = update.token, None
            self.end(token, None, True)

    def _end_update_that_raised(self) -> None:
        if self._update is not None and self._update.token and self._update.has_raised:
            self.step_ends(self._update.frame)

    def _on_optimizer_step(
        self, optimizer: Optimizer, frame: FrameType, has_closure: bool
    ) -> Finish:
        update = self._prepare(optimizer, frame)
        if not has_closure:
            self._sync_update(update, None)
            if self._step.outcome is _DROPPED:
                update.hide_gradients(optimizer)
        return self._start_update(update)

    def _start_update(self, update: Update) -> Finish:
        self._update = update
        if self._modes.tracer is not None:
            self._modes.tracer.origins.updating = True
        return self._end_update

    @_shielded
    def _hide_gradients_from(self, optimizer: Optimizer) -> None:
        if self._update is not None and self._step.dropped and self._phase is _UPDATING:
            self._update.hide_gradients(optimizer)

    def _following(self, closure: Callable[..., Any], update: Update) -> Callable[..., Any]:
        """A closure is the loop's own code, so the optimizer's phase is left while it runs."""

        def followed(*args: Any, **kwargs: Any) -> Any:
            if update is not self._update or update.token is None:
                return closure(*args, **kwargs)
            token, update.token = update.token, None
            self.end((self._before_closure, token[1], token[2]), None, True)
            try:
                result = closure(*args, **kwargs)
            except BaseException:
                self._update = None
                raise
            self._update = None
            update.token = self.begin(Event.CLOSURE_RETURN, update, (), {})
            return result

        hide_from_dynamo(followed.__code__, callees=False)
        return followed

    def _before_closure(self, result: Any, ok: bool) -> None:
        update = self._update
        assert update is not None
        if self._modes.tracer is not None:
            self._modes.tracer.origins.updating = False
        update.closures += 1
        if update.closures > 1:
            update.put_back_gradients()
            self._forget_backward()
            self._recording.clear()

    def _after_closure(self, update: Update, args: Any, kwargs: Any) -> Finish:
        self._sync_update(update, None)
        if self._step.dropped:
            update.hide_gradients(update.optimizer)
        return self._start_update(update)

    def _prepare(self, optimizer: Optimizer, frame: FrameType | None) -> Update:
        step, update = self._step, Update(optimizer, frame)
        step.trained |= step.last_update is not None and update.record.run is None
        if not (step.trained and step.backwards and update.record.run is self._run):
            self._adopt(optimizer, update.record, trained=True)
            self.blocks.note_training()
        if self._run.drop_next_update:
            self._run.drop_next_update, step.outcome = False, Outcome.DROPPED
        return update

    def _sync_update(self, update: Update, scaling: Scaling | None) -> None:
        """Judge all that can be while the weights are still good."""
        step, optimizer, own = self._step, update.optimizer, update.parameters
        if is_new := update.record.has_stepped_in is not self._run:
            update.record.has_stepped_in = self._run
            self._run.optimizers.add(optimizer)
        shares_step = step.last_update is not None and step.share_with(optimizer, self._run)
        if step.incident is not None and self._config.level == 0 and not step.dropped:
            # The loop has caught the error, and is about to apply the gradients all the same.
            step.incident = None
        if self._covered and own and (is_new or not (step.models or shares_step)):
            self._find_hidden_models(own[0], is_new)
        update.ranks, plan = self._ranks(own), update.record.optimizer_plan
        if not self._covered:
            plan.distrust_state()
            # Other ranks may count their steps differently, and be waiting.
            if self._pending or update.ranks:
                self._sync(Point.FLUSH, ranks=update.ranks)
            return
        if self._observers is not None and update.closures <= 1:
            # At its first step, other optimizers may have yet to show which parameters are theirs.
            rest = discovery.unclaimed(step, self._run) if self._observers.wants("params") else []
            self._observers.before_update(
                step, own + [p for p in rest if not (is_new and p.requires_grad)]
            )
        if baseline := plan.prepare(self._run, optimizer, own, update.site):
            self._pending.insert(0, baseline)
        partners = parameters_of(update.record.related) if update.record.has_partners else []
        unclaimed = discovery.unclaimed(step, self._run) if is_new and step.backwards else []
        self._scan_gradients(own, scaled=scaling is not None and scaling.found_inf is None)
        if scaling is None and (partners or unclaimed):
            step.gradients.scan(partners + unclaimed, scaled=False, full=False)
        update.gradients = GradientCheck(
            step.gradients, own, update.site, step.scale, scaling, partners, unclaimed
        )
        point = Point.DURING_UPDATE if shares_step or update.closures > 1 else Point.BEFORE_UPDATE
        checks = step.state_checks(self._run, update.site, update.gradients)
        self._sync(point, checks, update.gradients, update.ranks)

    def _find_hidden_models(self, parameter: Tensor, is_new: bool) -> None:
        step = self._step
        for model in discovery.hidden_models(parameter, step, self._run, is_new=is_new):
            self._adopt(model, record_of(model), trained=True)
            if step.backwards and model not in step.plans:
                discovery.note_hidden(model, step)
                self._pending[:0] = step.hold(model, self._config.skip_bad_steps > 0, late=True)

    def _end_update(self, result: Any, ok: bool) -> None:
        update, self._update = self._update, None
        if (tracer := self._modes.tracer) is not None:
            tracer.origins.updating = False
        if update is not None:
            if self._step.outcome is _DROPPED:
                update.hide_gradients(update.optimizer)
                update.put_back_gradients()
            self._finish_step(update)

    @_shielded
    def before_parameter_write(self, parameter: Tensor) -> None:
        step, run = self._step, self._run
        if step.backwards and parameter.requires_grad and not run.optimizers:
            if not (step.updated_by_hand or step.abandoned):
                step.updated_by_hand = True
                parameters = self._trainable()
                self._sync_gradients(Point.DURING_UPDATE, parameters, self._ranks(parameters))
        elif self._recorder.records_parameter_writes:
            step.written[id(parameter)] = parameter
            if id(parameter) not in run.written_by_loop:
                # It may be of a model that never runs, such as a moving average.
                run.written_by_loop.add(id(parameter))
                self._pending.append(WrittenCheck(run, [parameter], step.site, baseline=True))

    def _count_update_by_hand(self) -> None:
        step, run = self._step, self._run
        if (
            not step.backwards
            or run.optimizers
            or not (step.updated_by_hand or step.updated_unseen)
        ):
            return
        if not step.updated_by_hand and not run.hidden_updates:
            run.hidden_updates = True
            warn_once(
                "the weights are updated where the guard cannot see it, as by a custom kernel. "
                "Gradients are judged after each backward, and no step can be dropped."
            )
        try:
            if self._covered and self._pending:
                self._sync(Point.AFTER_UPDATE)
        finally:
            self._finish_step(None)

    def _finish_step(self, update: Update | None) -> None:
        """Scan what the update wrote, count the step, and release it."""
        step, run = self._step, self._run
        parameters = self._trainable() if update is None else update.parameters
        try:
            if self._covered:
                self._check_update(update, parameters)
        finally:
            if self._covered:
                step.commit(
                    run, self._config.depth != "step", HeldFailure in map(type, self._pending)
                )
            run.step += 1
            step.release(parameters)
            self._open_step()
            self._step.last_update = step.last_update
            if update and (
                step.last_update is None or step.last_update.optimizer() is update.optimizer
            ):
                last = LastUpdate(weakref.ref(update.optimizer), step.incident, step.outcome)
                self._step.last_update = last
            self._step.trained = bool(self._recording.calls)

    def _check_update(self, update: Update | None, parameters: list[Tensor]) -> None:
        step, run, observers = self._step, self._run, self._observers
        step.measure(update.gradients if update else None)
        if step.outcome:
            if step.dropped:
                step.restore()
            return observers.discard_update() if observers else None
        check: UpdateCheck = (
            update.check(run) if update else check_by_hand(run, parameters, step.site)
        )
        if observers is not None:
            observers.after_update(step, update.optimizer if update else None, parameters)
        if not check.scan.ready:
            check.late = True
            self._pending.append(check)
        elif update is not None and update.ranks is not None:
            # Now, while the gradients are there; the ranks hear of it at the next step.
            self._hold(check.failures(run))
        elif observers is not None:
            self._sync(Point.AFTER_UPDATE, [check])
        elif failures := check.failures(run):
            resolve(failures, False, self._context(updated=True), self._modes.tracer)

    def _open_step(self) -> None:
        old, tracer = self._step, self._modes.tracer
        if self._probing:
            old.probes.unhook()
        self._step = Step(self._recording)
        if self._recording.models:
            self._step.models = dict.fromkeys(old.models, False)
        if tracer is not None:
            tracer.end_step()
        if self._config.steps or self._run.trace_until or tracer is not None:
            self._follow_step_number()

    # Judging

    def _on_checkpoint(self, function: Any, args: Any, kwargs: Any) -> None:
        """A checkpoint with NaN in it must not replace a good one."""
        if self._pending:
            self._flush(None)

    def _flush(self, ranks: Ranks | None) -> None:
        """Judge the last update now. What belongs to the present step goes on waiting."""
        rest = [check for check in self._pending if not check.concerns_all_ranks]
        if ranks is not None or len(rest) < len(self._pending):
            self._pending = [check for check in self._pending if check.concerns_all_ranks]
            try:
                self._sync(Point.FLUSH, ranks=ranks)
            finally:
                self._pending += rest

    def _on_op(self, event: OpEvent, taint: Taint | None) -> None:
        step, detector = self._step, self._op_detector
        with patches.unobserved():
            assert self._observers is not None
            failure = detector.see(event, taint, self._config, self._run, step, self._observers)
            if failure is None or taint is None:
                return
            if self._has_peers() and step.trained and self._config.level == 0:
                return None if self._holds_failure() else self._hold([failure])
            can_skip = step.trained and event.origin.phase != "optimizer" and not self._has_peers()
            context = self._context(updated=event.origin.phase == "optimizer")
            diagnosis = resolve([failure], can_skip, context, self._modes.tracer)
            detector.incidents[taint.birth] = diagnosis.incident if diagnosis else None

    def _hold(self, failures: list[Failure]) -> None:
        tracer = self._modes.tracer
        if failures and (
            diagnosis := diagnose(failures, self._context(), tracer.provenance if tracer else None)
        ):
            failures[0].diagnosis = diagnosis
            self._pending.append(HeldFailure(failures[0]))

    def _holds_failure(self) -> bool:
        return HeldFailure in map(type, self._pending)

    def _sync_gradients(
        self, point: Point, parameters: list[Tensor], ranks: Ranks | None = None
    ) -> None:
        """Judge gradients that no optimizer has asked for."""
        step = self._step
        self._scan_gradients(parameters, scaled=True)
        scaling = None if step.scale is None else Scaling(None, self._config.min_scale)
        gradients = GradientCheck(step.gradients, parameters, step.site, step.scale, scaling)
        self._sync(point, step.state_checks(self._run, step.site, gradients), gradients, ranks)
        step.measure(gradients)

    def _sync(
        self,
        point: Point,
        checks: Sequence[Check] = (),
        gradients: GradientCheck | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """Read and judge `checks` and all that is pending. On a GPU, this is the step's one wait."""
        due, self._pending = self._pending, []
        if point.is_local and self._has_peers():
            self._pending = [check for check in due if check.concerns_all_ranks]
            due = [check for check in due if not check.concerns_all_ranks]
        due += checks if gradients is None else [*checks, gradients]
        if ranks is not None:
            block = self.blocks[-1]
            block.agreements, block.ranks = block.agreements + 1, ranks
        tracer, observers = self._modes.tracer, self._observers
        if reading := readback.read(
            due, gradients, self._step, self._run, tracer, observers, ranks
        ):
            context = self._context(ranks, updated=point is Point.AFTER_UPDATE)
            judge(reading, gradients, point, context, tracer)

    def _context(self, ranks: Ranks | None = None, *, updated: bool = False) -> Context:
        return Context(self._config, self.blocks, self._run, self._step, ranks, updated)

    def _has_peers(self) -> bool:
        return self._config.sync_ranks and has_peers()

    def _ranks(self, parameters: list[Tensor]) -> Ranks | None:
        if not (compat.has_process_group() and self._has_peers()):
            return None
        models = {**self._run.models, **self._step.models}
        return discovery.joined_ranks(parameters, models, self._reduced)

    def _waits_for_update(self) -> bool:
        """Whether harm is left for the update to judge, which can drop the step or agree on it."""
        return self._config.skip_bad_steps > 0 or self._has_peers()


_HANDLERS: dict[Event, Callable[[Monitor, Any, Any, Any], Finish | None] | None] = {
    **dict.fromkeys(Event),
    Event.MODULE: Monitor._on_root,
    Event.FUNCTION: Monitor._on_root,
    Event.BACKWARD: Monitor._on_backward,
    Event.SCALE: Monitor._on_scale,
    Event.UNSCALE: Monitor._on_unscale,
    Event.SCALER_STEP: Monitor._on_scaler_step,
    Event.OPTIMIZER_STEP: Monitor._on_optimizer_step,
    Event.CLOSURE_RETURN: Monitor._after_closure,
    Event.GRAD_NORM: Monitor._on_grad_norm,
    Event.CLIP_NORM: Monitor._on_clip_norm,
    Event.CLIP_WITH_NORM: Monitor._on_clip_with_norm,
    Event.CLIP_VALUE: Monitor._on_clip_value,
    Event.ZERO_GRAD: Monitor._on_zero_grad,
    Event.CHECKPOINT: Monitor._on_checkpoint,
}


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
