"""A numerics guard for PyTorch mixed-precision training."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from amp_guard import vocabulary

if TYPE_CHECKING:
    from amp_guard._audit import audit as audit
    from amp_guard._check import check as check
    from amp_guard._check_numerics import check_numerics as check_numerics
    from amp_guard._keep_float32_callback import KeepFloat32 as KeepFloat32
    from amp_guard._lightning import NumericsGuard as NumericsGuard
    from amp_guard._tensors import all_finite as all_finite
    from amp_guard._tensors import has_inf as has_inf
    from amp_guard._tensors import has_nan as has_nan
    from amp_guard._tensors import tensor_stats as tensor_stats
    from amp_guard._transformers import NumericsGuardCallback as NumericsGuardCallback
    from amp_guard.diffing.result import diff as diff
    from amp_guard.evidence.dump import load_dump as load_dump
    from amp_guard.float32.keep import keep_float32 as keep_float32
    from amp_guard.vocabulary.errors import NumericsError as NumericsError
    from amp_guard.vocabulary.notices import GuardWarning as GuardWarning
    from amp_guard.vocabulary.options import GuardConfig as GuardConfig
    from amp_guard.vocabulary.records import Incident as Incident
    from amp_guard.vocabulary.stats import TensorStats as TensorStats
    from amp_guard.vocabulary.watchpoints import Watch as Watch

# Loaded on first use: each callback needs its trainer, and `amp-guard --help` needs not even torch.
_HOMES = {
    "GuardConfig": "vocabulary.options",
    "GuardWarning": "vocabulary.notices",
    "Incident": "vocabulary.records",
    "KeepFloat32": "_keep_float32_callback",
    "NumericsError": "vocabulary.errors",
    "NumericsGuard": "_lightning",
    "NumericsGuardCallback": "_transformers",
    "TensorStats": "vocabulary.stats",
    "Watch": "vocabulary.watchpoints",
    "all_finite": "_tensors",
    "audit": "_audit",
    "check": "_check",
    "check_numerics": "_check_numerics",
    "diff": "diffing.result",
    "has_inf": "_tensors",
    "has_nan": "_tensors",
    "keep_float32": "float32.keep",
    "load_dump": "evidence.dump",
    "tensor_stats": "_tensors",
}


def _render_incident(incident: Any) -> str:
    return importlib.import_module(f"{__name__}.evidence.page.report").render_cell(incident)


vocabulary.render_incident = _render_incident

if not TYPE_CHECKING:
    __all__ = list(_HOMES)
    if "transformers" not in sys.modules and importlib.util.find_spec("transformers") is None:
        __all__.remove("NumericsGuardCallback")  # Or `from amp_guard import *` would fail.

    def __getattr__(name: str) -> Any:
        if name in ("debugging", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "debugging", "testing"]
