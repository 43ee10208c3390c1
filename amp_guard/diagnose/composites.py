"""Finds the torch function that wrote a NaN or an infinity of its own, which no user handed it."""

import contextlib
import math
import os
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from amp_guard.diagnose.diagnosis import Cause, Diagnosis
from amp_guard.experiments import ReplayError, StepRunner, Variant
from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import Site
from amp_guard.trace.events import Birth, BirthKind

_TORCH = os.path.dirname(torch.__file__) + os.sep


class _Callee(TorchFunctionMode):
    """Notes what the user's code calls at one place, unless it passes a non-finite number."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self._place = _users_place(site)
        self.name: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        site, kwargs = call_sites.here(), kwargs or {}
        if _users_place(site) == self._place:
            inner = site.stack[: site.stack.index(self._place)] if self._place else []
            own = [c for c, _ in inner if not call_sites.is_call_wrapper(c.co_filename)]
            given = (*args, *kwargs.values())
            # A module of torch.nn passes on the numbers that it was built with.
            if own and not own[-1].co_filename.startswith(f"{_TORCH}nn{os.sep}"):
                self.name = own[-1].co_qualname
            elif not all(math.isfinite(each) for each in given if type(each) is float):
                self.name, self._place = None, None
            elif any(isinstance(each, torch.Tensor) for each in given):
                self.name = getattr(func, "__name__", "").removeprefix("linalg_").strip("_")
        return func(*args, **kwargs)


def with_composite(found: Diagnosis, birth: Birth, runner: StepRunner) -> Diagnosis:
    """Return the diagnosis with that function as its op, if there is one."""
    constant = birth.mask or birth
    is_handed = constant.kind is BirthKind.DELIBERATE or bool(constant.event.constants)
    # A mask that attention makes for itself comes from the user's.
    is_attention = any(word in (found.op or "") for word in ("softmax", "attention"))
    if not is_handed or is_attention or constant.source or constant.event.origin.phase != "forward":
        return found
    site = constant.event.origin.site
    callee = _Callee(site)
    with contextlib.suppress(ReplayError):
        if not runner.with_all_ranks:
            runner.run(Variant(backward=False), [], inside=callee)
    if not (name := callee.name) or name == constant.event.info.name.strip("_"):
        return found
    said = f"{name} returns this value by itself, for inputs that it has no finite result for"
    if _users_place(birth.event.origin.site) != _users_place(site):
        return found.adding(explanation=[said])
    return found.charged_to(name, f"{name} made it").replace(
        cause=Cause.INVALID,
        explanation=[said],
        advice=[f"keep the inputs of {name} inside its domain"],
        is_from_constant=False,
    )


def _users_place(site: Site) -> Any:
    return next((each for each in site.stack if call_sites.is_users(each[0].co_filename)), None)
