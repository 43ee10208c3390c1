"""What the user's bytecode shows of plain Python. It is slow, so ask only about a bad value."""

import dis
import functools
import inspect
import math
from types import CodeType, FrameType
from typing import Any

from amp_guard.hooks.call_sites import Site, is_users

_TESTS = frozenset({"isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num"})
_TESTS |= {"nanmean", "nansum", "nanmax", "nanmin", "nanmedian"}
_WORDS = frozenset({"inf", "-inf", "+inf", "infinity", "-infinity", "nan"})
_CONVERTERS = ("tensor", "as_tensor", "from_numpy", "asarray", "new_tensor")


def tests_numbers(frame: FrameType) -> bool:
    """Whether the frame's function calls `math.isnan`, `numpy.isfinite` or one of their kin."""
    if _TESTS.isdisjoint(frame.f_code.co_names):
        return False
    loaded: object = None
    for each in dis.get_instructions(frame.f_code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded = frame.f_globals.get(each.argval)
            if each.argval in _TESTS and getattr(loaded, "__module__", "") != "torch":
                return True
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _TESTS:
            if getattr(loaded, "__name__", None) in ("math", "numpy"):
                return True
        else:
            loaded = None
    return False


@functools.lru_cache(maxsize=64)
def step_tests_gradients(kind: Any) -> bool:
    """Whether an optimizer's `step`, or a method that it names, reads `.grad` and tests numbers."""
    if kind.__module__.startswith("torch.optim"):
        return False
    names = _names_in(getattr(kind, "step", None))
    for name in list(names):
        names |= _names_in(inspect.getattr_static(kind, name, None))
    return "grad" in names and not _TESTS.isdisjoint(names)


def _names_in(function: object) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    codes = [] if code is None else [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    return {name for each in codes for name in each.co_names}


def spells_non_finite(site: Site) -> bool:
    """Whether the user's statement has `inf` or `nan` written in it."""
    return any(
        word.strip().lower() in _WORDS
        if isinstance(word, str)
        else isinstance(word, float) and not math.isfinite(word)
        for word in _words(site)
    )


def converter(site: Site) -> str:
    """The function by which the user's statement makes a tensor of Python or NumPy data."""
    names = [word for word in _words(site) if isinstance(word, str)]
    named = (name for name in names if name in _CONVERTERS or name.endswith("Tensor"))
    return next(named, "tensor")


def _words(site: Site) -> list[object]:
    """The names and constants on the lines of the innermost call that is the user's."""
    entry: tuple[CodeType, int] | None = next(
        (each for each in site.stack if is_users(each[0].co_filename)), None
    )
    if entry is None:
        return []
    instructions = [each for each in dis.get_instructions(entry[0]) if each.positions]
    call = [each.positions for each in instructions if each.offset <= entry[1]][-1:]
    if not (call and call[0] and call[0].lineno and call[0].end_lineno):
        return []
    lines = range(call[0].lineno, call[0].end_lineno + 1)
    return [e.argval for e in instructions if e.positions and (e.positions.lineno or 0) in lines]
