"""Weak references to tensors, for what is remembered from one block to the next.

`Module.to` and `load_state_dict` refuse to swap a tensor that has a weak reference, and they swap
every parameter of an FSDP2 model. Only an open guard can hide its references from them.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from amp_guard.hooks.compat import TensorRef
from amp_guard.hooks.live_objects import live
from amp_guard.hooks.optimizers import live_optimizers
from amp_guard.vocabulary.notices import own_failure

Place = Callable[[], Tensor | None]


class LastingRef:
    """Call it for the tensor, or for None if that is gone. Make one with `lasting_ref`."""

    def __init__(self, tensor: Tensor) -> None:
        self._id = id(tensor)
        self.places: list[Place] = [TensorRef(tensor)]

    def __call__(self) -> Tensor | None:
        for place in self.places:
            if id(tensor := place()) == self._id:
                return tensor
        return None


_refs: weakref.WeakValueDictionary[int, LastingRef] = weakref.WeakValueDictionary()
_new: weakref.WeakSet[LastingRef] = weakref.WeakSet()


def lasting_ref(tensor: Tensor) -> LastingRef:
    reference = _refs.get(id(tensor))
    if reference is None or reference() is not tensor:
        reference = _refs[id(tensor)] = LastingRef(tensor)
        _new.add(reference)
    return reference


def release_members() -> None:
    """From now on, find each parameter and buffer through its module or its optimizer.

    Call as the last guard ends. The search is slow, and is made only if a parameter is new.
    """
    new = {id(tensor): each for each in _new if (tensor := each()) is not None}
    if not any(isinstance(each(), nn.Parameter) for each in new.values()):
        return
    _new.clear()
    places = defaultdict(list)
    try:
        for tensor, place in _places():
            if id(tensor) in new:
                places[id(tensor)].append(place)
    except Exception as error:
        own_failure("the guard's weak references could not be taken off the parameters", error)
    for key, found in places.items():
        new[key].places = found


def _places() -> Iterator[tuple[Any, Place]]:
    for module in live(nn.Module):
        for table in "_parameters", "_buffers":
            for name, tensor in vars(module).get(table, {}).items():
                yield tensor, partial(_look_up, weakref.ref(module), table, name)
    # While an FSDP2 module is unsharded, only the optimizer has its shards.
    for optimizer in live_optimizers():
        for number, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(group["params"]):
                path = "param_groups", number, "params", index
                yield tensor, partial(_look_up, weakref.ref(optimizer), *path)


def _look_up(owner: weakref.ref[Any], attribute: str, *keys: Any) -> Any:
    try:
        value = getattr(owner(), attribute)
        for key in keys:
            value = value[key]
    except (AttributeError, LookupError, RuntimeError):  # TorchScript's tables raise the last
        return None
    return value
