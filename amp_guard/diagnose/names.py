"""The user's names for modules, parameters and buffers."""

import functools
import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from amp_guard.diagnose import variables
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.model_tree import (
    buffer_table,
    is_a,
    names_of,
    outermost,
    owner_of,
    parameter_table,
    unwrap,
    walk,
)

_tops: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


class NameIndex:
    """Works nothing out until asked, since a healthy run needs no names."""

    def __init__(self, given: nn.Module | None, seen: Iterable[nn.Module]) -> None:
        self._given = None if given is None else unwrap(given)
        self.seen = list(seen)

    @functools.cached_property
    def models(self) -> list[nn.Module]:
        models = [] if self._given is None else [self._given]
        for model in self.seen:
            if not any(model in walk(known) for known in models):
                models.append(_top(model))
        return models

    @functools.cached_property
    def modules(self) -> dict[nn.Module, str]:
        return {m: name for model in reversed(self.models) for m, name in names_of(model).items()}

    @functools.cached_property
    def _tensors(self) -> dict[int, tuple[str, torch.Tensor]]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for module, prefix in self.modules.items():
            for key, tensor in (*parameter_table(module).items(), *buffer_table(module).items()):
                if tensor is not None:
                    found.setdefault(id(tensor), (f"{prefix}.{key}".removeprefix("."), tensor))
        return found

    @functools.cached_property
    def _storages(self) -> dict[compat.StorageKey | None, str]:
        tensors = reversed(self._tensors.values())
        return {compat.storage_key(tensor): name for name, tensor in tensors}

    def find_model_of(self, tensor: torch.Tensor | None) -> None:
        """Add the model of a parameter that the step used with no call of it. Call this first."""
        models = [model for model in (self._given, *self.seen) if model is not None]
        known = (parameter for model in models for parameter in model.parameters())
        if not isinstance(tensor, nn.Parameter) or any(p is tensor for p in known):
            return
        if (owner := owner_of(tensor)) is not None:
            self.seen.append(owner)

    def by_module_name(self, peaks: Mapping[nn.Module, float]) -> dict[str, float]:
        return {self.modules[m]: peak for m, peak in peaks.items() if m in self.modules}

    def tensor(self, tensor: torch.Tensor) -> str:
        if id(tensor) in self._tensors:
            return self._tensors[id(tensor)][0]
        return f"parameter{list(tensor.shape)}"

    def storage(self, key: compat.StorageKey | None) -> str | None:
        """Name the parameter or buffer that lives there."""
        return None if key is None else self._storages.get(key)

    def holder(self, key: compat.StorageKey | None) -> str | None:
        """Name the module's attribute, or the user's variable, whose tensor lives there."""

        def lives_there(value: object) -> bool:
            return issubclass(type(value), torch.Tensor) and compat.storage_key(value) == key  # type: ignore[arg-type]

        attributes = {
            f"{prefix or 'model'}.{name}": value
            for module, prefix in self.modules.items()
            for name, value in vars(module).items()
        }
        return variables.find(lives_there, attributes) if key else None

    def variable(self, model: nn.Module) -> str:
        """Return what to write for `model` in advice."""
        if self.models == [model]:
            return "model"

        def is_it(value: object) -> bool:
            return issubclass(type(value), nn.Module) and unwrap(value) is model  # type: ignore[arg-type]

        return variables.find(is_it, {}) or f"<the {type(model).__name__}>"

    def running(self, site: Site) -> nn.Module | None:
        """Return the innermost running module that is part of a model."""
        modules = (unwrap(m) for reference in site.modules if (m := reference()) is not None)
        return next((module for module in modules if module in self.modules), None)

    def module(self, site: Site) -> str | None:
        running = self.running(site)
        if running is None:
            return None
        # Only DDP calls a LightningModule to reach `training_step`: that is not "inside" it.
        redirected = is_a(running, "LightningModule") and not any(
            code.co_name == "forward" and code is getattr(type(running).forward, "__code__", None)
            for code, _ in site.stack
        )
        return None if redirected else self.modules[running]

    def model_of(self, module: nn.Module) -> nn.Module:
        return next(model for model in self.models if module in walk(model))


def _top(model: nn.Module) -> nn.Module:
    top = _tops[model]() if model in _tops else None
    if top is None:
        top = model if is_a(model, "LightningModule") else outermost(model)
        _tops[model] = weakref.ref(top)
    return top
