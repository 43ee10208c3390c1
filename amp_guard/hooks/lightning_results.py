"""Takes a dropped step's values back out of what `self.log` and torchmetrics have gathered."""

from typing import Any

from torch import Tensor, nn

from amp_guard.hooks.model_tree import is_a

# A larger state, such as FID's covariance, would take too long to copy on every step.
_MOST_ELEMENTS = 2**18


def metrics_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_a(module, "Metric")]


class LoggedValues:
    """The running loop's sums as they are now, and the states of `metrics`."""

    def __init__(self, trainer: Any, metrics: list[Any]) -> None:
        self._results = trainer._results
        self._latest = trainer._logger_connector._callback_metrics
        self._latest_before = dict(self._latest)
        # Lightning replaces these tensors and never writes into them, so they need no copy.
        self._sums = {
            key: {name: getattr(item, name) for name in item._defaults}
            for key, item in self._results.items()
        }
        self._states = [
            (metric, metric._update_count, _copied(metric.metric_state)) for metric in metrics
        ]

    def restore(self) -> None:
        """Can be called again, for what later hooks have logged of the same step."""
        for key, item in self._results.items():
            for name, value in self._sums.get(key, item._defaults).items():
                setattr(item, name, value.to(getattr(item, name).device, copy=True))
            item._forward_cache = item._computed = None
            for name in (item.meta.name, item.meta.forked_name(on_step=True)):
                if name in self._latest_before:
                    self._latest[name] = self._latest_before[name]
                else:
                    self._latest.pop(name, None)
        while self._states:
            metric, updates, state = self._states.pop()
            metric._update_count, metric._computed = updates, None
            for name, value in state.items():
                if isinstance(value, Tensor):
                    setattr(metric, name, value)
                else:
                    del getattr(metric, name)[value:]


def _copied(state: dict[str, Any]) -> dict[str, Tensor | int]:
    """A list only grows, so its length is enough."""
    if any(isinstance(each, Tensor) and each.numel() > _MOST_ELEMENTS for each in state.values()):
        return {}
    return {
        name: value.clone() if isinstance(value, Tensor) else len(value)
        for name, value in state.items()
    }
