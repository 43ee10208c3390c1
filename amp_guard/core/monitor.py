"""Follows one guarded thread from block to block and from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.checks.detectors import LeftoverCheck, OutputCheck, WrittenCheck, floating
from amp_guard.core import discovery, outputs
from amp_guard.core.backward import BackwardHandlers
from amp_guard.core.blocks import Block, Blocks, GuardData
from amp_guard.core.context import Context
from amp_guard.core.forward_modes import ForwardModes
from amp_guard.core.judge import Judge, SyncPoint
from amp_guard.core.listener import Listener
from amp_guard.core.listeners import Listeners
from amp_guard.core.lost_device import LostDeviceReporter
from amp_guard.core.observers import Observers
from amp_guard.core.phase import Phase
from amp_guard.core.registry import forget_parameters, record_of, run_of
from amp_guard.core.repairer import Repairer
from amp_guard.core.router import Finish, Handler, Router
from amp_guard.core.run_state import RunState
from amp_guard.core.step import Step
from amp_guard.core.update import leave_unfinished
from amp_guard.core.update_handlers import UpdateHandlers
from amp_guard.core.view import StepView
from amp_guard.diagnose.position import Position, Positions
from amp_guard.hooks import call_sites, compat, model_tree, patch_table
from amp_guard.hooks.modes import ModeStack
from amp_guard.hooks.patches import Event
from amp_guard.measure.deferred import DeferredReads
from amp_guard.replay.recorder import Recorder, WriteHandlers
from amp_guard.replay.recording import Recording
from amp_guard.samples import Batches, MicroBatch
from amp_guard.trace.exports import ExportLines
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.tracer import Tracer
from amp_guard.vocabulary.notices import warn_once

_reads_weights, _records_integers = attrgetter("reads_weights"), attrgetter("records_integers")
_forward_mode, _watches_modules = attrgetter("forward_mode"), attrgetter("watches_modules")
_watches_models = attrgetter("watches_models")


class Monitor:
    """Owns the thread's `Context`: which run this is, and when a step begins and ends.

    It lives from the first block's entry to the last one's exit. Nothing is handed the monitor.
    """

    def __init__(
        self, first: GuardData, listeners: Sequence[type[Listener]], repairer: type[Repairer]
    ) -> None:
        self.blocks, self._recording = Blocks(), Recording()
        self._context = Context(
            first.config, self.blocks, first.run, Step(self._recording), Batches(self._recording)
        )
        self._recording.history.export_lines = ExportLines(
            lambda: (self._context.run.step, self._context.run.export_streaks)
        )
        self._judge = judge = Judge(self._context, repairer)
        self.view = StepView(self._context, judge.report)
        self._listeners = Listeners(listeners, self.view)
        self._updates = updates = UpdateHandlers(
            self._context, judge, self._listeners, self._adopt, self._open_step
        )
        self._backward = backward = BackwardHandlers(
            self._context, judge, self._listeners, updates.count_update_by_hand
        )
        self._redirecting: nn.Module | None = None
        """The wrapper through which Lightning is running a `training_step`."""
        writes = backward.gradient_write, self._parameter_write, backward.other_write, self._trim
        shielded = (
            partial(self.shielded, handler)
            for handler in (*writes, self._rebinding, judge.gradient_reduced)
        )
        self._recorder = Recorder(self._recording, WriteHandlers(*shielded))
        self._modes = ModeStack(self._recorder, self._make_tracer)
        self._forward_modes = ForwardModes()
        self._watches_models = self._watches_modules = self._in_shown_call = False
        handlers: dict[Event, Handler] = {
            Event.MODULE: self._model_call,
            Event.FUNCTION: self._model_call,
            Event.INNER_MODULE: self._inner_module_call,
            Event.INNER_FUNCTION: self._forward_modes.inner_function,
            Event.SCALE: backward.scale,
            Event.BACKWARD: backward.backward,
            Event.UNSCALE: backward.unscale,
            Event.GRAD_NORM: backward.grad_norm,
            Event.CLIP_NORM: backward.clip_norm,
            Event.CLIP_WITH_NORM: backward.clip_with_norm,
            Event.CLIP_VALUE: backward.clip_value,
            Event.ZERO_GRAD: backward.zero_grad,
            Event.SCALER_STEP: updates.scaler_step,
            Event.OPTIMIZER_STEP: updates.optimizer_step,
            Event.ZERO_SCALE: backward.zero_scale,
            Event.ZERO_STEP: updates.zero_step,
            Event.INNER_STEP: updates.inner_step,
            Event.CLOSURE_CALL: updates.closure_call,
            Event.CLOSURE_RETURN: updates.closure_return,
            Event.NEXT_BATCH: self._context.batches.next_batch,
            # A checkpoint with NaN in it must not replace a good one.
            Event.CHECKPOINT: lambda *call: judge.flush_weights(),
            Event.SAVE: lambda *call: judge.check_saved_weights(),
            Event.LOAD: self._load_state_dict,
            Event.CAST: self._cast,
        }
        # On a device's backward thread, the step belongs to the guard that is waiting for it.
        in_backward = compat.current_node() is not None and patch_table.GUARD.users > 0
        phase = Phase.BACKWARD if in_backward else Phase.IDLE
        self._router = Router(self._modes, handlers, phase)
        self._lost_device = LostDeviceReporter(self._context)
        patch_table.attach(self._router)

    @property
    def is_inside_call(self) -> bool:
        """Whether a model, an optimizer or the guard is running, and not the loop's own code."""
        return self._router.is_busy or self._router.phase is not Phase.IDLE

    def renumber(self, step: int, position: Position | None) -> None:
        """Give the present step another number, and forget what trainers have said of it."""
        self._context.run.step = step
        for block in self.blocks:
            block.guard.positions = Positions()
            if position is not None:
                block.guard.positions.move_to(position)

    def replace_batch(self, loaded: Any, batch: MicroBatch) -> None:
        """The loop gets `batch` in place of what was just `loaded`."""
        self._context.batches.replace(loaded, batch)

    def flush(self) -> None:
        """Judge the last update now, where its scan is still waiting to be read."""
        self.shielded(self._judge.flush_weights)

    def shielded(self, function: Any, *args: Any) -> None:
        """Run the guard's own code, which is not recorded or traced, and ends nothing."""
        self._router.shielded(function, *args)

    def _make_tracer(self) -> Tracer:
        router, recorder = self._router, self._recorder
        tracer = Tracer(lambda: router.is_busy or not recorder.active)
        tracer.origins.is_updating = lambda: router.phase is Phase.UPDATING
        tracer.provenance.export_lines = self._recording.history.export_lines
        return tracer

    # Blocks and runs

    def enter(self, block: Block) -> None:
        self.blocks.append(block)
        self.reconfigure()

    def exit(self, block: Block, error: BaseException | None) -> None:
        try:
            self._lost_device.before_exit(error)
            if compat.current_node() is not None and (error or len(self.blocks) > 1):
                pass  # A checkpoint is recomputing, and stops that by raising. The step goes on.
            elif error is not None:
                # Nothing is judged after the user's own error: ours would hide it.
                self.shielded(self._judge.annotate, error)
            elif block is self.blocks[-1]:
                self._router.end_step_that_raised()
                self.shielded(self._end_block)
        finally:
            self.blocks.remove(block)
            try:
                if block.log is not None:
                    block.log.close()
            finally:
                self.reconfigure() if self.blocks else self._close()

    def _close(self) -> None:
        try:
            self.shielded(self._let_go)
        finally:
            self._recorder.active = False
            self._forward_modes.exit()
            self._modes.close()
            self._router.close()
            patch_table.detach()
            self._lost_device.close()

    def _let_go(self) -> None:
        """Of the model and the batch, now: this object waits for the garbage collector."""
        context, step = self._context, self._context.step
        self._listeners.call_awake(lambda each, view: each.before_exit(view))
        self._recording.close()
        self._judge.clear()
        forget_parameters()
        context.batches.clear()
        context.deferred = DeferredReads()
        self._redirecting = context.observers = context.tracer = None
        context.step, context.has_listeners = Step(self._recording), False
        self._listeners.clear()
        step.probes.unhook()
        self._updates.close()
        for optimizer in context.run.optimizers:
            record_of(optimizer).optimizer_plan.note_exit(optimizer)
        if context.reads_weights and context.run.history:
            context.run.note_exit()

    def reconfigure(self) -> None:
        """The options or the step's number have changed."""
        self._modes.rebase()
        self.blocks.note_change()
        context, given = self._context, self.blocks.model
        context.config = config = self.blocks[-1].guard.config
        context.may_skip = config.skip_bad_steps > 0 or config.recover > 0
        self.shielded(self._use_run, context.run if given is None else run_of(given))

    def _use_run(self, run: RunState) -> None:
        context, config, log = self._context, self._context.config, self.blocks.log()
        context.run = run
        self.blocks.use_run(run)
        if not (config.watch or log):
            context.observers = None
        elif context.observers is None or not context.observers.serves(config, run, log):
            context.observers = Observers(config, run, self.blocks.model, log)
        self._listeners.use_run(context)
        self._follow_step_number()
        if context.reads_weights and any(writes := run.take_outside_writes()):
            self._listeners.call_all(lambda each, view: each.after_outside_writes(view, *writes))

    def _follow_step_number(self) -> None:
        context, config, run = self._context, self._context.config, self._context.run
        context.covered = self._recorder.active = covered = config.covers(run.step)
        self._listeners.follow_step_number(context)
        awake = self._listeners.awake
        context.has_listeners, context.reads_weights = bool(awake), any(map(_reads_weights, awake))
        self._recorder.record_integers(any(map(_records_integers, awake)))
        context.probing = covered and config.probes_modules
        self._forward_modes.wanted = modes = list(filter(None, map(_forward_mode, awake)))
        self._watches_models = any(map(_watches_models, awake))
        self._watches_modules = any(map(_watches_modules, awake))
        self._router.report_inner_modules(context.probing or bool(modes) or self._watches_modules)
        self._modes.set_tracing(covered and (config.depth == "op" or run.step < run.trace_until))
        context.tracer = tracer = self._modes.tracer
        if tracer is not None:
            tracer.observe_finite = config.level >= 2 and config.depth == "op"
            tracer.observer = self._judge.see_op if config.strict or tracer.observe_finite else None
            tracer.queue.may_defer = not config.strict

    def _adopt(self, owner: nn.Module | Optimizer, trained: bool) -> None:
        context, number = self._context, self._context.run.step
        run = discovery.adopt(owner, context, trained)
        if run is not context.run or run.step != number:
            self._use_run(run)
        self.blocks[0].guard.has_checked = True
        if context.config.recover:
            self._judge.repairer().meet_models(self.view)

    def _end_block(self) -> None:
        self._updates.count_update_by_hand()
        context, judge, block = self._context, self._judge, self.blocks[-1]
        step, site = context.step, call_sites.here()
        self._listeners.call_awake(lambda each, view: each.end_block(view))
        if len(self.blocks) == 1:
            judge.add_unread()
            if self._recording.last_tested is not None:
                self._listeners.call_all(lambda each, view: each.after_tests(view))
        if step.backwards and len(self.blocks) > 1:
            # The outer block will see the update, or judge in its place.
            return None if context.waits_for_update() else judge.sync(SyncPoint.FLUSH)
        if step.backwards and context.covered:
            parameters = context.trainable()
            step.leave_open()
            judge.sync_gradients(SyncPoint.BEFORE_UPDATE, parameters, agree=True)
            return leave_unfinished(context, parameters)
        checks = step.state_checks(context.run, site)
        if block.checks_leftovers and context.covered and not context.config.strict:
            checks += LeftoverCheck.of(
                self._recording, self._recording.alive(), context.tracer, site
            )
        # Replicas come to one verdict on an update, so a guard for each step need not ask twice.
        # A repair, though, has to be agreed on.
        must_agree = block.agreements > 1 or context.config.recover > 0
        asks = block.run and (must_agree or model_tree.needs_all_ranks(block.run.models))
        if asks and context.has_peers():
            judge.flush(block.ranks)
        judge.sync(SyncPoint.FLUSH, checks)

    # Forward and backward

    def _model_call(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        """A model, or a compiled function, is one recorded call: a replay runs it eagerly."""
        context, recording, with_grad = self._context, self._recording, torch.is_grad_enabled()
        # A custom function, such as a reentrant checkpoint, is recorded in the model's place.
        in_function = not with_grad and self._recorder.note_custom_function()
        if in_function:
            with_grad = getattr(function, "training", False)
        else:
            if context.step.backwards:
                self._updates.count_update_by_hand()
                if context.step.gradients.unscaled:
                    context.scan_gradients([], False)  # A compiled function may clip them.
            if recording.models_before_trim <= 0 or recording.needs_trim:
                self._trim()
        step, record = context.step, None
        roots = [function] if isinstance(function, nn.Module) else discovery.models_behind(function)
        for root in roots:
            record = record_of(root)
            if (model := record.model()) is None:
                model = record.find_model(root)
            own = record if model is root else record_of(model)
            # A parameter that has had a gradient spares a walk through the model.
            sampled = own.sampled() if model is root else None
            trained = with_grad and (
                (sampled is not None and sampled.requires_grad)
                or model_tree.has_parameters(root, True)
            )
            if step.models.get(model, -1) < trained:
                if own.trains_in is own.run is context.run and not context.config.recover:
                    step.add_model(model, trained, sampled)
                else:
                    self._adopt(model, trained)
            holds = model not in step.plans and context.covered and (with_grad or root.training)
            if holds and (baselines := step.hold(model, own, context.may_skip)):
                self._judge.add_baselines(baselines)
            if with_grad and compat.has_process_group():
                own.note_wrappers(self._redirecting or root)
        finish: Finish | None = None
        if context.covered and not in_function:
            step.site = site = call_sites.here(3)
            state = None if record is None else (record.call_state, roots[-1])
            call = recording.add_model(function, args, kwargs, site, state)
            for tensor, _ in call.inputs if record is not None and record.writes_its_input else ():
                recording.save(call, tensor)
            first = context.probing and context.tracer is None and not context.run.history
            if first and (call.is_compiled_function or model_tree.is_compiled(roots[0])):
                warn_once("module outputs inside compiled code are not looked at.")
            finish = partial(outputs.after_model, context, self._judge, call, record)
            self._in_shown_call = self._watches_models and with_grad
            if self._in_shown_call:
                self._listeners.call_awake(lambda each, v: each.before_model(v, call, args, kwargs))
                finish = self._showing(finish, "after_model", call)
        if self._forward_modes.wanted and with_grad and not step.backwards:
            return self._forward_modes.enter(function, finish)
        return finish

    def _inner_module_call(self, module: nn.Module, args: Any, kwargs: Any) -> Finish | None:
        """One inside a model, one with no parameters, or a wrapper that Lightning redirects."""
        context, phase = self._context, self._router.phase
        if phase is Phase.IDLE and model_tree.is_redirected(module):
            outer, self._redirecting = self._redirecting, self._redirecting or module
            return lambda result, ok: setattr(self, "_redirecting", outer)
        looks = phase is Phase.FORWARD or (context.step.models and phase is not Phase.UPDATING)
        finish = partial(outputs.probe, context, module) if context.probing and looks else None
        if self._watches_modules and self._in_shown_call and phase is Phase.FORWARD:
            return self._showing(finish, "after_module", module)
        return finish

    def _showing(self, finish: Finish | None, event: str, called: object) -> Finish:
        """Return what calls `finish`, and then shows the call's result to the listeners."""

        def show(result: Any, ok: bool) -> None:
            if finish is not None:
                finish(result, ok)
            if ok:
                self._listeners.call_awake(lambda each, v: getattr(each, event)(v, called, result))

        return show

    def check_outputs(self, returned: Any) -> None:
        """Judge what a validation, test or predict step returned, and all that led to it."""
        if self._context.covered:
            self.shielded(self._check_outputs, returned)

    def _check_outputs(self, returned: Any) -> None:
        if tensors := floating(tensors_in(returned)):
            check = OutputCheck(tensors, self._recording, call_sites.here(), None)
            self._judge.add([check])
        self._judge.settle_outputs()
        self._trim()

    def _trim(self) -> None:
        """Keep the recording short where no update comes to release it, as in validation."""
        context, recording, judge = self._context, self._recording, self._judge
        if recording.last_tested is not None:
            self._listeners.call_all(lambda each, view: each.after_tests(view))
        step, alive, leftovers = context.step, recording.alive(), []
        if alive and self.blocks.check_leftovers:
            leftovers = LeftoverCheck.of(recording, alive)
            measure.read_back([check.scan for check in leftovers if recording.needs_trim])
        is_training = step.backwards or step.outcome or step.awaits_backward(alive)
        starts_anew = step.models and not is_training
        waits = False
        if starts_anew and ((checks := step.state_checks(context.run, step.site)) or judge.pending):
            waits = not judge.review(checks)
        recording.trim(alive, judge.wanted_slots() + [s for c in leftovers for s in c.slots()])
        if recording.is_full:
            if judge.sift_outputs() and not (is_training and context.waits_for_update()):
                judge.sync(SyncPoint.EARLY)
            step.give_up_replay(alive)
        if waits:
            recording.trim_soon()
        elif starts_anew and not step.outcome:
            self._open_step(step.successor())

    def _load_state_dict(self, function: Any, args: Any, kwargs: Any) -> Finish:
        self._judge.flush_weights()

        def loaded(result: Any, ok: bool) -> None:
            if isinstance(args[0], nn.Module):
                self._recording.history.note_load(args[0], call_sites.here())
            else:
                self._listeners.ask_again()
            if ok:
                state = [*args[1:], kwargs.get("state_dict")][0]
                self._listeners.call_all(lambda each, view: each.after_load(view, args[0], state))

        return loaded

    def _cast(self, function: Any, args: Any, kwargs: Any) -> Finish:
        module, arguments = args[0], [*args[1:], *kwargs.values()]
        self._listeners.call_all(lambda each, view: each.before_cast(view, module, arguments))

        def cast(result: Any, ok: bool) -> None:
            if ok:
                self._listeners.call_all(lambda each, view: each.after_cast(view, module))

        return cast

    def _parameter_write(self, parameter: Tensor) -> None:
        step, run = self._context.step, self._context.run
        is_known = id(parameter) in run.written_by_loop
        if self._recording.has_training and not is_known:
            self._listeners.call_all(lambda each, view: each.before_write(view, parameter))
        elif self._context.has_listeners:
            self._listeners.call_awake(lambda each, view: each.before_write(view, parameter))
        is_update = parameter.requires_grad and not run.optimizers
        if is_update and not step.backwards and self._recording.differentiation:
            self._backward.note_training()
            self._judge.add(step.adopt_returned_gradients())
        if is_update and step.backwards:
            run.note_write(parameter)
            self._updates.write_by_hand()
        elif self._recording.has_training:
            step.written[id(parameter)] = parameter
            if not is_known:
                run.note_write(parameter)
                # It may be of a model that never runs, such as a moving average.
                self._judge.add([WrittenCheck(run, [parameter], step.site, baseline=True)])

    def _rebinding(self, is_last: bool) -> None:
        context, step = self._context, self._context.step
        # With an optimizer, this is an inner loop or an attack, and the step goes on.
        if step.updated_by_hand or not (
            step.backwards or discovery.has_optimizer(context.run, step)
        ):
            if not step.backwards:
                self._backward.note_training()
                self._judge.add(step.adopt_returned_gradients())
            self._updates.write_by_hand()
            if is_last:
                self._updates.count_update_by_hand()

    # Steps

    def _open_step(self, step: Step, counts: bool = False) -> None:
        """Make `step` the present one. `counts` says that an update has ended the last."""
        context = self._context
        context.run.step += counts + context.step.passed_updates
        context.step = step
        context.batches.begin_step()
        if context.tracer is not None:
            context.tracer.end_step()
        run = context.run
        changes = context.config.steps or run.trace_until or run.step >= self._listeners.due
        if changes or context.tracer is not None:
            self._follow_step_number()
