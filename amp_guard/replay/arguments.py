"""Objects that a model is called with and may change, such as a key-value cache or a graph."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.replay.errors import ReplayError
from amp_guard.state.generators import GENERATORS
from amp_guard.trace.nested import ATOMS

_DEPTH, _WIDEST = 4, 512
_CHANGED = "the step has changed a tensor inside an argument of the model"


class ObjectState:
    """An object's attributes as they were before a call. `keep` says how a tensor is held."""

    __slots__ = ("_attributes", "_object")

    def __init__(self, value: Any, attributes: dict[str, Any]) -> None:
        self._object, self._attributes = value, attributes

    @classmethod
    def of(cls, value: Any, keep: Callable[[Tensor], Any], depth: int = _DEPTH) -> Any:
        kind = type(value)
        if kind in ATOMS or not depth:
            return value
        if isinstance(value, Tensor):
            return keep(value)
        if kind is list or kind is tuple:
            fits = len(value) <= _WIDEST
            return kind([cls.of(item, keep, depth - 1) for item in value]) if fits else value
        if kind is dict:
            fits = len(value) <= _WIDEST
            return {k: cls.of(v, keep, depth - 1) for k, v in value.items()} if fits else value
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict or not is_object(value):
            return value
        return cls(value, {k: cls.of(v, keep, depth - 1) for k, v in attributes.items()})

    @classmethod
    def rebuild(cls, past: Any, resolve: Callable[[Any], Any], now: Any = None) -> Any:
        """A private copy of what `of` was given, as it was then. `now` is what has become of it."""
        kind = type(past)
        if kind is cls:
            present = vars(past._object)  # noqa: SLF001
            attributes = cls.rebuild(past._attributes, resolve, present)  # noqa: SLF001
            twin = copy.copy(past._object)  # noqa: SLF001
            if twin is not past._object:  # noqa: SLF001
                vars(twin).clear()
                vars(twin).update(attributes)
            return twin
        if kind is PastTensor:
            return past.get(now)
        if kind is dict:
            now = now if type(now) is dict else {}
            return {key: cls.rebuild(item, resolve, now.get(key)) for key, item in past.items()}
        if kind is list or kind is tuple:
            now = dict(enumerate(now)) if type(now) is kind else {}
            return kind([cls.rebuild(item, resolve, now.get(n)) for n, item in enumerate(past)])
        return resolve(past)


class PastTensor:
    """Held weakly: keeping each old state of a cache would take many times the cache's memory."""

    __slots__ = ("_shape", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = compat.TensorRef(tensor), compat.version(tensor)
        self._shape = None if tensor.is_nested else tensor.shape

    def get(self, successor: Any) -> Tensor:
        if (tensor := compat.revive(self._tensor)) is not None:
            if compat.version(tensor) != self._version:
                raise ReplayError(_CHANGED)
            return tensor
        shape = self._shape
        if shape is not None and isinstance(successor, Tensor):
            if 0 in shape:
                return successor.new_empty(shape)
            # A cache grows by appending, so its start is what it was.
            if len(shape) == successor.dim():
                grown = [n for n, size in enumerate(shape) if successor.shape[n] != size]
                if len(grown) == 1 and successor.shape[grown[0]] > shape[grown[0]]:
                    start = successor.narrow(grown[0], 0, shape[grown[0]])
                    if measure.is_finite(start):
                        return start
        raise ReplayError(_CHANGED)


def is_object(value: Any) -> bool:
    """Whether it has attributes that `map_tensors` does not reach, and may be copied."""
    plain = Tensor, dict, UserDict, list, tuple, GENERATORS
    return not (isinstance(value, plain) or callable(value)) and hasattr(value, "__dict__")
