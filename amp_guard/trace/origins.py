"""Charges each op to a line: its own in forward, and its forward op's in backward."""

import os
import threading
from collections.abc import Callable
from typing import Any

from amp_guard.hooks import call_sites, compat
from amp_guard.trace.events import Origin

_CHECKPOINT = os.path.join("utils", "checkpoint.py")
# A graph can outlive a step (a GAN's generator), so the last few generations are kept.
_GENERATIONS = 3
_GENERATION_SIZE = 100_000


class Origins:
    """Maps autograd nodes, by their thread's sequence numbers, to the ops that made them."""

    def __init__(self) -> None:
        self.is_updating: Callable[[], bool] = bool
        self._main = threading.get_ident()
        self._last = {self._main: compat.next_sequence_nr()}
        self._made_by: list[dict[tuple[int, int], Origin]] = [{}]

    def note(self, op: str, *, writes_view: bool) -> Origin | None:
        """Call before each op. Returns its origin if autograd has made a node for it."""
        thread = threading.get_ident()
        upcoming = compat.next_sequence_nr()
        if upcoming == self._last.get(thread):
            return None
        self._last[thread] = upcoming
        origin = self.of(op)
        if len(self._made_by[0]) > _GENERATION_SIZE:
            self.age()
        self._made_by[0].setdefault((thread, upcoming - 1), origin)
        if writes_view:
            # Autograd is about to wrap this op's node in a CopySlices of the next number.
            self._made_by[0][thread, upcoming] = origin
        return origin

    def of_function(self, name: str) -> Origin:
        """Call before a custom autograd function's forward, whose node takes the next number."""
        origin = self.of(name)
        self._made_by[0][threading.get_ident(), compat.next_sequence_nr()] = origin
        return origin

    def of(self, op: str) -> Origin:
        node = compat.current_node()
        if node is None:
            return Origin(op, "optimizer" if self.is_updating() else "forward", call_sites.here())
        inner = call_sites.here(in_backward=True)
        maker = self._maker(node)
        whole = call_sites.here()
        if threading.get_ident() != self._main and (waiting := compat.frame_of_thread(self._main)):
            # A device's backward thread has none of the frames that called backward.
            whole = whole.within(call_sites.here(frame=waiting))
        if maker is None:
            return Origin(op, "backward", whole)
        forward = maker.forward or maker.site
        if any(code.co_filename.endswith(_CHECKPOINT) for code, _ in inner.stack):
            return Origin(op, "forward", inner.within(forward))
        if call_sites.has_user_code(inner):
            own = call_sites.Site(whole.stack, inner.modules + forward.modules)
            return Origin(op, "backward", own, forward)
        return Origin(maker.op, "backward", whole, forward, derivative=True)

    def age(self) -> None:
        self._made_by = [{}, *self._made_by[: _GENERATIONS - 1]]

    def _maker(self, node: Any) -> Origin | None:
        # On a device's backward thread, a node is either the main thread's or, in a checkpoint or
        # a double backward, that thread's own. Their numbers overlap, so the name settles it.
        number = compat.sequence_nr(node)
        threads = dict.fromkeys((self._main, threading.get_ident()))
        keys = [(thread, number) for thread in threads if number is not None]
        found = [made[key] for key in keys for made in self._made_by if key in made]
        name = node.name().lower()
        fitting = (maker for maker in found if name.startswith(maker.op.replace("_", "")))
        return next(fitting, found[0] if found else None)
