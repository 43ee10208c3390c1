"""What a watchpoint asks for. Conditions, parameters and defaults are MindSpore's, plus `spike`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

from amp_guard.vocabulary import parsing
from amp_guard.vocabulary.errors import OptionError

TARGETS = ("loss", "outputs", "grads", "params", "buffers")
ACTIONS = ("warn", "raise", "skip")
CHANGE_CONDITIONS = ("change_too_large", "change_too_small", "not_changed")

_DEFAULTS = {"match": "*", "action": "warn", "every": 1, "start": 0}
_KEYS = ("condition", "target", *_DEFAULTS)
_BOUNDS = {"range_start_inclusive": -math.inf, "range_end_inclusive": math.inf}
_RATIO_GT, _RATIO_LT = "abs_mean_update_ratio_gt", "abs_mean_update_ratio_lt"


@dataclass(frozen=True)
class _Condition:
    limits: tuple[str, ...] = ()
    """Named `<statistic>_<gt|lt|ge>`. The watch hits when any that is given does."""
    fallback: Mapping[str, float] = field(default_factory=dict)
    """The limit in force when none is given."""
    settings: Mapping[str, float] = field(default_factory=dict)
    """The other parameters, with their defaults."""
    targets: tuple[str, ...] = TARGETS
    target: str = "grads"


def _limits(statistics: str, *relations: str) -> tuple[str, ...]:
    return tuple(f"{name}_{relation}" for name in statistics.split() for relation in relations)


_change = partial(_Condition, targets=("params",), target="params")
_ALL_ZERO = {"zero_percentage_ge": 100.0}
_CONDITIONS = {
    "has_nan": _Condition(),
    "has_inf": _Condition(),
    "overflow": _Condition(),
    "threshold": _Condition(_limits("max min max_min mean sd", "gt", "lt")),
    "init": _Condition(("zero_percentage_ge", "max_gt", "min_lt"), _ALL_ZERO, target="params"),
    "too_large": _Condition(_limits("abs_mean max min mean", "gt")),
    "too_small": _Condition(_limits("abs_mean max min mean", "lt")),
    "all_zero": _Condition(("zero_percentage_ge",), _ALL_ZERO),
    "change_too_large": _change((_RATIO_GT,), {_RATIO_GT: 0.1}, {"epsilon": 1e-9}),
    "change_too_small": _change((_RATIO_LT,), {_RATIO_LT: 1e-4}, {"epsilon": 1e-9}),
    "not_changed": _change(settings={"rtol": 1e-5, "atol": 1e-8, "equal_nan": False}),
    "range": _Condition(_limits("range_percentage max_min", "lt", "gt"), settings=_BOUNDS),
    "spike": _Condition(
        settings={"factor": 5.0, "sigma": 6.0, "window": 50, "warmup": 10},
        targets=("loss", "grads"),
        target="loss",
    ),
}


class Watch:
    """A condition on some of a run's tensors, and what to do when it holds.

    >>> Watch("too_large", target="grads", match="blocks.*", action="warn", max_gt=10)
    Watch('too_large', target='grads', match='blocks.*', max_gt=10.0)

    `target` is `loss`, `outputs`, `grads`, `params` or `buffers`. By default it is `params` for
    `init` and the change conditions, `loss` for `spike`, and otherwise `grads`. `match` is a glob
    on whole names, or a list of them. `action` is `warn`, `raise` or `skip`. The watch is evaluated
    at steps `start`, `start + every`, and so on.
    """

    __slots__ = (*_KEYS, "parameters")

    condition: str
    target: str
    match: str | tuple[str, ...]
    action: str
    every: int
    start: int
    parameters: Mapping[str, float]
    """The parameters in force, defaults included."""

    def __init__(
        self,
        condition: str,
        target: str | None = None,
        match: str | list[str] | tuple[str, ...] = "*",
        action: str = "warn",
        every: int = 1,
        start: int = 0,
        **parameters: Any,
    ) -> None:
        condition = parsing.choice("condition", condition, list(_CONDITIONS))
        values = {
            "condition": condition,
            "target": _target(condition, target),
            "match": _globs(match),
            "action": _action(condition, action),
            "every": parsing.integer("every", every, least=1),
            "start": parsing.integer("start", start),
            "parameters": MappingProxyType(_parameters(condition, parameters)),
        }
        for key, value in values.items():
            object.__setattr__(self, key, value)

    @property
    def globs(self) -> tuple[str, ...]:
        return (self.match,) if isinstance(self.match, str) else self.match

    @property
    def limits(self) -> dict[str, float]:
        """The parameters that a statistic is compared with."""
        names = _CONDITIONS[self.condition].limits
        return {key: value for key, value in self.parameters.items() if key in names}

    def due(self, step: int) -> bool:
        return step >= self.start and (step - self.start) % self.every == 0

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `watch=` takes back. It is strict JSON: an infinite limit is text."""
        values = {key: parsing.plain(getattr(self, key)) for key in _KEYS}
        return values | {k: str(v) if math.isinf(v) else v for k, v in self.parameters.items()}

    def _identity(self) -> tuple[object, ...]:
        return (*(getattr(self, key) for key in _KEYS), *self.parameters.items())

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Watch) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __setattr__(self, key: str, value: object) -> None:
        raise AttributeError(f"a Watch cannot be changed; make a new one with another {key}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_mapping, (self.to_dict(),)

    def __repr__(self) -> str:
        usual = {"condition": self.condition, **_DEFAULTS}
        given = {key: value for key, value in self.to_dict().items() if usual.get(key) != value}
        keywords = ", ".join(f"{key}={value!r}" for key, value in given.items())
        return f"Watch({self.condition!r}, {keywords})"


def parse_watches(key: str, value: Any) -> tuple[Watch, ...]:
    """Watches from a list of `Watch`es, flat mappings or bare conditions, or from one of them."""
    watches = []
    for index, item in enumerate(parsing.items(parsing.plain(value))):
        try:
            if isinstance(item, Watch):
                watches.append(item)
            elif isinstance(item, str):
                watches.append(Watch(item))
            elif isinstance(item, Mapping):
                watches.append(_from_mapping(item))
            else:
                raise OptionError(f"{item!r} is neither a Watch nor a mapping of its keys.")
        except OptionError as error:
            raise OptionError(f"{key}[{index}]: {error}") from None
    return tuple(watches)


def _from_mapping(mapping: Mapping[Any, Any]) -> Watch:
    given = {str(k): v for k, v in mapping.items() if k not in ("_target_", "_convert_")}
    if "condition" not in given:
        raise OptionError(
            f"a watch needs the key 'condition', and {given!r} has none. "
            f"Valid conditions: {', '.join(_CONDITIONS)}."
        )
    return Watch(**given)


def _target(condition: str, value: object) -> str:
    rule = _CONDITIONS[condition]
    target = rule.target if parsing.is_none(value) else parsing.choice("target", value, TARGETS)
    if target not in rule.targets:
        raise OptionError(
            f"{condition!r} cannot watch target={target!r}. "
            f"Valid choices: {', '.join(rule.targets)}."
        )
    return target


def _action(condition: str, value: object) -> str:
    action = parsing.choice("action", value, ACTIONS)
    if action == "skip" and condition in CHANGE_CONDITIONS:
        raise OptionError(
            f"action='skip' is not valid for {condition!r}, which is known only after the update. "
            "Valid choices: warn, raise."
        )
    return action


def _globs(value: object) -> str | tuple[str, ...]:
    value = parsing.plain("*" if value is None else value)
    globs = value if isinstance(value, list) else [value]
    # YAML reads the name of a Sequential's child as a number.
    if not globs or any(isinstance(g, bool) or not isinstance(g, str | int) for g in globs):
        raise OptionError(f"match={value!r} is not valid. It takes a glob, or a list of globs.")
    return str(globs[0]) if len(globs) == 1 else tuple(map(str, globs))


def _percentage(key: str, value: object) -> float:
    if not 0 <= (result := parsing.number(key, value)) <= 100:
        raise OptionError(f"{key}={value!r} is not valid. It takes a percentage from 0 to 100.")
    return result


_PARSERS: dict[str, Callable[[str, Any], float]] = {
    **dict.fromkeys(("zero_percentage_ge", *_limits("range_percentage", "lt", "gt")), _percentage),
    **dict.fromkeys(("rtol", "atol", "epsilon", "sigma"), partial(parsing.number, least=0)),
    **dict.fromkeys(("window", "warmup"), partial(parsing.integer, least=2)),
    "factor": partial(parsing.number, least=1),
    "equal_nan": parsing.boolean,
}


def _parameters(condition: str, raw: Mapping[str, Any]) -> dict[str, float]:
    rule = _CONDITIONS[condition]
    names = (*rule.limits, *rule.settings)
    for key in raw:
        if key not in names:
            choices = parsing.nearest(key, (*names, *_KEYS[1:]))
            raise OptionError(f"{condition!r} has no parameter {key!r}. {choices}")
    given = {
        key: _PARSERS.get(key, parsing.number)(key, value)
        for key, value in raw.items()
        if not parsing.is_none(value)
    }
    values = {**rule.settings, **given}
    if rule.limits and given.keys().isdisjoint(rule.limits):
        if not rule.fallback:
            raise OptionError(f"{condition!r} needs at least one of: {', '.join(rule.limits)}.")
        values |= rule.fallback
    if condition == "range":
        _check_range(given, *(values[key] for key in _BOUNDS))
    if condition == "spike" and values["warmup"] > values["window"]:
        if "warmup" in given:
            raise OptionError(
                f"warmup={given['warmup']} must not exceed window={values['window']}."
            )
        values["warmup"] = values["window"]
    return {key: values[key] for key in names if key in values}


def _check_range(given: Mapping[str, float], low: float, high: float) -> None:
    if low > high:
        raise OptionError(f"range_start_inclusive={low:g} is above range_end_inclusive={high:g}.")
    if any("percentage" in key for key in given) and given.keys().isdisjoint(_BOUNDS):
        raise OptionError(
            "a range percentage needs range_start_inclusive, range_end_inclusive, or both."
        )
