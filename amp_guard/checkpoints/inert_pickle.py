"""Reads a pickle as plain data. It imports nothing that the pickle names, and calls none of it."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any


class Inert:
    """Stands for any class, function or object in a pickle, and keeps what it was given."""

    name: str
    """Of the class or function, with its module."""
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    """What was assigned by key, as to an `OrderedDict`."""
    elements: list[Any]
    """What was appended or added, as to a `deque`."""

    def __new__(cls, /, *args: Any, **named: Any) -> "Inert":
        # A pickle makes an object by `kind.__new__(kind, ...)`, and here `kind` is an instance.
        if isinstance(cls, Inert):
            return cls(*args, **named)
        self = super().__new__(cls)
        self.name, self.args = args[0], args[1:]
        self.state, self.items, self.elements = None, named, []
        return self

    def __call__(self, /, *args: Any, **named: Any) -> "Inert":
        return Inert(self.name, *args, **named)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.elements.extend(values)

    def append(self, value: Any) -> None:
        self.elements.append(value)

    add = append


# The Python version: the C one allocates its memo by index, so one damaged byte can cost gigabytes.
class _Unpickler(pickle._Unpickler):  # noqa: SLF001
    def find_class(self, module: str, name: str) -> Inert:
        return Inert(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        # The inherited method would hand out real objects from the process's cache.
        self.append(Inert(f"extension {code}"))  # type: ignore[attr-defined]


def read_pickle(file: IO[bytes], persistent: Callable[[Any], None] = lambda key: None) -> Any:
    """The next pickle in `file`. A persistent id is an `Inert`, and is passed to `persistent`."""

    def load(key: Any) -> Inert:
        persistent(key)
        return Inert("persistent", key)

    # Python 2 wrote text and bytes alike.
    unpickler = _Unpickler(file, encoding="utf-8", errors="replace")
    unpickler.persistent_load = load  # type: ignore[method-assign, assignment]
    return unpickler.load()
