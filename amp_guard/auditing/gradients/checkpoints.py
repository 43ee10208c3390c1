"""Runs some calls of `torch.utils.checkpoint` as plain calls, so that nothing is recomputed."""

from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from torch.utils import checkpoint

from amp_guard.auditing.runs import Watcher
from amp_guard.hooks import call_sites, compat, patch_table, unseen
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.wrapping import in_this_thread


class Checkpoints:
    """Owns the lines from which one replay has called `checkpoint`.

    Of the calls from a line in `plain`, the first, second, fourth and so on keep their activations.
    To keep them all would take the memory that checkpointing is there to save.
    """

    def __init__(self, plain: Container[object] = ()) -> None:
        self.lines: dict[object, Site] = {}
        self.reentrant: set[object] = set()
        self._plain = plain
        self._calls: Counter[object] = Counter()

    def watching(self) -> list[Watcher]:
        table, generator = patch_table.AUDIT, patch_table.CHECKPOINT_GENERATOR
        return [
            in_this_thread(table, unseen.FUNCTION_CLASS, "apply", self._apply),
            in_this_thread(table, checkpoint, generator, self._generator),
        ]

    def _is_plain(self, *, is_reentrant: bool) -> bool:
        if compat.current_node() is not None:
            return False
        site = call_sites.here()
        # The module that is called has yet to run, so a line is told by its caller's kind too.
        line = call_sites.user_frame(site), *(type(each()) for each in site.modules[:1])
        self.lines.setdefault(line, site)
        self.reentrant.update([line] * is_reentrant)
        self._calls[line] += 1
        return line in self._plain and self._calls[line].bit_count() == 1

    def _apply(self, original: Callable[..., Any], kind: type, /, *args: Any, **named: Any) -> Any:
        if kind is checkpoint.CheckpointFunction and self._is_plain(is_reentrant=True):
            function, _, *arguments = args
            return function(*arguments)
        return original(kind, *args, **named)

    def _generator(self, original: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        if self._is_plain(is_reentrant=False):
            return (step for step in [None])
        return original(*args, **named)
