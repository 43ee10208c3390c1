"""What the loop itself writes between updates: on purpose, as a routine, or by accident."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from amp_guard import measure
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.lasting_refs import LastingRef, lasting_ref
from amp_guard.hooks.model_tree import buffer_table, walk
from amp_guard.spikes.state_log import are_meant
from amp_guard.state.snapshot import Snapshot

# What is written a third time, each within so many steps of the last, will be written again.
_ROUTINE_GAP, _ROUTINE_WRITES = 8, 3
_MOST_KEYS = 2**16


class LoopWrites:
    """Owns the writes that have yet to be judged. A meant one makes every snapshot void."""

    def __init__(self) -> None:
        self._streaks: dict[Hashable, tuple[int, int]] = {}
        """The step of each tensor's last write, and how many came in a row."""
        self._lines: dict[Hashable, list[LastingRef]] = defaultdict(list)
        """The weights that each line has written."""
        self._has_loaded = False
        self._buffers: WeakKeyDictionary[nn.Module, dict[str, object]] = WeakKeyDictionary()
        """Those that no forward pass has been seen to write, with their ids and versions."""
        self._running: set[Hashable] = set()
        """The other buffers, such as running statistics."""

    def note_weight(self, weight: Tensor, step: int) -> None:
        """The loop is about to write a weight that an optimizer trains."""
        if not self._is_routine(id(weight), step):
            frame = call_sites.user_frame(call_sites.here())
            self._lines[frame and (frame.file, frame.line)].append(lasting_ref(weight))

    def note_load(self, owner: object, step: int) -> None:
        self._has_loaded |= not self._is_routine(id(owner), step)

    def follow_buffers(self, models: Iterable[nn.Module], step: int) -> None:
        """Take the buffers as they are now for the ones to compare with."""
        self._buffers.clear()
        for module in (part for model in models for part in walk(model)):
            for name, buffer in buffer_table(module).items():
                # One that changes on the very next step is taken for a running statistic.
                start = step + 1 - _ROUTINE_GAP, _ROUTINE_WRITES - 1
                self._streaks.setdefault((id(module), name), start)
                if buffer is not None and (id(module), name) not in self._running:
                    self._buffers.setdefault(module, {})[name] = id(buffer), compat.version(buffer)

    def take_meant(self, snapshot: Snapshot, step: int) -> bool:
        """Return whether the loop has changed the state on purpose since this was last called."""
        if not (self._lines or self._has_loaded or self._buffers):
            return False
        groups = [list(map(compat.revive, each)) for each in self._lines.values()]
        groups += [[buffer] for buffer in self._changed_buffers(step)]
        has_loaded, self._has_loaded = self._has_loaded, False
        self._lines.clear()
        if has_loaded or not groups:
            return has_loaded
        before = {id(weight): peak for weight, peak, _ in snapshot.peaks()}
        largest = max(before.values(), default=0.0)
        for group in groups:
            tensors = list({id(tensor): tensor for tensor in group if tensor is not None}.values())
            old = [before.get(id(tensor), 0.0) for tensor in tensors]
            floats = [t for t in tensors if t.is_floating_point()]
            new = measure.scan_peaks(floats).peaks.tolist() if floats else old
            if tensors and are_meant(old, new, largest, len(tensors) / max(len(before), 1)):
                return True
        return False

    def _changed_buffers(self, step: int) -> list[Tensor]:
        changed = []
        for module, stamps in self._buffers.items():
            table = buffer_table(module)
            for name, before in list(stamps.items()):
                if (buffer := compat.member(table, name)) is None:
                    del stamps[name]  # A cache that its module will make anew.
                elif (now := (id(buffer), compat.version(buffer))) == before:
                    continue
                elif self._is_routine((id(module), name), step):
                    del stamps[name]
                    self._running.add((id(module), name))
                else:
                    stamps[name] = now
                    changed.append(buffer)
        return changed

    def _is_routine(self, key: Hashable, step: int) -> bool:
        if len(self._streaks) > _MOST_KEYS:
            self._streaks.clear()
        last, count = self._streaks.get(key, (step, 0))
        if step != last or not count:
            count = count + 1 if step - last <= _ROUTINE_GAP else 1
        self._streaks[key] = step, count
        return count >= _ROUTINE_WRITES
