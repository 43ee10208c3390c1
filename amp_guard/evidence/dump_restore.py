"""Reads a dump's step, and puts its state into live models, optimizers and scalers."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard.evidence import dump_format as names
from amp_guard.evidence import dump_step as parts
from amp_guard.evidence.dump_files import read_tensors, read_text
from amp_guard.evidence.dump_json import decode
from amp_guard.evidence.dump_step import SavedOptimizer, SavedStep, shape_of, sharding_of
from amp_guard.evidence.dump_values import unpack
from amp_guard.evidence.location import Location, reading
from amp_guard.hooks import compat, patches
from amp_guard.hooks.optimizers import inner_optimizer, parameters_of
from amp_guard.measure import hidden
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.numbers import listed

_EARLIER = "the dump was written without its step, as by an earlier amp_guard"
# These choose an optimizer's kernel, which depends on the machine.
_KERNEL_SETTINGS = ("fused", "foreach", "capturable")


class StoredStep:
    """The step in a dump's folder. Each file is read when it is first needed."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @functools.cached_property
    def saved(self) -> SavedStep:
        file = self.folder / names.STEP
        with reading(file, "damaged"):
            if file.kind() is None:
                return SavedStep(omitted=dict.fromkeys((parts.BATCHES, parts.WEIGHTS), _EARLIER))
            return decode(SavedStep, json.loads(read_text(file)))

    @functools.cached_property
    def batch_tensors(self) -> dict[str, Tensor]:
        described = self.saved.batch_tensors
        return read_tensors(self.folder / names.BATCHES, described) if described else {}

    @functools.cached_property
    def state_tensors(self) -> dict[str, Tensor]:
        described = self.saved.state_tensors
        return read_tensors(self.folder / names.STATE, described) if described else {}

    def load_tensors(self) -> list[dict[str, Tensor]]:
        return [self.batch_tensors, self.state_tensors]

    def value(self, packed: Any) -> Any:
        """Return a new copy of a batch, or of its indices."""
        with self.using():
            return unpack(packed, self.batch_tensors)

    def set_random(self, packed: Any) -> None:
        if packed is not None:
            with self.using():
                parts.set_random(unpack(packed, self.batch_tensors))

    def set_scale(self, scaler: Any) -> None:
        if self.saved.loss_scale is not None and scaler.is_enabled():
            state = {"scale": self.saved.loss_scale, "_growth_tracker": self.saved.growth_tracker}
            with self.using():
                scaler.load_state_dict(scaler.state_dict() | state)

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """A guard does not see what is done inside, and any failure is a `DumpError`."""
        with (
            reading(self.folder, "its step cannot be put back"),
            patches.unobserved(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield


class Restorer:
    """Pairs live models and optimizers with a dump's. Nothing is written until they are paired."""

    def __init__(self, step: StoredStep) -> None:
        self._step, self._saved = step, step.saved
        self.models: dict[nn.Module, tuple[int, str]] = {}
        """For each, the number of the dump's model, and its own prefix in that."""
        self.optimizers: dict[Optimizer, int] = {}
        self._names: dict[int, str] = {}
        """The name in the dump of each paired parameter, by its id."""

    def pair_model(self, model: nn.Module, trained: bool = True) -> None:
        """Find the dump's model, taking those that are alike in order, or raise `DumpError`."""
        members, saved = parts.parameters_in(model), self._saved.models
        places = [
            (number, prefix)
            for number, each in enumerate(saved)
            for prefix in dict.fromkeys(["", *(f"{name}." for name in each.called if name)])
            if (number, prefix) not in self.models.values()
        ]
        places.sort(key=lambda place: (saved[place[0]].trained != trained, bool(place[1])))
        faults = {place: self._differences(members, *place) for place in places}
        best = min(places, key=lambda place: len(faults[place]), default=None)
        if best is None or faults[best]:
            found = "it has no other model" if best is None else listed(faults[best], 3)
            raise DumpError(
                f"{self._step.folder}: the {type(model).__name__} does not match the dump's "
                f"model: {found}"
            )
        self.models[model] = best
        self._names |= {id(m.tensor): f"model {best[0]}/{best[1]}{m.name}" for m in members}

    def pair_optimizer(self, optimizer: Optimizer) -> None:
        """Find the dump's optimizer by the models paired so far, or raise `DumpError`."""
        own = parameters_of([optimizer])
        known = {self._names[id(p)] for p in own if id(p) in self._names}
        shapes, kind = list(map(shape_of, own)), type(inner_optimizer(optimizer)).__name__
        problem = "none of the dump's has these parameters"
        for number, saved in enumerate(self._saved.optimizers):
            if number in self.optimizers.values():
                continue
            if known.issubset(saved.parameters) and sorted(shapes) == sorted(saved.shapes):
                if saved.type == kind:
                    self.optimizers[optimizer] = number
                    return
                problem = f"the dump's is {saved.type}"
        raise DumpError(
            f"{self._step.folder}: the {kind} does not match the dump's optimizer: {problem}"
        )

    def put_model(self, model: nn.Module) -> None:
        number, prefix = self.models[model]
        tensors, start = self._step.state_tensors, f"model {number}/{prefix}"
        torch.clear_autocast_cache()
        with self._step.using():
            for member in parts.parameters_in(model):
                if (values := tensors.get(start + member.name)) is not None:
                    _write(member.tensor, values)
            for name, buffer, table, key in parts.buffers_in(model):
                if (values := tensors.get(start + name)) is None:
                    continue
                if buffer is None or (type(buffer) is Tensor and buffer.shape != values.shape):
                    # Such as a cache, which the model makes or grows as it runs.
                    like = next(model.parameters(), values) if buffer is None else buffer
                    table[key] = values.to(like.device, copy=True)
                else:
                    _write(buffer, values)

    def put_parameters(self, optimizer: Optimizer, saved: SavedOptimizer) -> None:
        """Put back the parameters that belong to no paired model, by their order."""
        tensors = self._step.state_tensors
        with self._step.using():
            for parameter, name in zip(parameters_of([optimizer]), saved.parameters, strict=True):
                if id(parameter) not in self._names and name in tensors:
                    _write(parameter, tensors[name])

    def put_optimizer(self, optimizer: Optimizer, *, settings: bool = True) -> None:
        """Put back the state. Without `settings` it keeps its own, and follows the schedule."""
        saved = self._saved.optimizers[self.optimizers[optimizer]]
        tensors = self._step.state_tensors
        if parts.OPTIMIZER in self._saved.omitted:
            return
        optimizer = inner_optimizer(optimizer)
        with self._step.using():
            by_name = dict(zip(saved.parameters, saved.state, strict=True))
            state, groups = {}, optimizer.state_dict()["param_groups"]
            numbers = (number for group in groups for number in group["params"])
            for number, parameter, name in zip(
                numbers, parameters_of([optimizer]), saved.parameters, strict=True
            ):
                if values := unpack(by_name[self._names.get(id(parameter), name)], tensors):
                    state[number] = {k: _sharded_like(parameter, v) for k, v in values.items()}
            for group, old in zip(groups, unpack(saved.groups, tensors), strict=False):
                if settings:
                    group.update({k: v for k, v in old.items() if k not in _KERNEL_SETTINGS})
                elif group.get("initial_lr") and old.get("initial_lr"):
                    group["lr"] = old["lr"] * group["initial_lr"] / old["initial_lr"]
            optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _differences(self, members: list[parts.Member], number: int, prefix: str) -> list[str]:
        saved = self._saved.models[number]
        shapes = {
            n.removeprefix(prefix): s for n, s in saved.parameters.items() if n.startswith(prefix)
        }
        found = []
        for name, tensor, _, _ in members:
            shape, split = shapes.pop(name, None), saved.shards.get(prefix + name)
            here = sharding_of(tensor) if compat.is_dtensor(tensor) else "whole"
            if shape is None:
                found.append(f"{name} is not in the dump")
            elif shape != shape_of(tensor) and not nn.parameter.is_lazy(tensor):
                found.append(f"{name} is {list(tensor.shape)} here and {list(shape)} in the dump")
            elif split not in (None, here) and parts.WEIGHTS not in self._saved.omitted:
                found.append(f"{name} is {here} here, and the dump has only the shard {split}")
        return found + [f"{name} is only in the dump" for name in shapes]


def _write(tensor: Any, values: Tensor) -> None:
    """Copy in place with no new version, so that a graph that saved the tensor stays usable."""
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    if compat.is_dtensor(tensor) and compat.local(tensor).shape != values.shape:
        from torch.distributed.tensor import distribute_tensor

        # It was saved whole. Every rank has the values, so none is sent.
        values = distribute_tensor(
            values, tensor.device_mesh, tensor.placements, src_data_rank=None
        )
    with hidden():
        compat.local(tensor).data.copy_(compat.local(values))


def _sharded_like(parameter: Any, value: Any) -> Any:
    is_shard = isinstance(value, Tensor) and value.dim() and compat.is_dtensor(parameter)
    if not is_shard or value.shape != compat.local(parameter).shape:
        return value
    whole = torch.empty_like(parameter, dtype=value.dtype)
    _write(whole, value)
    return whole
