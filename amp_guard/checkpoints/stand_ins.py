"""Lets `weights_only` loading step over the settings that trainers save beside the tensors.

Lightning checkpoints often hold an argparse or OmegaConf object, which `weights_only` refuses.
Each name below is read as an inert stand-in: nothing is imported, and none of its code runs.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

# The unpickler sets items on plain dicts only.
_MAPPINGS = ("collections.defaultdict", "*.AttributeDict")
_SETTINGS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "jsonargparse.*Namespace",
    "omegaconf.*",
    "typing.Any",
    "pathlib.*Path",
    "datetime.*",
    "numpy.dtype",
    "numpy.*core.multiarray.scalar",
    *(f"builtins.{name}" for name in ("bool", "dict", "float", "int", "list", "range", "str")),
)


class _Setting:
    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Mapping:
    def __new__(cls, *args: object) -> Any:
        return {}


def stand_ins(names: Iterable[str]) -> tuple[list[Any], list[str]]:
    """Entries for `torch.serialization.safe_globals`, and the names that have no stand-in."""
    entries: list[Any] = []
    refused = []
    for name in sorted(names):
        if any(fnmatchcase(name, pattern) for pattern in _MAPPINGS):
            entries.append((_Mapping, name))
        elif any(fnmatchcase(name, pattern) for pattern in _SETTINGS):
            entries.append((_Setting, name))
        else:
            refused.append(name)
    return entries, refused
