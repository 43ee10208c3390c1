"""The Lightning callback that applies `keep_float32`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from amp_guard._lightning_base import Callback
from amp_guard.float32.keep import Float32Handle, keep_float32, parse_names


class KeepFloat32(Callback):
    """Keeps the named modules of the LightningModule in float32 while the Trainer runs it.

    ```python
    Trainer(precision="16-mixed", callbacks=[amp_guard.KeepFloat32(["net.blocks.7.attn"])])
    ```
    """

    def __init__(self, names: str | Iterable[str] = ()) -> None:
        self.names = parse_names(names)
        self._handle: Float32Handle | None = None

    def _apply(self, trainer: Any, pl_module: Any) -> None:
        if self._handle is None:
            self._handle = keep_float32(pl_module, self.names)

    # Not `setup`, which runs before the module's own `setup` and `configure_model` build it.
    on_fit_start = on_validation_start = on_test_start = on_predict_start = _apply

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove()

    def _remove(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
