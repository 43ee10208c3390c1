"""An update under a live autocast cache, after which the forward pass keeps the old weights."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.sampling import updated_by
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.numbers import listed

# Freeing a long chain of nodes that Python has seen would overflow the C stack.
_MOST_EDGES = 600
_MOST_UPDATES = 4


class _Update(NamedTuple):
    step: int
    site: Site
    next_node: int
    """Autograd nodes with lower numbers were made before it."""


class StaleCasts:
    """The proof is in the graph: a node from after an update reads a cast from before it."""

    def __init__(self) -> None:
        self._updates: dict[frozenset[int], _Update] = {}
        """The last that were made inside an autocast block, by their parameters' ids."""

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        if view.skipped or not _is_inside_autocast():
            return
        ids = frozenset(map(id, updated_by(view, update)))
        self._updates[ids] = _Update(view.number, call_sites.here(), compat.next_sequence_nr())
        if len(self._updates) > _MOST_UPDATES:
            del self._updates[next(iter(self._updates))]

    def before_backward(self, view: StepView, roots: object) -> None:
        if not self._updates or not _is_inside_autocast():
            return
        casts = list(_weight_casts(tensors_in(roots)))
        for ids, update in self._updates.items():
            stale = {
                id(weight): weight
                for weight, made, used in casts
                if id(weight) in ids and made < update.next_node <= used
            }
            if stale:
                return _report(update, list(stale.values()), view)


def _is_inside_autocast() -> bool:
    """The cache lasts until the outermost block ends, even one that switches autocast off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 or compat.any_autocast()


def _weight_casts(roots: list[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
    """Those nearest the loss, each with the number of its node and of the node that reads it."""
    for reader, node in islice(_edges(roots), _MOST_EDGES):
        if node.name().startswith("ToCopyBackward"):
            weight = getattr(node.next_functions[0][0], "variable", None)
            if weight is not None:
                yield weight, compat.sequence_nr(node) or 0, compat.sequence_nr(reader) or 0


def _edges(roots: list[Tensor]) -> Iterator[tuple[Any, Any]]:
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for reader in nodes:
        for node, _ in reader.next_functions:
            if node is not None:
                yield reader, node
                if node not in seen:
                    seen.add(node)
                    nodes.append(node)


def _report(update: _Update, weights: list[Tensor], view: StepView) -> None:
    names = list(map(view.names().tensor, weights))
    found = Diagnosis(
        AlertKind.STALE_AUTOCAST_CACHE,
        StepPhase.OPTIMIZER,
        title="the forward pass uses weights from before an update",
        harmed_names=names,
        event="this update is made inside an autocast block",
        explanation=[
            "autocast casts each weight once, and keeps that copy until its outermost block ends",
            f"this step used a copy of {listed(names, 2)} from before the update at step "
            f"{update.step:,}",
        ],
        advice=[
            "put only the forward pass and the loss inside the autocast block, or pass it "
            "cache_enabled=False, or call torch.clear_autocast_cache() after each update"
        ],
    )
    view.alert(found, update.site)
