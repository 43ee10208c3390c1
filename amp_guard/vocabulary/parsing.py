"""Reads option values as people type them in Python, YAML and overrides, or says why not."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from amp_guard.vocabulary.errors import OptionError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def nearest(word: object, choices: Iterable[str]) -> str:
    """The tail of an error message: the closest valid choice, then all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(str(word).lower(), choices, n=1, cutoff=0.5)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Valid choices: {', '.join(choices)}."


def plain(value: Any) -> Any:
    """Turn OmegaConf's containers, and any other mapping or sequence, into dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [plain(item) for item in value]
    return value


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def boolean(key: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise OptionError(f"{key}={value!r} is not valid. Valid choices: true, false.")
    return _TRUTH[word]


def number(key: str, value: object, least: float = -math.inf) -> float:
    result = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            result = float(value)
    if not result >= least:
        bound = f" of {least:g} or more" if least > -math.inf else ""
        raise OptionError(f"{key}={value!r} is not valid. It takes a number{bound}.")
    return result


def integer(key: str, value: object, least: int = 0) -> int:
    with contextlib.suppress(OptionError):
        if (result := number(key, value, least)).is_integer():
            return int(result)
    raise OptionError(f"{key}={value!r} is not valid. It takes a whole number from {least} up.")


def choice(key: str, value: object, choices: Sequence[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise OptionError(f"{key}={value!r} is not valid. {nearest(value, choices)}")
    return word


def items(value: object) -> list[Any]:
    """A list, one item where a list is due, or text such as `a,b` and `[a, b]`."""
    if is_none(value):
        return []
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        return [part.strip().strip("'\"") for part in text.split(",") if part.strip()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple) else [value]
