"""Paddle's settings, and the guard options that they stand for."""

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from amp_guard.vocabulary import parsing
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.options import GuardConfig, parse_level

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "matmul")
# Paddle's names, new and legacy, for the common ops that aten calls something else.
_ATEN_NAMES = {
    "all": ("*",),
    "cast": ("_to_copy", "to"),
    **dict.fromkeys(("matmul", "matmul_v2"), _PRODUCTS),
    **dict.fromkeys(("conv2d", "conv3d"), ("convolution",)),
    **dict.fromkeys(("divide", "elementwise_div"), ("div", "reciprocal")),
    **dict.fromkeys(("multiply", "elementwise_mul"), ("mul",)),
    **dict.fromkeys(("subtract", "elementwise_sub"), ("sub", "rsub")),
    **{f"elementwise_{op}": (op,) for op in ("add", "pow")},
    **{f"reduce_{op}": (op,) for op in ("sum", "mean", "max", "min", "prod")},
    **{op: (f"native_{op}",) for op in ("layer_norm", "batch_norm", "group_norm")},
}


class DebugMode(enum.Enum):
    """Only the first stops the run. Each logs more than the one before."""

    CHECK_NAN_INF_AND_ABORT = 0
    CHECK_NAN_INF = 1
    CHECK_ALL_FOR_OVERFLOW = 2
    CHECK_ALL = 3


@dataclass
class TensorCheckerConfig:
    """What `enable_tensor_checker` checks. Making one changes nothing else, and seeds nothing."""

    enable: bool
    debug_mode: DebugMode | int | str = DebugMode.CHECK_NAN_INF_AND_ABORT
    output_dir: str | os.PathLike[str] | None = None
    """Where the `worker_*` logs and the dumps go. None writes no file."""
    checked_op_list: Sequence[str] | None = None
    """If given, only these ops are checked."""
    skipped_op_list: Sequence[str] | None = None
    """These are not checked. A skip wins."""
    debug_step: Sequence[int] | None = None
    """`[start, stop)`, counted in calls of `enable_tensor_checker` with this config, from 0."""
    stack_height_limit: int = 1
    """A switch, as in Paddle: 0 or less keeps no stack with an incident."""
    current_step_id: int = field(default=0, init=False, compare=False)
    """How many such calls there have been."""

    def __post_init__(self) -> None:
        self.enable = parsing.boolean("enable", self.enable)
        self.debug_mode = DebugMode(parse_level("debug_mode", self.debug_mode))
        guard_config(self)
        window(self)


def guard_config(config: TensorCheckerConfig) -> GuardConfig:
    folder = config.output_dir
    if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
        raise OptionError(f"output_dir={folder!r} is not valid. It takes a folder's path, or None.")
    stacks = parsing.number("stack_height_limit", config.stack_height_limit) > 0
    return GuardConfig(
        strict=True,
        level=parse_level("debug_mode", config.debug_mode),
        checked_ops=_ops("checked_op_list", config.checked_op_list),
        skipped_ops=_ops("skipped_op_list", config.skipped_op_list),
        # Paddle's checker may be on in one rank alone.
        sync_ranks=False,
        dump_dir=None if folder is None else os.fspath(folder),
        max_dumps=0 if folder is None else GuardConfig.max_dumps,
        stack_depth=GuardConfig.stack_depth if stacks else 0,
    )


def window(config: TensorCheckerConfig) -> range | None:
    if (steps := parsing.plain(config.debug_step)) is None:
        return None
    if isinstance(steps, list) and len(steps) == 2 and all(type(end) is int for end in steps):
        start, stop = steps
        if start < stop:
            return range(max(start, 0), stop)
    raise OptionError(f"debug_step={steps!r} is not valid. It takes [start, stop], start < stop.")


def _ops(key: str, value: object) -> list[str]:
    given = [] if value is None else parsing.plain(value)
    if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
        raise OptionError(f"{key}={value!r} is not valid. It takes a list of op names.")
    names = list(given)
    for name in given:
        op = name.removesuffix("_grad")
        names += [aten + name.removeprefix(op) for aten in _ATEN_NAMES.get(op, ())]
    return names
