"""Records to strict JSON data and back, with every field checked against its annotation.

JSON has no NaN or infinity. A float field holds them as `"nan"`, `"inf"` and `"-inf"`. Free-form
data, where a string could be a string, holds them as `{"$float": "inf"}`.
"""

import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

Record = TypeVar("Record")

_NON_FINITE = ("nan", "inf", "-inf")
_TAG = "$float"
_SCALAR = str | int | float | bool
# Wide enough for any tensor's integers, narrow enough to convert to a float.
_LARGEST_INTEGER = 2**128


class Malformed(ValueError):
    """The data does not have the shape of the record. The message names the field."""


def encode(value: Any, hint: Any = None) -> Any:
    """Data for `json.dumps(allow_nan=False)`. `hint` is the annotation of the field it is in."""
    if value is None or isinstance(value, bool | str):
        return value
    if dataclasses.is_dataclass(value):
        fields = _hints(typing.cast(Any, type(value)))
        return {name: encode(getattr(value, name), kind) for name, kind in fields.items()}
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        if math.isfinite(number := float(value)):
            return number
        return str(number) if _required(hint) is float else {_TAG: str(number)}
    if isinstance(value, Mapping):
        return {str(key): encode(item, _item_hint(hint)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item, _item_hint(hint)) for item in value]
    return str(value)


def decode(record: type[Record], data: Any) -> Record:
    """Keys that the record lacks are ignored, and fields that the data lacks keep their default."""
    return _decode(data, record, "")


def _decode(data: Any, hint: Any, where: str) -> Any:
    if hint is Any:
        return _untag(data)
    if hint == _SCALAR and isinstance(_untag(data), _SCALAR):
        return _untag(data)
    kind = _required(hint)
    if data is None and kind is not hint:
        return None
    origin = typing.get_origin(kind)
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_record(data, kind, where)
    if origin in (list, tuple) and isinstance(data, list):
        item = _item_hint(kind)
        return origin(_decode(value, item, f"{where}[{i}]") for i, value in enumerate(data))
    if origin is dict and isinstance(data, dict):
        item = _item_hint(kind)
        return {key: _decode(value, item, f"{where}[{key!r}]") for key, value in data.items()}
    if kind is float and (type(data) is float or data in _NON_FINITE):
        return float(data)
    if kind in (int, float) and type(data) is int and abs(data) < _LARGEST_INTEGER:
        return data
    if kind in (str, bool) and type(data) is kind:
        return data
    expected = "object" if dataclasses.is_dataclass(kind) else (origin or kind).__name__
    raise Malformed(f"{where or 'the top level'} should be of type {expected}, not {data!r:.40}")


def _decode_record(data: dict[str, Any], record: Any, where: str) -> Any:
    values = {}
    for field in dataclasses.fields(record):
        place = f"{where}.{field.name}".removeprefix(".")
        if field.name in data:
            values[field.name] = _decode(data[field.name], _hints(record)[field.name], place)
        elif field.default is field.default_factory:  # both are MISSING
            raise Malformed(f"{place} is missing")
    return record(**values)


def _untag(data: Any) -> Any:
    if isinstance(data, list):
        return [_untag(item) for item in data]
    if not isinstance(data, dict):
        return data
    if len(data) == 1 and data.get(_TAG) in _NON_FINITE:
        return float(data[_TAG])
    return {key: _untag(item) for key, item in data.items()}


@functools.cache
def _hints(record: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


def _required(hint: Any) -> Any:
    """`float | None` is `float`."""
    return typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint


def _item_hint(hint: Any) -> Any:
    arguments = [kind for kind in typing.get_args(_required(hint)) if kind is not Ellipsis]
    return arguments[-1] if arguments else Any
