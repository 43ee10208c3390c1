"""One more run of a step inside some watchers, and what is kept of it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from amp_guard.auditing.sampling import Sketches

Watcher = AbstractContextManager[Any]
"""A mode, or any other context that a run is made in."""


class Outcome(NamedTuple):
    loss: float
    gradients: Sketches


@contextmanager
def entered(watchers: Iterable[Watcher]) -> Iterator[None]:
    with ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher)
        yield


def leaves_below(node: Any, most_nodes: float = math.inf) -> list[Tensor]:
    """Return the tensors that an autograd node's gradient goes on to, the nearest first."""
    queue, leaves = [node], []
    seen: set[object] = set()
    for each in queue:
        if each is not None and each not in seen and len(seen) < most_nodes:
            seen.add(each)
            queue += (parent for parent, _ in each.next_functions)
            if isinstance(getattr(each, "variable", None), Tensor):
                leaves.append(each.variable)
    return leaves
