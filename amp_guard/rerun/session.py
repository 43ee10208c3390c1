"""Follows a run with `from_dump` from its start, through the dump's step, to its stop."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.amp import GradScaler

from amp_guard.core.blocks import GuardData
from amp_guard.core.monitor import Monitor
from amp_guard.core.view import StepView
from amp_guard.diagnose.position import Position
from amp_guard.evidence.dump_restore import Restorer
from amp_guard.hooks import compat, model_tree, patches
from amp_guard.hooks.live_objects import live
from amp_guard.hooks.optimizers import live_optimizers, parameters_of
from amp_guard.hooks.wrapping import around_steps, wrapped
from amp_guard.rerun import source
from amp_guard.rerun.call_feed import CallFeed
from amp_guard.rerun.debugger import Debugger
from amp_guard.rerun.feed import Feed
from amp_guard.rerun.protection import FILES
from amp_guard.rerun.report import Report
from amp_guard.rerun.state import State
from amp_guard.rerun.trainers import stop_trainers_saving
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.notices import logger
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Incident

_FINITE, _FAILED, _WRONG_CALL = 0, 1, 2
_MOST_UPDATES_BEFORE = 100
"""In a loop with no DataLoader, another optimizer may step before the dump's call comes."""


class Stopped(SystemExit):
    """Not an `Exception`, which a loop may catch. Nothing after the loop runs, such as a save."""


class Rerun:
    """Lives as long as the block of the guard that has `from_dump`, and owns its guards' options.

    Its wrappers lie outside the monitor's, so the monitor sees the dump's batches and weights as
    if they were the script's own.
    """

    def __init__(self, guard: GuardData, *, by_trainer: bool) -> None:
        assert guard.config.from_dump is not None
        self.guard, self._by_trainer, self._thread = guard, by_trainer, threading.get_ident()
        self._calls: CallFeed | None = None
        """In place of the feed, where no DataLoader made the dump's batches."""
        try:
            self._use(source.load_source(guard.config.from_dump))
        except BaseException:
            FILES.end_run(guard)
            raise
        self._updates_before = 0
        self._configs: dict[GuardData, GuardConfig] = {}
        """Each guard's own options."""
        self._undo = contextlib.ExitStack()
        self._state: State | None = None
        """None until the loop has been given a batch of the dump."""
        self._has_started = False
        self._optimizers = weakref.WeakKeyDictionary(dict.fromkeys(live_optimizers(), False))
        """With whether each was made inside the guard."""
        self._debugger: Debugger | None = None
        self._steps: list[StepView] = []
        self._updates = 0
        self._passes: set[int] = set()
        """For each pass that has called a model, the number of backwards before it."""
        self._inside = False
        """A model or a DataLoader is running."""
        self._status: int | None = None
        self._earlier_incident = next(reversed(guard.incidents), None)
        FILES.begin_run(guard)

    def _use(self, dump: source.Dump) -> None:
        self._dump, self._saved = dump, dump.stored_step.saved
        self._feed, self._report = Feed(dump.stored_step), Report(dump)

    # Blocks

    def enter(self, guard: GuardData, monitor: Monitor) -> None:
        """`guard` has been opened: this one's own, or another inside it."""
        if not self._configs:
            self._monitor, self._view = monitor, monitor.view
            if self._saved.has_loaded_batches:
                for kind in compat.loader_iterators():
                    self._wrap(kind, "__next__", self._next_batch)
            else:
                self._feed_calls()
            self._wrap(torch.optim.Optimizer, "__init__", self._note_optimizer)
            self._wrap(GradScaler, "step", self._scaler_step)
            self._undo.enter_context(around_steps(self._before_update, self._after_update))
        self._configs.setdefault(guard, guard.config)
        self._set_options()

    def _feed_calls(self) -> None:
        def is_active() -> bool:
            is_loop = self._is_watching and not (self._inside or self._monitor.is_inside_call)
            return is_loop and self._status is None

        def begin() -> None:
            if self._state is None:
                self._start()

        self._use(source.of_this_rank(self._dump))
        self._calls = CallFeed(self._dump.stored_step, is_active, lambda: self._backwards, begin)
        self._undo.enter_context(compat.eager())
        self._wrap(nn.Module, "__call__", self._call_model)
        compat.push_function_mode(self._calls)
        self._undo.callback(compat.remove_function_mode, self._calls)

    def ends_with(self, guard: GuardData) -> bool:
        return guard is self.guard and sum(b.guard is guard for b in self._monitor.blocks) == 1

    def close(
        self, error: BaseException | None, close_block: Callable[[BaseException | None], None]
    ) -> None:
        try:
            if error is None:
                self._end_with_block()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._undo.close()
            try:
                close_block(error)
            finally:
                self._let_go()
                del error  # or its traceback would hold it, through this frame

    def _end_with_block(self) -> None:
        if self._status in (_FINITE, _WRONG_CALL):
            return
        self._look()
        self._stop_if_over()
        if self._passes and (self._backwards or self._saved.evaluates):
            self._finish()
        # A trainer may open the guard to validate, and only later to train.
        if self._has_started or not self._by_trainer:
            self._refuse("the run ended before a step had used the dump's batches")
        logger.warning("amp_guard: this call of the Trainer did not come to the dump's step")

    def _let_go(self) -> None:
        if self._debugger and not self._debugger.has_stopped and self._incident() is not None:
            logger.warning("amp_guard: no breakpoint: the dump's blamed op was not at fault here")
        for guard, config in self._configs.items():
            guard.config = config
        if self._monitor.blocks:
            self._monitor.reconfigure()
        self._state, self._steps, self._calls = None, [], None
        FILES.end_run(self.guard)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        def in_this_run(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_watching and not self._inside:
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._undo.enter_context(wrapped(owner, name, in_this_run))

    @property
    def _is_watching(self) -> bool:
        return threading.get_ident() == self._thread and not patches.thread.unobserved

    def _set_options(self) -> None:
        for guard, config in self._configs.items():
            guard.config = source.options_for(config, self._dump, checking=self._state is not None)
        self._monitor.reconfigure()

    # The step

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        self._look()
        self._stop_if_over()
        if self._passes if self._saved.evaluates else self._updates and self._has_had_all_batches:
            self._finish()
        try:
            loaded = self._run_inside(original, iterator)
        except StopIteration:
            if not self._feed.owes(iterator):
                raise
            loaded = None
        if not self._feed.knows(iterator) and self._may_start(iterator):
            if not self._has_started and (own := source.of_this_rank(self._dump)) is not self._dump:
                self._use(own)
            if self._feed.admit(iterator, loaded, in_progress=self._backwards > 0):
                self._start()
        if (batch := self._feed.serve(iterator, loaded)) is None:
            return loaded
        with patches.unobserved():
            self._monitor.replace_batch(loaded, batch)
        return batch.data

    def _may_start(self, iterator: Any) -> bool:
        if not self._saved.evaluates:
            # Until there is an optimizer, a pass over the data is for its statistics or shapes.
            return torch.is_grad_enabled() and bool(self._optimizers or not self._saved.optimizers)
        modes = {(model.type, model.training) for model in self._saved.models}
        if torch.is_grad_enabled() and modes.isdisjoint(
            (type(module).__name__, getattr(module, "training", None)) for module in live(nn.Module)
        ):
            self._feed.pass_over(iterator)
        return not self._feed.knows(iterator)

    def _start(self) -> None:
        """Again for each new pass until a backward: the last may have been a look at the data."""
        if not self._has_started:
            self._has_started = True
            stop_trainers_saving()
            self._report.begin()
            if self._calls is None:
                self._wrap(nn.Module, "__call__", self._call_model)
            if any(config.debugger for config in self._configs.values()):
                on_quit = functools.partial(self._stop, _FAILED)
                self._debugger = Debugger(self._dump.incident, self._view, on_quit)
        self._passes, given = set(), self._monitor.blocks.model
        # In a notebook, the optimizer of the run that failed may still be alive.
        own = [each for each, is_new in self._optimizers.items() if is_new] or self._optimizers
        with self._ending_on_error():
            self._state = State(self._dump.stored_step, self._report, given, own)
        self._set_options()
        self._look()

    def _note_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **named: Any) -> None:
        original(optimizer, *args, **named)
        self._optimizers[optimizer] = True

    def _call_model(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_model = model_tree.has_parameters(module) and not model_tree.is_redirected(module)
        if is_model and self._calls is not None and self._status is None:
            self._look()
            if self._saved.evaluates and self._passes and self._calls.has_served_pass:
                self._finish()
            args, kwargs = self._calls.substitute("", args, kwargs)
        if not is_model or self._state is None or self._status is not None:
            return original(module, *args, **kwargs)
        self._look()
        trains = torch.is_grad_enabled() and model_tree.has_parameters(module, True)
        if self._saved.evaluates and trains:
            # The dump's batch has gone to training, so its step is yet to come.
            self._feed.note_call(of_the_step=False)
            self._state = None
            self._set_options()
            return original(module, *args, **kwargs)
        validates = not (self._saved.evaluates or trains or module.training or self._passes)
        if validates and self._is_trained(module):
            self._feed.note_call(of_the_step=False)
            with patches.unobserved():
                return original(module, *args, **kwargs)
        self._feed.note_call(of_the_step=True)
        self._prepare(module, trains)
        try:
            return self._run_inside(original, module, *args, **kwargs)
        finally:
            self._note_step()

    def _is_trained(self, module: nn.Module) -> bool:
        """Not so a teacher, whose call without gradients belongs to the step."""
        own = set(map(id, module.parameters()))
        return any(id(p) in own for p in parameters_of(self._optimizers))

    def _prepare(self, module: nn.Module, trains: bool) -> None:
        state, saved, number = self._state, self._saved, self._backwards
        assert state is not None
        trained = trains or (saved.evaluates and self._is_trained(module))
        with self._ending_on_error():
            state.meet_model(module, trained=trained)
        if not (trains or saved.evaluates) or number in self._passes:
            return
        if not self._passes:
            state.compare_call(module)
            state.check_early_use(self._view.recording)
            self._report.compare_device(next(module.parameters()).device)
        self._passes.add(number)
        # With several optimizers, the dump's passes need not be the first of the loop's.
        if len(saved.optimizers) < 2 and number < len(saved.forward_random):
            self._dump.stored_step.set_random(saved.forward_random[number])

    def _run_inside(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside = False

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
        self._before_update(optimizer)
        result = original(scaler, optimizer, *a, **k)
        self._after_update()
        return result

    def _before_update(self, optimizer: Any) -> None:
        if not self._is_watching or self._saved.evaluates:
            return
        self._look()
        self._stop_if_over()
        if self._state is None:
            self._updates_before += 1
            if self._calls is not None and self._updates_before <= _MOST_UPDATES_BEFORE:
                return
            with self._ending_on_error():
                for model in self._view.names().models[:1]:
                    Restorer(self._dump.stored_step).pair_model(model)
            missing = "no DataLoader inside the guard had made a batch like the dump's"
            if self._calls is not None:
                missing = f"it had not come to the line `{self._saved.batches[0].uses[0].source}`"
            self._refuse(
                f"the run came to an update, and {missing}. "
                "The guard has to be around the whole loop"
            )
        self._state.meet_optimizer(optimizer)

    def _after_update(self) -> None:
        if self._is_watching:
            self._look()

    @property
    def _backwards(self) -> int:
        return sum(step.backwards for step in self._steps)

    @property
    def _has_had_all_batches(self) -> bool:
        return self._backwards >= self._saved.backwards

    def _note_step(self) -> None:
        """It gets the dump's number, and the epoch and batch number that its batches had."""
        view, first = self._view, self._dump.incident
        if not (self._steps and self._steps[-1].is_same_step(view)):
            self._steps.append(view.pinned())
        position = Position(first.step, first.stage, first.epoch, first.batch_index)
        self._monitor.renumber(first.step, position if self._saved.evaluates else None)
        if self._debugger is not None and view.tracer is not None:
            self._debugger.watch(view.tracer)

    def _look(self) -> None:
        """Stop the run if the dump's update has been made."""
        if self._state is None or self._status is not None:
            return
        self._note_step()
        # An optimizer that follows another on the same gradients has no backward of its own.
        ended = [step for step in self._steps[:-1] if step.backwards or step.grad_norm is not None]
        if len(ended) > self._updates and not self._saved.evaluates:
            self._updates = len(ended)
            self._monitor.flush()
            if self._has_had_all_batches and not self._state.awaits_optimizer:
                self._finish()
            self._state.undo_update()

    # The end

    def _incident(self) -> Incident | None:
        """Return the latest one, if it is of this run."""
        latest = next(reversed(self.guard.incidents), None)
        return None if latest is self._earlier_incident else latest

    def _stop_if_over(self) -> None:
        """The script has caught the error, and is going on."""
        if self._status is None and (incident := self._incident()) is not None:
            self._report.end(f"failed: {incident.headline}")
            self._status = _FAILED
        if self._status is not None:
            self._stop(self._status)

    def _finish(self) -> NoReturn:
        self._monitor.check_outputs(())
        self._monitor.flush()
        self._stop_if_over()
        assert self._state is not None
        if self._calls is not None and not self._calls.has_served_all():
            self._report.doubt("the loop did not use all of the dump's tensors")
        if not self._saved.evaluates:
            if not self._has_had_all_batches:
                self._report.doubt("the loop ended before it had used all of the dump's batches")
            elif self._state.awaits_optimizer or not self._updates:
                self._report.doubt("the loop went on without an update of each of its optimizers")
        skipped = [step for step in self._steps if step.skipped and not step.dropped]
        losses = [step.record().loss for step in self._steps[:-1] if step.losses]
        if skipped:
            self._report.overflowed(skipped[-1].loss_scale)
        else:
            self._report.finite(losses[0] if len(losses) == 1 else None)
        self._stop(_FINITE)

    def _stop(self, status: int) -> NoReturn:
        self._status = status
        raise Stopped(status)

    def _refuse(self, reason: str) -> NoReturn:
        with self._ending_on_error():
            raise DumpError(f"{self._dump.path}: {reason}.")

    @contextlib.contextmanager
    def _ending_on_error(self) -> Any:
        try:
            yield
        except DumpError:
            self._status = _WRONG_CALL
            raise
