"""How the CPU kernels are compiled: on first use, serially, without the GIL, cached on disk."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import extending

# No kernel allocates or raises, so none needs reference counts or checks for division by zero.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


_DIGEST = _digest()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """An entry point. Not `parallel=True`: that resets torch's thread count and breaks fork."""
    # Numba's cache notices changes to the function's own file alone, not to what it calls.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return compiled
    for name in "load_overload", "save_overload":
        setattr(compiled._cache, name, _ignoring_errors(getattr(compiled._cache, name)))
    return compiled


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call."""
    return extending.register_jitable(**_OPTIONS)(function)


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that emits LLVM IR. Calls omit its first parameter, which Numba's types demand."""
    return extending.intrinsic(function)


def _ignoring_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """A full disk or a damaged cache file should cost a compilation, not the kernel."""

    def attempt(*args: Any) -> Any:
        try:
            return method(*args)
        except Exception:
            return None

    return attempt
