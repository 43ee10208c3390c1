"""The batches that a thread's loop was given, and which of them a step used.

A trainer may load batches ahead of the step that uses them. So nothing is assigned as it is
loaded: after a failure, the step's recorded tensors are compared with the batches that are kept.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from amp_guard import measure
from amp_guard.hooks import compat, loaders
from amp_guard.hooks.compat import TensorRef
from amp_guard.replay.calls import RecordedCall
from amp_guard.replay.recording import Recording
from amp_guard.samples.matching import contents, is_plain, leading_to, match, outside_tensors
from amp_guard.state import RandomState
from amp_guard.trace.nested import map_tensors, tensors_in

# A worker's tensor takes a file descriptor and shared memory, so few batches are held as they are.
_HELD_BYTES, _HELD_TENSORS, _ALWAYS_HELD = 2**24, 128, 2
# Of older ones, small tensors are copied, and large ones last while the loop or recording has them.
_SMALL_BYTES, _COPIED_BYTES, _MOST_BATCHES = 2**20, 2**26, 1024
_MOST_PASSES = 4


@dataclass(eq=False)
class MicroBatch:
    data: Any
    """As the loop got it, keys and strings included."""
    indices: list[Any] | None = None
    """In the dataset, in the sampler's order."""
    epoch: int | None = None
    batch_index: int | None = None
    random: RandomState | None = None
    """As it was when the loop began to work on this batch."""
    recipe: loaders.Recipe | None = None
    complete: bool = True
    """If not, None stands in `data` for a large tensor that nothing had kept."""
    loader: int = 0
    """Differs between DataLoaders."""
    random_at_load: RandomState | None = None
    """As it was when the DataLoader gave this batch, which a prefetcher may change at random."""


@dataclass(eq=False, slots=True)
class _Loaded:
    data: Any
    place: loaders.Place
    random: RandomState
    moment: tuple[int, int]
    """The same for two batches if no model ran between them."""
    earlier: tuple[RecordedCall, ...]
    """The step's calls of models before it was loaded."""
    nbytes: int
    tensors: int
    ahead: int
    """How many batches of its pass may be loaded and not yet used."""
    run: int
    """How many of its pass were loaded just before it, with no model in between."""
    ended: tuple[RecordedCall, ...] | None = None
    """For the last of a pass: the step's calls of models when the loop asked for another."""
    random_at_end: RandomState | None = None
    """For the last of a pass that loads ahead: as it was then, or as a later step began."""


class Batches:
    """Owns the batches that may yet turn out to belong to a failed step."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._steps = 0
        self._held: list[_Loaded] = []
        self._older: list[_Loaded] = []
        self._older_bytes = 0
        self._harmed: list[RecordedCall] = []
        self._ended: tuple[tuple[int, int], int] | None = None
        """The moment at which a prefetched pass last ended, and how far ahead it was loaded."""

    def next_batch(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Handle a DataLoader's `__next__`, and return what is to be called with its result."""
        load = loaders.Load(args[0])
        return lambda data, ok: self._add(data, load.finish(ok), ok)

    def replace(self, loaded: Any, batch: MicroBatch) -> None:
        """The loop gets `batch` in place of what was just `loaded`: None if the loader ran out."""
        last = self._held[-1].place if self._held else None
        if last is not None and loaded is not None:
            self._held.pop()
        of, recipe = (last.of, last.recipe) if last else (loaders.Pass(0), None)
        if recipe is not None:
            recipe = replace(recipe, samples=None)
        place = loaders.Place(of, batch.epoch, batch.batch_index, batch.indices, recipe)
        self._add(batch.data, place, True)

    def _add(self, data: Any, place: loaders.Place, ok: bool) -> None:
        recording, last = self._recording, None
        earlier = tuple(recording.models)
        for each in self._held:
            last = each if each.place.of is place.of else last
        moment = self._steps, recording.passes
        if not ok:
            if last is not None:
                last.ended = earlier
                last.random_at_end = RandomState.capture() if last.ahead else None
                # Not so a pass that was loaded whole, with no model in between.
                if last.run < (last.place.batch_index or 0):
                    self._ended = moment, last.ahead
            return
        if last is None:
            # What was loaded before the guard was entered may still be waiting.
            run, ahead = 0, min(place.batch_index or 0, 1)
            # So may the last batches of the epoch before, if a prefetcher runs on into this one.
            if self._ended is not None and self._ended[0] == moment:
                ahead = max(ahead, self._ended[1])
        else:
            run = last.run + 1 if last.moment == moment else 0
            ahead = max(last.ahead, run)
        recording.note_load(ahead > 0)
        with measure.hidden():
            tensors = tensors_in(data)
            nbytes = sum(map(_size, tensors))
            # The loop may pop a key, or put other tensors in the batch's containers.
            data = map_tensors(lambda tensor: tensor, data)
            random = RandomState.capture()
            self._held.append(
                _Loaded(data, place, random, moment, earlier, nbytes, len(tensors), ahead, run)
            )
            if len(self._held) > _ALWAYS_HELD:
                self._make_room()

    def _make_room(self) -> None:
        held, older = self._held, self._older
        if (recipe := held[-1 - _ALWAYS_HELD].place.recipe) is not None:
            recipe.samples = None
        while len(held) > _ALWAYS_HELD and (
            sum([each.nbytes for each in held]) > _HELD_BYTES
            or sum([each.tensors or 1 for each in held]) > _HELD_TENSORS
        ):
            oldest = held.pop(0)
            oldest.data = map_tensors(_copy_or_refer, oldest.data)
            oldest.nbytes = sum(map(_size, tensors_in(oldest.data)))
            older.append(oldest)
            self._older_bytes += oldest.nbytes
        while len(older) > _MOST_BATCHES or self._older_bytes > _COPIED_BYTES:
            self._older_bytes -= older.pop(0).nbytes

    def begin_step(self) -> None:
        """The step before has ended, by an update or because no backward followed it.

        Each pass keeps its last batch, which a second optimizer may use, and those loaded ahead.
        """
        self._steps, self._harmed = self._steps + 1, []
        if len(self._held) < 2:
            return
        if self._held[-1].random_at_end is not None:
            self._held[-1].random_at_end = RandomState.capture()
        room: dict[loaders.Pass, int] = {}
        for batches in (self._held, self._older):
            kept = []
            for each in reversed(batches):
                first = each.ahead + 1 if len(room) < _MOST_PASSES else 0
                room[each.place.of] = left = room.get(each.place.of, first) - 1
                if left >= 0:
                    kept.append(each)
            batches[:] = kept[::-1]
        self._older_bytes = sum([each.nbytes for each in self._older]) if self._older else 0

    def is_still_in_use(self) -> bool:
        """Return whether the step before has used a batch, and the loop has asked for no other."""
        last = self._held[-1] if self._held else None
        return last is not None and last.ended is None and last.moment[0] < self._steps

    def clear(self) -> None:
        self._recording.forget_loads()
        self._ended, self._older_bytes = None, 0
        self._held, self._older, self._harmed = [], [], []

    def note_harmed(self, calls: list[RecordedCall]) -> None:
        """These calls made a bad output, which may be of a validation batch inside the step."""
        self._harmed = calls

    def harmed_calls(self) -> list[RecordedCall]:
        return [call for call in self._harmed if not call.dropped]

    def of_step(self, *, host_only: bool = False) -> list[MicroBatch]:
        """Return the batches that the step used, in order, of those that were seen to be loaded.

        In a step that trains nothing, those of its last call of a model. With `host_only`, no
        tensor on a device is read, so fewer batches are recognised.
        """
        recording = self._recording
        training = [c for c in recording.calls if c.is_backward or (c.is_model and c.modes.grad)]
        if harmed := self.harmed_calls():
            own = {batch.loader for batch in self.used_by(harmed, host_only)}
            used = self.used_by(training + harmed, host_only)
            return [each for each in used if each.loader in own]
        return self.used_by(training or recording.models[-1:], host_only)

    def last_loaded(self) -> list[MicroBatch]:
        """Return the newest batch, and those before it that may have been waiting or in use."""
        loaded = [*self._older, *self._held]
        own = [each for each in loaded if each.place.of is loaded[-1].place.of]
        return [_micro_batch(each) for each in own[-1 - own[-1].ahead :]] if own else []

    def used_by(self, ends: list[RecordedCall], host_only: bool = False) -> list[MicroBatch]:
        """Return the batches that went into these calls of the step."""
        recording, loaded = self._recording, [*self._older, *self._held]
        calls = leading_to(recording, ends)
        if not loaded:
            return []
        with measure.hidden():
            batches = {each: _micro_batch(each) for each in loaded}
            users = self._users(calls, batches, host_only)
        for each, user in users.items():
            batches[each].random = _random_before(user, each, loaded, recording.models)
        return [batch for each, batch in batches.items() if each in users]

    def _users(
        self, calls: list[RecordedCall], batches: dict[_Loaded, MicroBatch], host_only: bool
    ) -> dict[_Loaded, RecordedCall | None]:
        """Return the batches that these calls used, each with the first model that it went into."""
        tensors = {
            each: list(filter(is_plain, tensors_in(contents(batch.data))))
            for each, batch in batches.items()
        }
        owners = {}
        for tensor in outside_tensors(calls):
            found = {
                each: m for each, own in tensors.items() if (m := match(tensor, own, host_only))
            }
            # A few integers may equal those of the last step's batch by chance.
            recent = [each for each in found if each.ahead or each.moment[0] == self._steps]
            certain = [each for each, m in found.items() if not m.is_copy] or recent
            # Without shuffling, what is kept of a loader's last pass equals batches of this one.
            latest = {each.place.of.loader: each.place.of for each in certain}
            certain = [each for each in certain if each.place.of is latest[each.place.of.loader]]
            if len(certain) == 1:
                owners[id(tensor)] = certain[0]
        users: dict[_Loaded, RecordedCall | None] = {}
        for call in (call for call in calls if call.is_model):
            inputs = map(id, outside_tensors(leading_to(self._recording, [call])))
            used = [owners[key] for key in inputs if key in owners]
            for each in used or self._current_at(call, list(batches)):
                users.setdefault(each, call)
        return dict.fromkeys(owners.values()) | users

    def _current_at(self, call: RecordedCall, loaded: list[_Loaded]) -> list[_Loaded]:
        """For a model that is given nothing recognisable, such as text tokenized in the loop."""
        if loaders.loads_in_several_threads():
            return []
        before = [each for each in loaded if call not in each.earlier]
        return [
            each
            for each in before
            if each.moment == before[-1].moment
            and each.moment[0] >= self._steps - 1
            and not each.ahead
            and (each.ended is None or call in each.ended)
        ]


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _copy_or_refer(tensor: Tensor) -> Tensor | TensorRef:
    if _size(tensor) > _SMALL_BYTES:
        return TensorRef(tensor)
    return tensor.detach().clone() if is_plain(tensor) and tensor.is_shared() else tensor


def _micro_batch(loaded: _Loaded) -> MicroBatch:
    data, place = loaded.data, loaded.place
    complete = all(ref() is not None for ref in tensors_in(data, TensorRef))
    if tensors_in(data, TensorRef):
        data = map_tensors(compat.revive, data, TensorRef)
    drawn = place.drawn.tolist() if hasattr(place.drawn, "tolist") else place.drawn
    indices = None
    if isinstance(drawn, list) or (
        place.recipe and place.recipe.is_batched and isinstance(drawn, tuple | range)
    ):
        indices = [each.tolist() if hasattr(each, "tolist") else each for each in drawn]
    batch = MicroBatch(data, indices, place.epoch, place.batch_index, loaded.random, place.recipe)
    batch.complete, batch.loader = complete, place.of.loader
    batch.random_at_load = loaded.random
    return batch


def _random_before(
    user: RecordedCall | None, batch: _Loaded, loaded: list[_Loaded], models: list[RecordedCall]
) -> RandomState | None:
    """After the last load before its model ran. If another model ran since, as its own began."""
    if user is None:
        return batch.random
    last = next((each for each in reversed(loaded) if user not in each.earlier), batch)
    earlier, random = last.earlier, last.random
    if last.ended is not None and last.random_at_end is not None and user not in last.ended:
        earlier, random = last.ended, last.random_at_end
    follows_load = set(models[: models.index(user)]) <= set(earlier)
    return random if follows_load or not batch.ahead else user.random
