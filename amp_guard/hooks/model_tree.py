"""Which module is the user's model, and what its parts are called."""

import gc
import sys
from collections.abc import Iterable
from types import FrameType

import torch
from torch import nn

from amp_guard.hooks import compat

# A wrapper's class, and the attribute under which it keeps what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def is_a(module: object, *class_names: str) -> bool:
    """`isinstance` for classes that we must not import."""
    return any(cls.__name__ in class_names for cls in type(module).__mro__)


def _wrapped(module: nn.Module) -> nn.Module | None:
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS:
            return module._modules.get(_WRAPPERS[cls.__name__])
    return None


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, torch.compile and Fabric."""
    while (inner := _wrapped(model)) is not None:
        model = inner
    return model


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
    """`list(model.modules())` in another order, at a fifth of the cost: it runs on every step."""
    found = [model]
    seen = {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def has_parameters(module: nn.Module) -> bool:
    if any(parameter is not None for parameter in module._parameters.values()):
        return True
    return any(child is not None and has_parameters(child) for child in module._modules.values())


def is_trainable(module: nn.Module) -> bool:
    if any(p is not None and p.requires_grad for p in module._parameters.values()):
        return True
    return any(child is not None and is_trainable(child) for child in module._modules.values())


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
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and any(part is model for part in walk(caller)):
                model = unwrap(caller)
        frame = frame.f_back
    return model


def owner_of(parameter: torch.Tensor) -> nn.Module | None:
    """The model that holds `parameter`. Slow: it asks the garbage collector."""
    for module in _every_module():
        if any(own is parameter for own in vars(module).get("_parameters", {}).values()):
            return outermost(module)
    return None


def _every_module() -> list[nn.Module]:
    # Not isinstance: it would wake up lazy proxies by asking for their `__class__`.
    return [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]


def outermost(module: nn.Module) -> nn.Module:
    """The top of the largest tree that `module` hangs in. Slow: it asks the garbage collector.

    A loop may call `model.encoder(x)` and `model.head(h)`, and never show us `model`.
    """
    parents: dict[int, list[nn.Module]] = {}
    for parent in _every_module():
        for child in vars(parent).get("_modules", {}).values():
            parents.setdefault(id(child), []).append(parent)
    above = [module]
    for member in above:
        above += [parent for parent in parents.get(id(member), ()) if parent not in above]
    return unwrap(max(above, key=lambda member: len(walk(member))))
