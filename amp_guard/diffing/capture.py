"""Gathers one step's sketches and settings as the step runs."""

import numbers
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from amp_guard import measure
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diffing.sketching import CallScans, Scans, eps_of
from amp_guard.diffing.steps import Step
from amp_guard.hooks import model_tree, tf32
from amp_guard.hooks.optimizers import state_of
from amp_guard.replay.calls import RecordedCall, Slot, ancestors
from amp_guard.state import generators
from amp_guard.trace.nested import tensors_in

# These choose a kernel, and not the arithmetic.
_NO_SETTINGS = frozenset({"foreach", "fused", "capturable", "differentiable"})
_PRUNE_EVERY = 64


class Names:
    """Names a run's modules. Those of its second model begin with `model2`, and so on."""

    def __init__(self) -> None:
        self._prefixes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._count = 0

    def of(self, model: nn.Module) -> dict[nn.Module, str]:
        if model not in self._prefixes:
            self._count += 1
            self._prefixes[model] = f"model{self._count}." if self._count > 1 else ""
        prefix = self._prefixes[model]
        return {m: (prefix + name).strip(".") for m, name in model_tree.names_of(model).items()}


class _Call(NamedTuple):
    recorded: RecordedCall
    scans: CallScans
    random: dict[str, int]
    drawn: set[str]


class StepCapture:
    """Owns a step's record until its scans have been read."""

    def __init__(self, names: Names) -> None:
        self.scans, self.modules = Scans(), dict[nn.Module, str]()
        self._step, self._names = Step(0), names
        self._calls: list[_Call] = []
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._models: list[nn.Module] = []
        self._weights: set[str] = set()
        self.parameters: dict[str, Tensor] = {}
        """Those that are updated."""
        self._scale = 1.0

    def before_model(self, view: StepView, call: RecordedCall, args: Any, kwargs: Any) -> None:
        self._meet_models(view, has_run=False)
        if not len(self._calls) % _PRUNE_EVERY and not view.recording.gaps:
            self._calls = [each for each in self._calls if not each.recorded.dropped]
        owner = getattr(call.function, "__self__", call.function)
        name = "compiled function"
        if isinstance(owner, nn.Module):
            name = self.modules.get(model_tree.unwrap(owner), name)
        scans = CallScans(name, self._sizes)
        self._calls.append(_Call(call, scans, _random_states(call), set()))
        slots = ((t, view.recording.reference(t)) for t in tensors_in([args, kwargs]))
        made = {id(t) for t, slot in slots if isinstance(slot, Slot) and slot.call.from_model}
        scans.add_arguments({f"argument {n}": each for n, each in enumerate(args)} | kwargs, made)

    def after_module(self, module: nn.Module, result: Any) -> None:
        if self._calls and module in self.modules and model_tree.unwrap(module) is module:
            call = self._calls[-1]
            root = call.recorded.function
            if not (isinstance(root, nn.Module) and module is model_tree.unwrap(root)):
                call.scans.add_module(self.modules[module], result)

    def after_model(self, recorded: RecordedCall, result: Any) -> None:
        if self._calls and (call := self._calls[-1]).recorded is recorded:
            call.scans.add_result(result)
            now = _random_states(recorded)
            call.drawn.update(name for name, state in call.random.items() if now.get(name) != state)

    def _meet_models(self, view: StepView, *, has_run: bool) -> None:
        if view.models.keys() <= self.modules.keys():
            return
        index = view.names()
        for model in dict.fromkeys(index.model_of(each) for each in view.models):
            if model not in self._models:
                self._models.append(model)
                self.modules |= (modules := self._names.of(model))
                self._add_weights(self._members(modules, has_buffers=not has_run))
                self._step.modes |= {n: mode for m, n in modules.items() if (mode := _mode(m))}

    def _members(self, modules: dict[nn.Module, str], *, has_buffers: bool) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for module, prefix in modules.items():
            buffers = model_tree.buffer_table(module).items() if has_buffers else ()
            for key, tensor in (*model_tree.parameter_table(module).items(), *buffers):
                if tensor is not None and model_tree.unwrap(module) is module:
                    name = f"{prefix}.{key}".removeprefix(".")
                    first, _ = found.setdefault(id(tensor), (name, tensor))
                    if first != name and isinstance(tensor, nn.Parameter):
                        self._step.ties[name] = first
        return dict(found.values())

    def _add_weights(self, tensors: dict[str, Tensor]) -> None:
        self.scans.add("weights", {n: t for n, t in tensors.items() if n not in self._weights})
        self._weights.update(tensors)

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        self._meet_models(view, has_run=True)
        # A second optimizer steps with no call of its model.
        modules = self.modules or {
            m: name for model in view.names().models for m, name in self._names.of(model).items()
        }
        names = {id(t): name for name, t in self._members(modules, has_buffers=False).items()}
        own = view.trainable() if update is None else update.parameters
        names = {id(p): names.get(id(p), f"parameter {n}") for n, p in enumerate(own)}
        self.parameters = {names[id(p)]: p for p in own}
        self._add_weights(self.parameters)
        found = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        self.scans.add("gradients", found)
        if update is not None:
            self._scale = update.gradients.pending_scale if update.gradients else 1.0
            self._add_optimizer(update, names)

    def _add_optimizer(self, update: UpdateView, names: dict[int, str]) -> None:
        optimizer, step = update.optimizer, self._step
        keys, state = state_of(optimizer, update.parameters)
        tensors = {f"{names[owner]}.{key}": t for (owner, key), t in zip(keys, state, strict=True)}
        # A number on a device comes back as a sketch, and `finished` makes a number of it again.
        for parameter in update.parameters:
            entry = getattr(optimizer, "state", {}).get(parameter)
            count = entry.get("step") if isinstance(entry, dict) else None
            if isinstance(count, Tensor):
                tensors[f"{names[id(parameter)]}.step"] = count
            elif isinstance(count, numbers.Real):
                step.counts[f"{names[id(parameter)]}.step"] = float(count)
        self.scans.add("state", tensors)
        known = {"lr", *getattr(optimizer, "defaults", ())} - _NO_SETTINGS
        for number, group in enumerate(optimizer.param_groups):
            settings = dict(_flat((key, value) for key, value in group.items() if key in known))
            held = {f"{number} {k}": v for k, v in settings.items() if isinstance(v, Tensor)}
            self.scans.add("settings", held)
            members = [names[id(p)] for p in group["params"] if id(p) in names]
            step.groups.append(({k: _setting(v) for k, v in settings.items()}, members))

    def after_update(self, view: StepView) -> Step:
        """Return the step, less the tables. Its scans are then all queued."""
        step, figures, calls = self._step, view.record(), self._trained_calls(view)
        self.scans.add("updated", self.parameters)
        step.number, step.backwards, step.skipped = view.number, view.backwards, view.skipped
        step.loss, step.loss_scale, step.grad_norm = figures.loss, view.loss_scale, view.grad_norm
        step.compiled = has_compiled_code(view, (each.recorded for each in calls))
        dtypes = [p.dtype for p in self.parameters.values() if p.grad is not None]
        dtypes += [dtype for each in calls for _, dtype in each.recorded.modes.autocast]
        step.eps = max([self.product_eps(), *map(eps_of, dtypes), *(c.scans.eps for c in calls)])
        self.scans.parts += (part for call in calls for part in call.scans.parts)
        drawn = set().union(*(call.drawn for call in calls))
        step.generators = {n: (s, n in drawn) for c in calls[:1] for n, s in c.random.items()}
        self._calls, self._models, self.modules, self.parameters = [], [], {}, {}
        return step

    def product_eps(self) -> float:
        """Return that of float32 products, which torch may compute with fewer digits."""
        layers = any(isinstance(m, _ConvNd | nn.RNNBase) for m in self.modules)
        devices = {each.device.type for each in self.parameters.values()}
        return max((tf32.eps(device, has_layers=layers) for device in devices), default=0.0)

    def _trained_calls(self, view: StepView) -> list[_Call]:
        """Leave out those that no backward went back to, as in validation with gradients on."""
        trained = trained_calls(view)
        kept = [call for call in self._calls if call.recorded in trained]
        return kept if kept and not view.recording.gaps else self._calls

    def finished(self) -> Step:
        """Call once the scans have been read."""
        step = self._step
        step.tables = self.scans.tables(self._scale)
        for name, sketch in step.tables.pop("settings", {}).items():
            number, _, key = name.partition(" ")
            step.groups[int(number)][0][key] = sketch.sums[0]
        for name, sketch in list(step.state.items()):
            if name.endswith(".step") and sketch.shape in ((), (1,)):
                step.counts[name] = step.state.pop(name).sums[0]
        return step


def trained_calls(view: StepView) -> set[RecordedCall]:
    calls = view.recording.calls
    return ancestors(calls, {call for call in calls if call.is_backward})


def has_compiled_code(view: StepView, calls: Iterable[RecordedCall]) -> bool:
    has_function = any(call.is_compiled_function for call in calls)
    return has_function or any(map(model_tree.is_compiled, view.roots()))


def _mode(module: nn.Module) -> str | None:
    if isinstance(module, _DropoutNd):
        return f"dropout of {module.p:g}" if module.training and module.p else "no dropout"
    if isinstance(module, _NormBase) and module.track_running_stats:
        return "train mode" if module.training else "eval mode"
    return None


def _random_states(call: RecordedCall) -> dict[str, int]:
    own = call.random.generators if call.random else []
    labels = ["torch", *(f"cuda:{n}" for n in range(len(torch.cuda.default_generators)))]
    labels += [f"generator {n} of the model" for n in range(1, len(own) - len(labels) + 1)]
    with measure.hidden():
        states = [*generators.host_state(), *map(generators.state_of, own)]
        plain = (np.asarray(each) if isinstance(each, Tensor) else each for each in states)
        hashes = (zlib.crc32(generators.state_bytes(each)) for each in plain)
        return dict(zip(["Python", "NumPy", *labels], hashes, strict=False))


def _flat(settings: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    for key, value in settings:
        if isinstance(value, tuple | list):
            yield from ((f"{key}[{number}]", each) for number, each in enumerate(value))
        else:
            yield key, value


def _setting(value: Any) -> Any:
    if isinstance(value, str):
        return f"text with the hash {zlib.crc32(value.encode(errors='replace')):08x}"
    if value is None or isinstance(value, bool):
        return value
    return float(value) if isinstance(value, numbers.Real) else f"a {type(value).__name__}"
