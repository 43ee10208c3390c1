"""Sees an update that makes new weights from what `autograd.grad` returned, as `w = w - lr * g`."""

from typing import Any

from torch import Tensor

from amp_guard.hooks.compat import TensorRef
from amp_guard.replay.calls import RecordedCall
from amp_guard.trace.nested import tensors_in


class Rebinding:
    """Follows the calls after one differentiation, until each of its weights has a successor."""

    def __init__(self, call: RecordedCall, args: Any, kwargs: Any) -> None:
        self.call = call
        weights = tensors_in(args[1] if len(args) > 1 else kwargs.get("inputs"))
        self.weights = {id(weight): (TensorRef(weight), weight.shape) for weight in weights}
        """Those that have none yet."""
        self._from_gradients = {call}
        self._from_weight: dict[RecordedCall, int] = {}

    def is_update(self, call: RecordedCall, args: Any, result: Any) -> bool:
        """Return whether the call joins a weight and a gradient in a tensor of their shape."""
        given = (
            id(each) for each in args if self.weights.get(id(each), (type(None),))[0]() is each
        )
        earlier = (self._from_weight.get(parent) for parent in call.parents)
        key = next((each for each in (*given, *earlier) if each in self.weights), None)
        if not self._from_gradients.isdisjoint(call.parents):
            self._from_gradients.add(call)
        if key is None or not isinstance(result, Tensor) or result.shape != self.weights[key][1]:
            return False
        if call not in self._from_gradients:
            self._from_weight[call] = key
            return False
        del self.weights[key]
        return True
