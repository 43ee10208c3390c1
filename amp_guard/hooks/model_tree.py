"""Which module is the user's model, and what its parts are called."""

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, call, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import nn

from amp_guard.hooks import compat, patches
from amp_guard.hooks.live_objects import live

Table = dict[str, Any]
"""A module's `_buffers` or `_parameters`. TorchScript's have only some of a dict's methods."""
AttributePlace = tuple[weakref.ref[nn.Module], str | None, str]
"""A module, the attribute under which it keeps a plain object if it does, and a tensor's name."""

_children, _buffers, _parameters = map(attrgetter, ("_modules", "_buffers", "_parameters"))
_name, _values = attrgetter("__name__"), methodcaller("values")
LARGEST_ATTRIBUTE = 2**20
"""Elements of a tensor that is kept because a module has it as a plain attribute."""
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_LIGHTNING = ("lightning", "pytorch_lightning")
# A wrapper's class, and the attribute under which it keeps what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def is_a(module: object, *class_names: str) -> bool:
    """`isinstance` for classes that we must not import."""
    return any(map(class_names.__contains__, map(_name, type(module).__mro__)))


@functools.lru_cache(maxsize=1024)
def _wrapped_name(kind: type) -> str | None:
    return next(
        (_WRAPPERS[cls.__name__] for cls in kind.__mro__ if cls.__name__ in _WRAPPERS), None
    )


def _wrapped(module: nn.Module) -> nn.Module | None:
    name = _wrapped_name(type(module))  # type: ignore[arg-type]
    return None if name is None else module._modules.get(name)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, torch.compile and Fabric."""
    while _wrapped_name(type(model)) and (inner := _wrapped(model)) is not None:  # type: ignore[arg-type]
        model = inner
    return model


def wrappers_of(module: nn.Module) -> list[nn.Module]:
    """`module` and those inside it, for as long as they are wrappers."""
    inner = _wrapped(module)
    return [] if inner is None else [module, *wrappers_of(inner)]


def names_of(model: nn.Module) -> dict[nn.Module, str]:
    """Each module's name as `named_modules()` spells it, less the wrappers' prefixes."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if module in names:
            return
        names[module] = name
        inner = _wrapped(module)
        for key, child in module._modules.items():
            if child is not None:
                visit(child, name if inner is not None else f"{name}.{key}".removeprefix("."))

    visit(model, "")
    return names


def walk(model: nn.Module) -> list[nn.Module]:
    """`list(model.modules())` level by level, at a fifth of the cost."""
    found: list[nn.Module] = []
    seen, level = {id(None), id(model)}, [model]
    while level:
        found += level
        tables = filter(None, map(_children, level))
        level = []
        for table in tables:
            for child in table.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    level.append(child)
    return found


class ModelOutline:
    """A model's structure, which it takes far less time to verify than to walk again.

    It holds modules weakly. It does not notice a child that was added to a leaf or by
    `ModuleList.insert`, or a parameter that has been frozen.
    """

    def __init__(self, model: nn.Module) -> None:
        parts = walk(model)
        patches.outlined.update(zip(map(id, parts), parts, strict=True))
        self.parts = list(map(weakref.ref, parts))
        self._containers = [weakref.ref(part) for part in parts if part._modules]
        self._buffer_tables: list[Table] = list(map(_buffers, parts))
        tables = list(map(_parameters, parts))
        self._frozen_tables = [t for t in tables if any(map(_is_frozen, t.values()))]
        tensors = (t for table in self._buffer_tables + tables for t in table.values())
        self._has_lazy = any(map(nn.parameter.is_lazy, tensors))
        buffers = (t for table in self._buffer_tables for t in table.values())
        self.has_lazy_buffers = self._has_lazy and any(map(nn.parameter.is_lazy, buffers))
        self.unset_buffers = [
            (table, name) for table in self._buffer_tables for name, t in table.items() if t is None
        ]
        self.find_attributes()
        self._tables = [*filter(None, self._buffer_tables), *self._frozen_tables]
        self._signature, self._registrations = self._read(), patches.registrations

    def find_attributes(self) -> None:
        parts = (part for part in map(call, self.parts) if part is not None)
        self.attributes = [place for part in parts for place in _tensor_attributes(part)]

    def is_current(self) -> bool:
        if self._has_lazy:
            return False
        if self._registrations == patches.registrations:
            return True
        self._registrations = patches.registrations
        try:
            return self._read() == self._signature
        except AttributeError:  # a container is gone
            return False

    def untrained(self) -> Iterator[tuple[Table, str, torch.Tensor, bool]]:
        """The place of each buffer and frozen parameter, and whether it is a buffer."""
        for tables, is_buffer in (self._buffer_tables, True), (self._frozen_tables, False):
            for table in tables:
                for name, tensor in table.items():
                    wanted = tensor is not None if is_buffer else _is_frozen(tensor)
                    if wanted and not (nn.parameter.is_lazy(tensor) or compat.is_packed(tensor)):
                        yield table, name, tensor, is_buffer

    def _read(self) -> object:
        children = map(_values, map(_children, map(call, self._containers)))
        return (
            list(map(id, chain.from_iterable(children))),
            sum(map(len, self._buffer_tables)),
            list(map(type, chain.from_iterable(map(_values, self._tables)))),
        )


def own_attributes(module: nn.Module) -> list[str]:
    """Return the names of its plain attributes, less those that torch gives every module."""
    return [name for name in vars(module) if name not in _OF_EVERY_MODULE]


def _tensor_attributes(module: nn.Module) -> Iterator[AttributePlace]:
    attributes = vars(module)
    for name in own_attributes(module):
        value = attributes[name]
        if type(value) is torch.Tensor:
            yield weakref.ref(module), None, name
        elif type(value).__dictoffset__ and not (
            callable(value) or isinstance(value, torch.Tensor)
        ):
            inner = object.__getattribute__(value, "__dict__").items()
            yield from ((weakref.ref(module), name, k) for k, v in inner if type(v) is torch.Tensor)


def _is_frozen(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and not parameter.requires_grad


# Functions, because `keep_float32` calls them in compiled code, and dynamo refuses an attrgetter.
def child_table(module: nn.Module) -> Table:
    return module._modules


def buffer_table(module: nn.Module) -> Table:
    return module._buffers


def parameter_table(module: nn.Module) -> Table:
    return module._parameters


def own_parameters(module: nn.Module) -> Iterable[torch.Tensor | None]:
    return module._parameters.values()


def has_parameters(module: nn.Module, trainable: bool = False) -> bool:
    for parameter in module._parameters.values():
        if parameter is not None and (not trainable or parameter.requires_grad):
            return True
    for child in module._modules.values():
        if child is not None and has_parameters(child, trainable):
            return True
    return False


def is_redirected(module: nn.Module) -> bool:
    """Lightning reaches `training_step` through the wrapper's `forward`, which it has replaced."""
    forward = vars(unwrap(module)).get("forward")
    return forward is not None and getattr(forward, "__module__", "").startswith(_LIGHTNING)


def needs_all_ranks(models: Iterable[nn.Module]) -> bool:
    """Whether a forward pass of these models talks to other ranks."""
    for module in (module for model in models for module in walk(model)):
        if is_a(module, "FSDPModule", "FullyShardedDataParallel"):
            return True
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            return torch.distributed.is_initialized()
        if any(compat.is_sharded(parameter) for parameter in module._parameters.values()):
            return True
    return False


def is_compiled(model: nn.Module) -> bool:
    return any(
        is_a(module, "OptimizedModule") or vars(module).get("_compiled_call_impl")
        for module in walk(model)
    )


def calling_model(root: nn.Module) -> nn.Module:
    """The outermost module that holds `root` and has a method on the stack, else `root`.

    `generate()`, `training_step()` and a direct `forward()` call a model's children and never
    the model.
    """
    model = unwrap(root)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = compat.first_local(frame)
            if isinstance(caller, nn.Module) and any(part is model for part in walk(caller)):
                model = unwrap(caller)
        frame = frame.f_back
    return model


def owner_of(parameter: torch.Tensor) -> nn.Module | None:
    """The model that holds `parameter`. Slow: it asks the garbage collector."""
    for module in live(nn.Module):
        if any(own is parameter for own in vars(module).get("_parameters", {}).values()):
            return outermost(module)
    return None


def outermost(module: nn.Module) -> nn.Module:
    """The top of the largest tree that `module` hangs in. Slow: it asks the garbage collector.

    A loop may call `model.encoder(x)` and `model.head(h)`, and never show us `model`.
    """
    parents: dict[int, list[nn.Module]] = {}
    for parent in live(nn.Module):
        for child in vars(parent).get("_modules", {}).values():
            parents.setdefault(id(child), []).append(parent)
    above = [module]
    for member in above:
        above += [parent for parent in parents.get(id(member), ()) if parent not in above]
    return unwrap(max(above, key=lambda member: len(walk(member))))
