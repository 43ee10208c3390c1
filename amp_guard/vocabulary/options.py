"""The guard's options. One spelling serves keywords, YAML and overrides."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from amp_guard.vocabulary import parsing
from amp_guard.vocabulary.errors import OptionError, first_line
from amp_guard.vocabulary.names import module_matches, op_matches
from amp_guard.vocabulary.watchpoints import Watch, parse_watches

LEVELS = ("abort", "warn", "overflow", "all")
DEPTHS = ("step", "module", "op")
_PADDLE_LEVELS = ("check_nan_inf_and_abort", "check_nan_inf", "check_all_for_overflow", "check_all")
_HYDRA_KEYS = ("_target_", "_convert_", "_recursive_", "_partial_", "_args_", "defaults")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every option, with the types that it may be given in. The entry points take these."""

    enabled: bool = True
    """False installs nothing."""
    level: int | str = 0
    """0 `abort`: dump and raise. 1 `warn`: dump, log, go on. 2 `overflow`: also log wider tensors
    that would not fit float16. 3 `all`: log every tensor looked at."""
    depth: str = "step"
    """`step` and `module` find the op by replay; `op` traces every op as it runs."""
    strict: bool = False
    """Every non-finite op output is an incident, harmful or not. Implies `depth="op"`."""
    skipped_ops: Sequence[str] | str = ()
    """Globs. What is born in these is only counted, unless it would ruin the run."""
    skipped_modules: Sequence[str | int] | str = ()
    """The same, for modules and everything inside them."""
    checked_ops: Sequence[str] | str = ()
    """If given, every other op counts as skipped."""
    steps: Sequence[int] | None = None
    """Check only steps in `[start, stop)`."""
    skip_bad_steps: int = 0
    """How many harmful steps in a row are dropped before `level` applies."""
    min_scale: float = 1.0
    """Gradients that still overflow at this loss scale are an incident."""
    watch: Sequence[Mapping[str, Any] | str | Watch] = ()
    """Watchpoints. One on `outputs` implies at least `depth="module"`."""
    sync_ranks: bool = True
    """Ranks agree before each update. False sends nothing."""
    log_every: int = 50
    """Steps between metrics sent to the Trainer's logger."""
    dump_dir: str | os.PathLike[str] | None = None
    """A path or an fsspec URL. None is `amp_guard_dumps/` under the Trainer's log folder, else
    under the working folder."""
    max_dumps: int = 5
    """Dumps a run; 0 writes none."""
    max_dump_mb: float = 256
    """Tensor bytes a dump, in MiB; 0 writes no tensor values."""
    stack_depth: int = 30
    """Frames kept of each stack."""
    save_state: bool | None = None
    """Weights and optimizer state go into a dump: always, never, or if they fit `max_dump_mb`."""
    from_dump: str | os.PathLike[str] | None = None
    """The run's first step becomes this dump's step, traced at op depth. The run then stops."""
    debugger: bool = False
    """With `from_dump`: `breakpoint()` in the frame of the blamed line."""
    alerts: str = "warn"
    """What a silent fault does: `warn` logs it once, `raise` ends the run, `off` does not look."""
    audit_steps: Sequence[int] | int = ()
    """These steps are audited against float32, op by op. Findings are alerts."""
    log_layers: bool = False
    """Each top-level block's gradient norm, weight peak and update size join the metrics."""
    spikes: bool = False
    """Finite harm, once an experiment has confirmed it, is an incident like any other."""
    recover: int = 0
    """How many repairs may be made in one stretch of trouble before `level` applies.
    Implies `spikes`."""
    snapshot_every: int | None = None
    """Steps between the snapshots that `recover` keeps. None picks it from their cost."""
    record: str | os.PathLike[str] | None = None
    """A folder or an fsspec URL, into which each step's record is written for `amp_guard.diff`."""
    record_steps: Sequence[int] | None = None
    """Record only steps in `[start, stop)`. None is the guard's first 1,000."""


@dataclass(frozen=True)
class GuardConfig(Options):
    """Every option of `check()` and the callbacks, checked on construction."""

    if TYPE_CHECKING:
        # What is left of the wider types once they are parsed.
        level: int = 0
        skipped_ops: Sequence[str] = ()
        skipped_modules: Sequence[str] = ()
        checked_ops: Sequence[str] = ()
        steps: tuple[int, int] | None = None
        watch: Sequence[Watch] = ()
        dump_dir: str | None = None
        from_dump: str | None = None
        audit_steps: tuple[int, ...] = ()
        record: str | None = None
        record_steps: tuple[int, int] | None = None
    else:
        # Named again here, the fields can also be given by position.
        __annotations__ = Options.__annotations__

    def __post_init__(self) -> None:
        for key, parse in _PARSERS.items():
            object.__setattr__(self, key, parse(key, parsing.plain(getattr(self, key))))
        if self.recover:
            object.__setattr__(self, "spikes", True)
        if self.strict:
            object.__setattr__(self, "depth", "op")
        elif self.depth == "step" and any(watch.target == "outputs" for watch in self.watch):
            object.__setattr__(self, "depth", "module")

    @property
    def probes_modules(self) -> bool:
        """Whether each module's output is looked at."""
        return self.depth == "module" or any([watch.target == "outputs" for watch in self.watch])  # noqa: C419

    @property
    def can_drop(self) -> bool:
        skips = self.skip_bad_steps > 0 or self.recover > 0
        return skips or any(watch.action == "skip" for watch in self.watch)

    def require_dump_for_debugger(self) -> None:
        """Not checked on construction, because a guard around this one may have the dump."""
        if self.debugger and not self.from_dump:
            raise OptionError(
                "debugger=True needs from_dump. Run without it until the fault writes a dump, "
                "and then set from_dump=DUMP and debugger=True."
            )

    @property
    def shared_by_ranks(self) -> tuple[tuple[str, str], ...]:
        """The options that decide what a rank sends, as text."""
        return (
            ("recover", "on" if self.recover else "off"),
            ("spikes", "on" if self.spikes else "off"),
            ("snapshot_every", str(self.snapshot_every if self.recover else None)),
            ("watch", "set" if self.watch else "not set"),
        )

    def covers(self, step: int) -> bool:
        return self.steps is None or self.steps[0] <= step < self.steps[1]

    def skips(self, op: str | None, module: str | None, phase: str = "forward") -> bool:
        """Whether the op and module lists pass over what is born here.

        In backward, `sqrt_grad` names the derivative of `sqrt`, as it does in log lines.
        """
        names = [] if op is None else [op, f"{op}_grad"] if phase == "backward" else [op]
        if any(op_matches(name, self.skipped_ops) for name in names):
            return True
        if module_matches(module, self.skipped_modules):
            return True
        checked = any(op_matches(name, self.checked_ops) for name in names)
        return bool(self.checked_ops and names) and not checked

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `config=` takes back."""
        values = {key: getattr(self, key) for key in _PARSERS}
        return parsing.plain({**values, "watch": [watch.to_dict() for watch in self.watch]})


def make_config(config: object, options: Mapping[str, Any]) -> GuardConfig:
    """Merge a config object or mapping with keywords, which win."""
    if isinstance(config, GuardConfig):
        given = {key: getattr(config, key) for key in _PARSERS}
    elif config is None or isinstance(config, Mapping):
        given = parsing.plain(config or {})
    else:
        hint = ""
        if isinstance(config, str):
            # Hydra sets the bare string when it cannot find a config group.
            hint = " If this came from `+guard=...`, Hydra did not find amp_guard's presets."
        raise OptionError(f"config must be a GuardConfig or a mapping, not {config!r}.{hint}")
    if given and options.keys() >= _PARSERS.keys():
        # LightningCLI passes every keyword, those that nobody set too.
        chosen, defaults = make_config(None, options).to_dict(), GuardConfig().to_dict()
        options = {key: options[key] for key in _PARSERS if chosen[key] != defaults[key]}
    merged = {key: value for key, value in {**given, **options}.items() if key not in _HYDRA_KEYS}
    for key in merged:
        if key not in _PARSERS:
            raise OptionError(f"unknown option {key!r}. {parsing.nearest(key, _PARSERS)}")
    return GuardConfig(**merged)


def parse_level(key: str, value: object) -> int:
    word = str(value.value if isinstance(value, enum.Enum) else value).strip().lower()
    for spellings in ("0123", LEVELS, _PADDLE_LEVELS):
        if word in list(spellings):
            return spellings.index(word)
    hint = " To turn the guard off, set enabled=false." if word in ("false", "off") else ""
    choices = parsing.nearest(value, [*LEVELS, *"0123"])
    raise OptionError(f"{key}={value!r} is not valid. {choices}{hint}")


def _globs(key: str, value: object) -> tuple[str, ...]:
    names = []
    for item in parsing.items(value):
        if callable(item) and hasattr(item, "__name__") and key != "skipped_modules":
            item = item.__name__
        # YAML reads the name of a Sequential's child as a number.
        if isinstance(item, bool) or not isinstance(item, str | int):
            raise OptionError(f"{key} takes a list of names or globs, and {item!r} is neither.")
        names.append(str(item))
    return tuple(names)


def _steps(key: str, value: object) -> tuple[int, int]:
    ranged = isinstance(value, range) and value.step == 1
    pair = [value.start, value.stop] if ranged else parsing.items(value)  # type: ignore[attr-defined]
    if len(pair) == 2:
        start, stop = (parsing.integer(key, end) for end in pair)
        if start < stop:
            return start, stop
    raise OptionError(f"{key}={value!r} is not valid. It takes [start, stop] with start < stop.")


def _alerts(key: str, value: object) -> str:
    # YAML reads a bare `off` as false.
    spelt = {"false": "off", "true": "warn"}.get(str(value).lower(), value)
    return parsing.choice(key, spelt, choices=("warn", "raise", "off"))


def _step_numbers(key: str, value: object) -> tuple[int, ...]:
    given = value if isinstance(value, range) else parsing.items(value)
    return tuple(sorted({parsing.integer(key, step) for step in given}))


def _or_none(parse: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda key, value: None if parsing.is_none(value) else parse(key, value)


def _folder(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(
            f"{key}={value!r} is not valid. It takes a folder's path or URL, or null."
        )
    folder = os.fspath(value)
    if "://" in folder:
        import fsspec  # Few runs need it this early.

        # Now, and not when the first dump is lost.
        for part in folder.split("::"):
            try:
                fsspec.get_filesystem_class(part.partition("://")[0])
            except (ValueError, ImportError) as error:
                raise OptionError(f"{key}={value!r} cannot be used: {first_line(error)}") from None
    return os.path.expanduser(folder)


_BY_TYPE: dict[str, Callable[[str, Any], Any]] = {
    "bool": parsing.boolean,
    "int": parsing.integer,
    "float": partial(parsing.number, least=0),
}
_BY_NAME: dict[str, Callable[[str, Any], Any]] = {
    "level": parse_level,
    "depth": partial(parsing.choice, choices=DEPTHS),
    **dict.fromkeys(("skipped_ops", "skipped_modules", "checked_ops"), _globs),
    **dict.fromkeys(("steps", "record_steps"), _or_none(_steps)),
    **dict.fromkeys(("dump_dir", "from_dump", "record"), _or_none(_folder)),
    "watch": parse_watches,
    "log_every": partial(parsing.integer, least=1),
    "save_state": _or_none(parsing.boolean),
    "alerts": _alerts,
    "audit_steps": _step_numbers,
    "snapshot_every": _or_none(partial(parsing.integer, least=1)),
}
_PARSERS = {
    key: _BY_NAME.get(key) or _BY_TYPE[kind] for key, kind in Options.__annotations__.items()
}
