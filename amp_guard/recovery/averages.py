"""Finds the copies that follow the trained weights, such as a moving average."""

from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from amp_guard import measure
from amp_guard.core.view import StepView
from amp_guard.hooks import compat
from amp_guard.hooks.lasting_refs import LastingRef, lasting_ref
from amp_guard.hooks.live_objects import live
from amp_guard.state.tensors import is_copyable
from amp_guard.vocabulary.numbers import listed

_FOUND = -1


class Averages:
    """Owns the tensors that the loop has written and that no optimizer trains.

    One that is written on a second step follows the weights, if it is a parameter, or if there is
    one like it for most of the weights. What is only initialised must never go back.
    """

    def __init__(self) -> None:
        self._first: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        """The step of each storage's first write. `state_dict()` makes new tensors each time."""
        self._parameters: list[LastingRef] = []
        self._others: WeakKeyDictionary[object, tuple[int, ...]] = WeakKeyDictionary()
        """These two have had their second write. The others come with their shapes."""

    def note_write(self, tensor: Tensor, step: int) -> None:
        storage = (key := compat.storage_key(tensor)) and key()
        if storage is None or self._first.setdefault(storage, step) in (step, _FOUND):
            return
        if isinstance(tensor, nn.Parameter):
            self._parameters.append(lasting_ref(tensor))
        elif tensor.is_floating_point():
            self._others[storage] = tuple(tensor.shape)
        self._first[storage] = _FOUND

    @property
    def has_new(self) -> bool:
        return bool(self._parameters or self._others)

    def take_new(self, weights: list[Tensor]) -> list[Tensor]:
        found = [t for t in map(compat.revive, self._parameters) if t is not None]
        shapes = Counter(tuple(weight.shape) for weight in weights)
        others = {id(storage): shape for storage, shape in self._others.items() if shape in shapes}
        self._parameters = []
        self._others.clear()
        if 2 * (Counter(others.values()) & shapes).total() > len(weights):
            # A parameter outlives its aliases, so it comes first.
            for tensor in sorted(_dense(live(Tensor)), key=lambda t: type(t) is Tensor):
                if others.get(key := id(tensor.untyped_storage())) == tuple(tensor.shape):
                    del others[key]
                    found.append(tensor)
        return found


def still_damaged(view: StepView, shapes: set[tuple[int, ...]], limit: float) -> list[str]:
    """Return a line that names the user's tensors of these shapes past the limit, or no line."""
    gradients = {compat.storage_key(p.grad) for p in view.trainable() if p.grad is not None}
    state = (each for o in view.optimizers for each in getattr(o, "state", {}).values())
    moments = (t for each in state if isinstance(each, dict) for t in each.values())
    own = gradients | {compat.storage_key(t) for t in moments if isinstance(t, Tensor)}
    own |= {compat.storage_key(tensor) for tensor, _ in view.recording.alive() if tensor.grad_fn}
    alike = {compat.storage_key(t): t for t in _dense(live(Tensor)) if tuple(t.shape) in shapes}
    bad = [key for key, t in alike.items() if key not in own and not measure.peak(t) <= limit]
    names = sorted(filter(None, map(view.names().holder, bad[:8])))
    quoted = listed([f"`{name}`" for name in names])
    said = f"still damaged: {quoted}. If that is an average of the weights, copy them into it anew"
    return [said] if names else []


def _dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    with measure.hidden():
        plain = (t for t in tensors if type(t) in compat.PLAIN_TYPES and t.is_floating_point())
        return [t for t in plain if t.is_leaf and is_copyable(t.detach())]
