"""The Lightning callback."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from amp_guard import _loggers
from amp_guard._callback import GuardCallback
from amp_guard._guard import Guard
from amp_guard._lightning_base import Callback
from amp_guard._saves_on_exception import check_saves_on_exception
from amp_guard.diagnose.position import Position
from amp_guard.hooks.lightning_results import LoggedValues, metrics_in
from amp_guard.hooks.model_tree import is_a
from amp_guard.vocabulary.records import Incident


class NumericsGuard(GuardCallback, Callback):
    """Guards whatever the Trainer runs: fit, validate, test and predict.

    ```python
    Trainer(precision="16-mixed", callbacks=[amp_guard.NumericsGuard()])
    ```

    The options are those of `GuardConfig`, and win over `config`. `on_incident` is called with
    each `Incident`, before any raise.
    """

    _means: _EpochMeans | None = None
    """Only while the guard is open, and only if its options can drop a step."""
    _global_step: int | None = None
    """As it last was."""

    @property
    def state_key(self) -> str:
        return "NumericsGuard"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Every rank is here, which `log_dir` needs: it broadcasts.
        shared = self.config.sync_ranks and self.config.enabled and not self.config.dump_dir
        folder = trainer.log_dir if shared else trainer.default_root_dir
        # Another logger's folder may be its store, in which MLflow takes any folder for its own.
        if not is_a(trainer.logger, "TensorBoardLogger", "CSVLogger"):
            folder = trainer.default_root_dir
        self._guard.base_folder = os.fspath(folder or trainer.default_root_dir)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # `fit` hands its DataLoader's workers their first indices before `on_train_start`. Nothing
        # is checked yet: the model's summary runs it on an example that may be uninitialised.
        send = partial(self._send, trainer)
        self._open_guard(pl_module, trainer.global_step, send, checks=False)

    def _open(self, trainer: Any, pl_module: Any) -> None:
        self._open_guard(pl_module, self._step(trainer), partial(self._send, trainer))
        self._move_to(trainer, None)
        if self._means is None and self.config.enabled and self.config.can_drop:
            self._means = _EpochMeans(self._guard, metrics_in(pl_module))

    on_train_start = on_validation_start = on_test_start = on_predict_start = _open

    def _move_to(self, trainer: Any, batch_idx: int | None, loader: int | None = None) -> None:
        stage = "validate" if trainer.sanity_checking else trainer.state.stage.value
        epoch = trainer.current_epoch if trainer.state.fn == "fit" else None
        self._guard.move_to(Position(self._step(trainer), stage, epoch, batch_idx, loader))

    def _step(self, trainer: Any) -> int:
        """Lightning's count, unless that stands still, as it does for a bare optimizer's steps."""
        is_still, self._global_step = trainer.global_step == self._global_step, trainer.global_step
        return self._guard.run.step if is_still else trainer.global_step

    def _batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loop = getattr(trainer, "_active_loop", None)
        loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
        is_one_of_several = not trainer.training and (dataloader_idx or len(loaders) > 1)
        if is_a(getattr(loop, "_data_fetcher", None), "_DataLoaderIterDataFetcher"):
            # The step fetches its own batch, so `batch_idx` is that of the one before.
            batch_idx = 0 if batch is None else batch_idx + 1
        self._move_to(trainer, batch_idx, dataloader_idx if is_one_of_several else None)
        if self._means is not None and not trainer.predicting:
            self._guard.unchecked(self._means.begin_batch, trainer)

    on_train_batch_start = on_validation_batch_start = _batch_start
    on_test_batch_start = on_predict_batch_start = _batch_start

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **named: Any) -> None:
        if self._means is not None:
            self._guard.unchecked(self._means.end_batch, trainer)
        if self._metrics_are_due(max(trainer.global_step, self._guard.run.step)):
            self._log(trainer)

    def _check_outputs(
        self, trainer: Any, pl_module: Any, outputs: Any, *batch: Any, **named: Any
    ) -> None:
        self._guard.check_outputs(outputs)
        if self._means is not None and not trainer.predicting:
            self._guard.unchecked(self._means.end_batch, trainer)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _check_outputs

    def _epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._means is not None:
            self._guard.unchecked(self._means.end_epoch, trainer)

    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _epoch_end

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._guard.move_to(Position(self._step(trainer), "train", trainer.current_epoch, None))

    def _send(self, trainer: Any, incident: Incident) -> None:
        if trainer.is_global_zero:
            self._log(trainer, incident)

    def _log(self, trainer: Any, incident: Incident | None = None) -> None:
        # As `self.log` does, count batches and not optimizers' steps.
        step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
        metrics = self._logged_metrics()
        for logger in trainer.loggers:
            with _loggers.sending(logger):
                logger.log_metrics(metrics, step=step)
                if incident is not None:
                    _send_message(logger, incident)
                    logger.save()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.config.enabled:
            check_saves_on_exception(trainer)
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        self._means = self._global_step = None
        self._close_guard(error)


def _send_message(logger: Any, incident: Incident) -> None:
    if not _loggers.is_news(incident):
        return
    if is_a(logger, "TensorBoardLogger"):
        _loggers.to_tensorboard(logger.experiment, incident)
    elif is_a(logger, "WandbLogger"):
        logger.log_text(_loggers.TAG, step=incident.step, **_loggers.wandb_table(incident))
    elif is_a(logger, "CSVLogger"):
        # Text in metrics.csv would break the programs that read it as numbers.
        _loggers.to_text_file(logger.log_dir, incident)


class _EpochMeans:
    """Keeps what was logged before a step, to go back to if the step is dropped.

    Validation runs inside a training epoch, so each has its own entry, under `trainer.training`.
    """

    def __init__(self, guard: Guard, metrics: list[Any]) -> None:
        self._guard, self._metrics = guard, metrics
        self._before: dict[bool, tuple[LoggedValues, int, int]] = {}
        """With the step and the count of drops at that time."""
        self._dropped: dict[bool, LoggedValues] = {}
        """Hooks that run after ours may yet log values of the step that was dropped."""

    def begin_batch(self, trainer: Any) -> None:
        training, step, drops = trainer.training, self._guard.run.step, self._drops(trainer)
        if dropped := self._dropped.pop(training, None):
            dropped.restore()
        before = self._before.get(training)
        if not (training and before and before[1] == step):  # else it is accumulating
            self._before[training] = LoggedValues(trainer, self._metrics), step, drops

    def end_batch(self, trainer: Any) -> None:
        before = self._before.get(trainer.training)
        if before is not None and self._drops(trainer) > before[2]:
            self._dropped[trainer.training] = self._before.pop(trainer.training)[0]
            before[0].restore()

    def end_epoch(self, trainer: Any) -> None:
        self._before.pop(trainer.training, None)
        if dropped := self._dropped.pop(trainer.training, None):
            dropped.restore()

    def _drops(self, trainer: Any) -> int:
        return self._guard.run.dropped_steps if trainer.training else self._guard.dropped_batches
