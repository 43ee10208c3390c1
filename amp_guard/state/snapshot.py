"""One copy of a run's weights, buffers and optimizer state, in host memory."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.hooks.lasting_refs import LastingRef, lasting_ref
from amp_guard.hooks.model_tree import buffer_table, walk
from amp_guard.state.host_copy import HostCopier, Pair, host_buffer
from amp_guard.state.tensors import is_copyable, overwrite

_SEQUENCES = (list, tuple, deque)


class Trained(Protocol):
    """What a run trains."""

    @property
    def optimizers(self) -> Mapping[Any, set[str]]:
        """Each optimizer, with the keys of its groups that a rollback puts back."""

    def weights(self) -> list[Tensor]: ...


@dataclass(slots=True)
class _Saved:
    """A tensor's values. Of a sharded one, only this rank's."""

    parts: list[Tensor]
    device: torch.device | None
    """Where to make the tensor anew. None for a subclass, which can only be written in place."""

    def write_into(self, tensor: object) -> bool:
        targets = parts_of(tensor) if isinstance(tensor, Tensor) else []
        if not targets or list(map(_layout, targets)) != list(map(_layout, self.parts)):
            return False
        for target, values in zip(targets, self.parts, strict=True):
            overwrite(target, values)
        return True


class _CannotRebuild(Exception):
    pass


class Snapshot:
    """Owns its host buffers, and uses them again for the next copy."""

    step = 0
    """It is the state as this step began."""

    def __init__(self, copier: HostCopier) -> None:
        self._copier = copier
        self._host: dict[Hashable, list[Tensor]] = {}
        self._spare: dict[Hashable, list[Tensor]] = {}
        self._pairs: list[Pair] = []
        self._weights: dict[int, tuple[LastingRef, _Saved]] = {}
        self._buffers: weakref.WeakKeyDictionary[nn.Module, dict[str, _Saved]]
        self._buffers = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[dict[Any, Any], list[Any]]]
        self._optimizers = weakref.WeakKeyDictionary()
        """Each one's state, with ids in place of parameters, and its groups' settings."""

    def take(self, step: int, trained: Trained, models: Iterable[nn.Module]) -> None:
        self.step, self._spare, self._host, self._weights = step, self._host, {}, {}
        self._buffers.clear()
        self._optimizers.clear()
        try:
            self.add(trained.weights(), trained, models)
        finally:
            self._spare = {}

    def add(self, weights: list[Tensor], trained: Trained, models: Iterable[nn.Module]) -> None:
        """Take in what has not been trained since `step`, and so is still as it was then."""
        for module in (part for model in models for part in walk(model)):
            if buffer_table(module) and module not in self._buffers:
                self._buffers[module] = {
                    name: self._save(tensor, (id(module), name))
                    for name, tensor in buffer_table(module).items()
                    if tensor is not None and parts_of(tensor)
                }
        # The next forward pass writes buffers, so those cannot be copied beside it.
        self._copier.copy(self._take_pairs())
        for weight in weights:
            self._weights[id(weight)] = lasting_ref(weight), self._save(weight, id(weight))
        for optimizer in trained.optimizers:
            self._add_state(optimizer, weights)
        self._copier.start(self._take_pairs())

    def restore(self, trained: Trained) -> None:
        """In place, since wrappers, compiled code and CUDA graphs hold on to the tensors."""
        self._copier.finish()
        for weight, saved in self._live_weights():
            saved.write_into(weight)
        for module, buffers in self._buffers.items():
            for name, saved in buffers.items():
                # One with another shape is a cache that its module has made anew.
                saved.write_into(compat.member(buffer_table(module), name))
        for optimizer, (state, groups) in self._optimizers.items():
            self._restore_state(getattr(optimizer, "state", {}), state)
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                for key in trained.optimizers[optimizer] & group.keys():
                    _restore_entry(group, key, settings, key)

    def peaks(self) -> list[tuple[Tensor, float, float]]:
        """Each weight, with its largest magnitude in the snapshot and now."""
        self._copier.finish()
        triples = [
            (weight, before, now)
            for weight, saved in self._live_weights()
            for before, now in zip(saved.parts, parts_of(weight), strict=False)
        ]
        weights, before, now = zip(*triples, strict=True) if triples else ((), (), ())
        scans = (measure.scan_peaks(tensors).peaks.tolist() for tensors in (before, now))
        return list(zip(weights, *scans, strict=True))

    def values(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Each weight and buffer that `restore` would write, with the parts that it would get."""
        self._copier.finish()
        found = [(weight, saved.parts) for weight, saved in self._live_weights()]
        for module, buffers in self._buffers.items():
            for name, saved in buffers.items():
                if (buffer := compat.member(buffer_table(module), name)) is not None:
                    found.append((buffer, saved.parts))
        return [
            (t, p) for t, p in found if list(map(_layout, parts_of(t))) == list(map(_layout, p))
        ]

    def _live_weights(self) -> Iterator[tuple[Tensor, _Saved]]:
        for reference, saved in self._weights.values():
            if (weight := compat.revive(reference)) is not None:
                yield weight, saved

    def _add_state(self, optimizer: Any, weights: list[Tensor]) -> None:
        state, owner = getattr(optimizer, "state", {}), id(optimizer)
        keys: list[Any] = [weight for weight in weights if weight in state]
        if optimizer not in self._optimizers:
            keys = [key for key in state if not isinstance(key, Tensor) or id(key) in self._weights]
            groups = [
                {k: self._freeze(v, (owner, n, k)) for k, v in group.items() if k != "params"}
                for n, group in enumerate(optimizer.param_groups)
            ]
            self._optimizers[optimizer] = {}, groups
        for key in keys:
            name = _name_of(key)
            self._optimizers[optimizer][0][name] = self._freeze(state[key], (owner, name))

    def _restore_state(self, state: dict[Any, Any], saved: dict[Any, Any]) -> None:
        weights = (weight for weight, _ in self._live_weights() if id(weight) in saved)
        for key in dict.fromkeys([*state, *weights]):
            if not isinstance(key, Tensor) or id(key) in self._weights:
                _restore_entry(state, key, saved, _name_of(key))

    def _freeze(self, value: Any, path: tuple[Hashable, ...]) -> Any:
        """Containers are copied. Any other object is kept as it is, and is not rolled back."""
        if isinstance(value, Tensor):
            return self._save(value, path)
        if isinstance(value, dict):
            return {key: self._freeze(item, (*path, key)) for key, item in value.items()}
        if type(value) in _SEQUENCES:
            return _like(value, [self._freeze(item, (*path, n)) for n, item in enumerate(value)])
        return value

    def _save(self, tensor: Tensor, key: Hashable) -> _Saved:
        parts = parts_of(tensor)
        device = tensor.device if type(tensor) in compat.PLAIN_TYPES else None
        if not parts:
            # A sparse one, such as SGD's momentum for an embedding, changes its size.
            is_sparse = tensor.layout is not torch.strided
            return _Saved([tensor.detach().to("cpu", copy=True)] if is_sparse else [], device)
        buffers = self._spare.pop(key, [])
        if list(map(_layout, buffers)) != list(map(_layout, parts)):
            buffers.clear()
            buffers += map(host_buffer, parts)
        self._host[key] = buffers
        self._pairs += zip(buffers, parts, strict=True)
        return _Saved(buffers, device)

    def _take_pairs(self) -> list[Pair]:
        pairs, self._pairs = self._pairs, []
        return pairs

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffers in self._host.values() for buffer in buffers)


def parts_of(tensor: Any) -> list[Tensor]:
    """The dense tensors that hold this rank's values. Empty if they cannot all be written."""
    tensor = compat.local(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        found = [parts_of(each) for each in inner if isinstance(each, Tensor)]
        return [part for parts in found for part in parts] if all(found) else []
    if nn.parameter.is_lazy(tensor):
        return []
    with compat.no_torch_function():
        tensor = tensor.detach()
    return [tensor] if is_copyable(tensor) else []


def _restore_entry(live: dict[Any, Any], key: Any, saved: dict[Any, Any], name: Any) -> None:
    """What did not exist then is removed, and the optimizer makes it again."""
    try:
        if name in saved:
            live[key] = _thaw(saved[name], live.get(key))
            return
    except _CannotRebuild:
        pass
    live.pop(key, None)


def _thaw(saved: Any, live: Any) -> Any:
    """`live` with the values of `saved`, or where that cannot be, a new object."""
    if isinstance(saved, _Saved):
        if saved.write_into(live) or (not saved.parts and live is not None):
            return live
        if saved.device is None or not saved.parts:
            raise _CannotRebuild
        with torch.inference_mode(False):
            return saved.parts[0].to(saved.device, copy=True)
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        values = {key: _thaw(item, live.get(key)) for key, item in saved.items()}
        live.clear()
        live.update(values)
        return live
    if type(saved) in _SEQUENCES:
        items = (
            live if type(live) is type(saved) and len(live) == len(saved) else [None] * len(saved)
        )
        return _like(saved, list(map(_thaw, saved, items)))
    return saved


def _like(sequence: Any, items: list[Any]) -> Any:
    return deque(items, sequence.maxlen) if type(sequence) is deque else type(sequence)(items)


def _name_of(key: Any) -> Hashable:
    return id(key) if isinstance(key, Tensor) else ("entry", key)


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
