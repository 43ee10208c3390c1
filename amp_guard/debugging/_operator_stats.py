"""Counts op calls by dtype, to show what autocast really runs in low precision."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from amp_guard.debugging._switches import Switch
from amp_guard.hooks import compat
from amp_guard.trace import ops
from amp_guard.trace.nested import tensors_in

Counts = dict[str, list[int]]

_COLUMNS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_OTHER = 3

_switch = Switch()
_counts: Counts = {}


def enable_operator_stats_collection() -> None:
    """Count every op from now on, forward, backward and optimizer. Earlier counts are dropped."""
    global _counts
    _counts = {}
    _switch.on(functools.partial(_counting, _counts))


def disable_operator_stats_collection() -> None:
    """Stop counting, and print the table. Does nothing if no count is running."""
    if _switch.is_on:
        _switch.off()
        print(_table(_counts))


@contextlib.contextmanager
def collect_operator_stats() -> Iterator[Counts]:
    """Count the ops in the block, and print the table when it ends, however it ends.

    Yields a dict that fills with `op: [float16, bfloat16, float32, other]` calls. An op counts
    under its first floating-point input, so a cast from float32 is a float32 call, or under its
    output if it has no tensor input.
    """
    enable_operator_stats_collection()
    try:
        yield _counts
    finally:
        disable_operator_stats_collection()


@contextlib.contextmanager
def _counting(counts: Counts) -> Iterator[None]:
    with compat.eager(), _Counter(counts):
        yield


class _Counter(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "namespace", None) not in ("profiler", "prim"):
            with compat.no_torch_function():
                tensors = tensors_in((args, kwargs)) or tensors_in(result)
                dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.int64)
            calls = self._counts.setdefault(ops.describe(func).name, [0] * (_OTHER + 1))
            calls[_COLUMNS.get(dtype, _OTHER)] += 1
        return result


def _table(counts: Counts) -> str:
    """Paddle's layout to the character, for scripts that parse it."""
    titles = (" FP16 Calls ", " BF16 Calls ", " FP32 Calls", " Other Calls ")
    header = " | ".join([f"{' Op Name ':-^40}", *(f"{title:-^17}" for title in titles)])
    rows = [
        "  " + "|  ".join([op.ljust(40), *(str(count).ljust(17) for count in calls)])
        for op, calls in sorted(counts.items())
    ]
    top, bottom = (f"<{text:-^120}>" for text in (" op list ", f" op count: {len(rows)} "))
    return "\n".join([top, f"<{header}>", *rows, bottom, ""])
