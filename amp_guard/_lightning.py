"""The Lightning callback."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from amp_guard._lightning_base import Callback
from amp_guard.core import Guard
from amp_guard.core.registry import run_of
from amp_guard.core.run_state import COUNTERS
from amp_guard.hooks.model_tree import unwrap
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.options import GuardConfig, make_config
from amp_guard.vocabulary.records import Hit, Incident

STATE_FORMAT = 1


class NumericsGuard(Callback):
    """Guards whatever the Trainer runs: fit, validate, test and predict.

    ```python
    Trainer(precision="16-mixed", callbacks=[amp_guard.NumericsGuard()])
    ```

    `options` are those of `GuardConfig`, and win over `config`.
    """

    def __init__(
        self, config: GuardConfig | Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self.config = make_config(config, options)
        self._guard = Guard(self.config)
        self._restored: dict[str, int] = {}
        self._logged = -1

    @property
    def incidents(self) -> list[Incident]:
        return self._guard.incidents

    @property
    def hits(self) -> list[Hit]:
        return self._guard.hits

    def metrics(self) -> dict[str, float]:
        """Counters, and the last step's loss scale, gradient norm and float16 headroom."""
        return self._guard.metrics()

    @property
    def state_key(self) -> str:
        return "NumericsGuard"

    def state_dict(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, **self._guard.run.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format") != STATE_FORMAT:
            return warn_once(
                f"the checkpoint's guard state has format {state_dict.get('format')!r}, and this "
                f"version reads {STATE_FORMAT}. Its counters start again from zero."
            )
        self._restored = {name: int(state_dict.get(name, 0)) for name in COUNTERS}
        self._guard.run.load_state_dict(self._restored)

    def __getstate__(self) -> dict[str, Any]:
        """`ddp_spawn` pickles the callback. What is running cannot go along."""
        return {"config": self.config, "counters": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        NumericsGuard.__init__(self, state["config"])
        self.load_state_dict(state["counters"])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Every rank is here, which `log_dir` needs: it broadcasts.
        shared = self.config.sync_ranks and self.config.enabled and not self.config.dump_dir
        folder = trainer.log_dir if shared else trainer.default_root_dir
        self._guard.base_folder = os.fspath(folder or trainer.default_root_dir)

    def _open(self, trainer: Any, pl_module: Any) -> None:
        guard = self._guard
        if guard.active is None:
            guard.model = unwrap(pl_module)
            guard.run = run_of(guard.model)
            guard.run.load_state_dict(self._restored)
            guard.open(judges_leftovers=False)
        self._restored = {}
        guard.set_step(trainer.global_step)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _open

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: Any, **named: Any) -> None:
        self._guard.set_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **named: Any) -> None:
        step, every = trainer.global_step, self.config.log_every
        if self._logged < 0 or step < self._logged:
            self._logged = max(step - 1, 0)
        if self.config.enabled and step // every > self._logged // every:
            self._logged = step
            metrics = {f"amp_guard/{name}": float(v) for name, v in self.metrics().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step - 1)

    def _check_outputs(
        self, trainer: Any, pl_module: Any, outputs: Any, *batch: Any, **named: Any
    ) -> None:
        self._guard.check_outputs(outputs)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _check_outputs

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        try:
            self._guard.close(error)
        finally:
            self._guard.model = None
