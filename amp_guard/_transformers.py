"""The callback for Hugging Face's Trainer, and for the trainers that TRL builds on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "NumericsGuardCallback needs Hugging Face's Trainer: install the `transformers` extra. "
        "For Lightning, use amp_guard.NumericsGuard."
    ) from error

from amp_guard import _loggers
from amp_guard._callback import GuardCallback
from amp_guard.diagnose.position import Position
from amp_guard.hooks.live_objects import running_trainers
from amp_guard.hooks.model_tree import is_a
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.records import Incident

# The Trainer has no hook for an error, nor for the start of an evaluation. So these methods of the
# one Trainer object are wrapped, and the guard is open only inside them. `_run_epoch` serves a
# callback that came by `add_callback`, which first hears of its Trainer once `train` is running.
_STAGES = {"train": "train", "_run_epoch": "train", "evaluate": "validate", "predict": "predict"}
_CONSOLES = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")
_HOOK_KEYWORDS = (
    "model",
    "processing_class",
    "optimizer",
    "lr_scheduler",
    "train_dataloader",
    "eval_dataloader",
)
# Not the class's name: under that, a resume would replace the callback with one built anew.
_STATE_KEY = "amp_guard"


class NumericsGuardCallback(GuardCallback, TrainerCallback):
    """Guards what Hugging Face's Trainer runs: train, evaluate and predict.

    ```python
    Trainer(model, arguments, callbacks=[amp_guard.NumericsGuardCallback()])
    ```

    The options are those of `GuardConfig`, and win over `config`. `on_incident` is called with
    each `Incident`, before any raise.
    """

    _trainer: Any = None
    """While one of its wrapped methods runs."""
    _epoch: int | None = None
    _next_epoch = _steps_in_epoch = 0

    def on_init_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._wrap_methods()

    def _wrap_methods(self) -> None:
        """The Trainer does not hand itself to its callbacks."""
        trainer = next((each for each in running_trainers() if isinstance(each, Trainer)), None)
        if trainer is None or not self.config.enabled:
            return
        wrapped = vars(trainer).setdefault("_amp_guard_callbacks", [])
        if self not in wrapped:
            wrapped.append(self)
            for name in filter(partial(hasattr, trainer), _STAGES):
                method = getattr(trainer, name)
                wrapper = partial(self._run, trainer, name, method)
                setattr(trainer, name, update_wrapper(wrapper, method, updated=()))

    def _run(
        self, trainer: Any, name: str, method: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return method(*args, **named)
        outer, self._trainer = self._trainer, trainer
        position = self._guard.positions.current
        if outer is None and _STAGES[name] != "train":
            self._epoch = None
        try:
            if name != "train":  # That one has yet to build its model and to load its checkpoint.
                self._open()
                self._move_to(_STAGES[name], None if name == "_run_epoch" else 0)
            result = method(*args, **named)
        except BaseException as error:
            self._close_guard(error)
            raise
        finally:
            self._trainer = outer
        if outer is None:
            self._close_guard(None)
        elif position is not None and name != "_run_epoch":
            self._guard.move_to(position._replace(step=trainer.state.global_step))
        return result

    def _open(self) -> None:
        trainer = self._trainer
        folder = trainer.args.output_dir
        # A dump holds batches, and the Trainer uploads all but the names that start with "_".
        pushes = trainer.args.push_to_hub
        self._guard.base_folder = os.path.join(folder, "_not_pushed") if pushes else folder
        self._open_guard(trainer.model, trainer.state.global_step, partial(self._send, trainer))

    def _move_to(self, stage: str, batch_index: int | None) -> None:
        step = self._trainer.state.global_step
        self._guard.move_to(Position(step, stage, self._epoch, batch_index))

    def _next_batch(self) -> None:
        if (position := self._guard.positions.current) and position.batch_index is not None:
            self._guard.move_to(position._replace(batch_index=position.batch_index + 1))

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._wrap_methods()
        if saved := state.stateful_callbacks.get(_STATE_KEY):
            self.load_state_dict(saved)
        # As the Trainer works out where to go on from. Without a length, an epoch is the whole run.
        try:
            batches = len(named["train_dataloader"])
            steps_an_epoch = max(-(-batches // args.gradient_accumulation_steps), 1)
        except TypeError:
            steps_an_epoch = state.max_steps
        self._next_epoch, steps = divmod(state.global_step, steps_an_epoch)
        self._epoch = self._next_epoch
        self._steps_in_epoch = 0 if args.ignore_data_skip else steps
        if self._trainer is not None:
            self._open()
            self._move_to("train", None)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._epoch = self._next_epoch

    def on_epoch_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._next_epoch, self._steps_in_epoch = self._next_epoch + 1, 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._trainer is not None:
            if self._guard.active is None:  # An evaluation has raised, and that was caught.
                self._open()
            self._move_to("train", self._steps_in_epoch * args.gradient_accumulation_steps)
        elif self.config.enabled:
            warn_once(
                "this call of train() is not checked, because NumericsGuardCallback came too late "
                "for this Trainer. Pass it to the Trainer's constructor, as callbacks=[...]."
            )

    def on_substep_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._next_batch()

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._steps_in_epoch += 1
        if self._trainer is not None:
            self._guard.set_step(state.global_step)
            state.stateful_callbacks[_STATE_KEY] = self.state_dict()
            if self._metrics_are_due(state.global_step):
                self._log(self._trainer, self._logged_metrics())

    def on_prediction_step(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._guard.check_outputs(())
        self._next_batch()

    def on_log(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        """A healthy run's history gains keys and no entries, as programs count on its entries."""
        if self._logged == state.global_step and "loss" in named["logs"] and state.log_history:
            state.log_history[-1].update(self._logged_metrics())

    def on_train_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._close_guard(None)

    def _log(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Not by `trainer.log`, which prints, cancels the step's own log and resets TRL's means."""
        handler = trainer.callback_handler
        given = trainer.args, trainer.state, trainer.control
        named = {name: getattr(handler, name) for name in _HOOK_KEYWORDS}
        for callback in handler.callbacks:
            if callback is not self and not is_a(callback, *_CONSOLES):
                with _loggers.sending(callback):
                    callback.on_log(*given, logs=dict(metrics), **named)

    def _send(self, trainer: Any, incident: Incident) -> None:
        state, metrics = trainer.state, self._logged_metrics()
        state.stateful_callbacks[_STATE_KEY] = self.state_dict()
        state.log_history.append({**metrics, "step": state.global_step})
        self._log(trainer, metrics)
        if state.is_world_process_zero and _loggers.is_news(incident):
            for callback in trainer.callback_handler.callbacks:
                with _loggers.sending(callback):
                    _send_message(callback, incident)


def _send_message(callback: Any, incident: Incident) -> None:
    if is_a(callback, "TensorBoardCallback") and callback.tb_writer is not None:
        _loggers.to_tensorboard(callback.tb_writer, incident)
    elif is_a(callback, "WandbCallback"):
        import wandb

        table = wandb.Table(**_loggers.wandb_table(incident))
        wandb.log({_loggers.TAG: table, "train/global_step": incident.step})
