"""A value that no op of the step made: is it this step's data, or state? And who wrote it?"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from amp_guard.diagnose.causes import Explanation, line_of
from amp_guard.diagnose.diagnosis import Cause
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks import compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.replay.calls import RecordedCall, ancestors
from amp_guard.replay.history import Writer
from amp_guard.replay.recording import Recording
from amp_guard.trace.events import Birth
from amp_guard.trace.provenance import is_numpy

RESUME = "initialise it, or resume from a checkpoint in which it is finite"
_VIEWS = ("unbind", "split", "chunk", "__getitem__")
_FINITE = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones")
_CLEAN = "drop such samples, or clean them before the step with torch.nan_to_num"


@dataclass
class Sources:
    recording: Recording
    names: NameIndex
    loaded: Collection[StorageKey | None]
    """The storages of the batches that a DataLoader gave this step."""
    traced: bool
    """Every op has been traced as it ran."""

    def explain(self, birth: Birth) -> Explanation:
        source, root = birth.source, birth.root
        assert source is not None
        root = source.home if self.names.storage(source.home) else root
        name, past = self.names.storage(root), self.recording.history.find(root)
        reads = self._reads(root)
        # A version that has moved on shows a write that was not recorded.
        versions = {version for _, _, version in reads} | {compat.version(t) for t, _ in past}
        writer = next((w for _, w in past if w and w.version in versions), None)
        if name is not None or source.is_parameter:
            name = name or self.names.holder(root) or "a parameter"
            if uncopied := of_uncopied_write(name, root, self.recording):
                return uncopied
            said = [f"{name} was not finite when this step began"]
            said += [_written_by(writer)] if writer else []
            return Explanation(Cause.BAD_STATE, said, [RESUME], writer=writer, in_model=True)
        operand = f"{source.name} of {birth.event.info.name}"
        if birth.lifted_by is not None or any(key in self.loaded for key in birth.storages):
            return self._data(birth, operand, None)
        given = reads[0][1] if reads else None
        holder = self.names.holder(root)
        made = {compat.storage_key(t): slot.call.name for t, slot in self.recording.alive()}
        is_new = given is None and (root in made or not (holder or past or birth.is_older))
        if is_new or (writer is not None and not writer.in_place and writer.name in _FINITE):
            text = f"{operand} is not finite, and no torch op that the guard saw made it so"
            advice = "look for a custom kernel or NumPy code that writes it in place"
            return Explanation(Cause.UNKNOWN, [text], [advice])
        if given is not None and self._is_data(given, birth, writer, was_seen=bool(past)):
            return self._data(birth, operand, writer)
        name = f"`{holder}`" if holder else operand
        if is_numpy(root) and not (writer and writer.in_place) and not birth.may_be_later:
            text = f"{name} is not finite. NumPy shares its memory, and the guard saw no torch op"
            advice = "look at the NumPy code that fills it"
            return Explanation(Cause.BAD_INPUT, [f"{text} write that value"], [advice])
        return self._state(birth, name, writer)

    def _is_data(self, tensor: Tensor, birth: Birth, writer: Writer | None, was_seen: bool) -> bool:
        """Judge a tensor that the loop's own code used, and no DataLoader was seen to make."""
        if birth.event.origin.phase == "backward" and compat.has_process_group():
            return True  # A pipeline receives its gradients into the same buffers each time.
        if (writer and writer.from_model) or not (tensor.is_leaf or self.recording.gaps):
            return False
        if birth.source and birth.source.key == birth.root and birth.root in birth.event.batch:
            return True
        if birth.may_be_later or (self.loaded and was_seen):
            return False
        # Data that the loop slices is as long as what it feeds to the model, a row for each sample.
        fed, history = self._fed_to_models(), self.recording.history
        new = [t for t in fed if t.dim() > 1 and not history.find(compat.storage_key(t))]
        main = max(
            new or fed,
            key=lambda t: (math.prod(t.shape[1:]), t.is_floating_point(), len(t)),
            default=None,
        )
        if main is not None and tensor.dim() and len(tensor) == len(main):
            return not (writer and writer.in_place) or any(tensor is each for each in fed)
        return not (was_seen or self._is_indexed(tensor))

    def _fed_to_models(self) -> list[Tensor]:
        calls = ancestors(self.recording.calls, set(self.recording.models))
        inputs = (t for call in calls for t, _ in call.inputs if t.dim() and not t.is_nested)
        return [t for t in inputs if self.names.storage(compat.storage_key(t)) is None]

    def _is_indexed(self, tensor: Tensor) -> bool:
        """Whether the step picks some of its values by a tensor of indices, as from a table."""
        return bool(self.recording.models) and any(
            call.name in ("__getitem__", "index_select", "gather", "take", "embedding")
            and any(each is tensor for each, _ in call.inputs)
            and any(not each.is_floating_point() for each, _ in call.inputs)
            for call in self.recording.calls
        )

    def _data(self, birth: Birth, operand: str, writer: Writer | None) -> Explanation:
        assert birth.source is not None
        what = birth.event.batch.get(birth.source.key, operand)
        said, advice = [f"{what} was not finite when it arrived"], [_CLEAN]
        is_loaded = any(key in self.loaded for key in birth.storages)
        if (lift := birth.lifted_by) is not None:
            said.append(f"it came from Python or NumPy through {lift.op}{line_of(lift.site)}")
        elif writer is not None and writer.name not in _VIEWS:
            said.append(_written_by(writer))
        elif is_numpy(birth.root) and not is_loaded:
            call = self._reads(birth.root)[0][0]
            said.append(f"it came from NumPy, and was first used by {_call_text(call)}")
        elif is_loaded and not self.traced:
            advice.append('if the Dataset computes it, depth="op" with num_workers=0 finds the op')
        return Explanation(Cause.BAD_INPUT, said, advice)

    def _reads(self, key: StorageKey | None) -> list[tuple[RecordedCall, Tensor, int]]:
        """Return each call that read this storage, with the tensor and its version then."""
        inputs = ((call, *each) for call in self.recording.calls for each in call.inputs)
        return [each for each in inputs if compat.storage_key(each[1]) == key]

    def _state(self, birth: Birth, name: str, writer: Writer | None) -> Explanation:
        said = [f"{name} is state, not part of this step's batch, and is not finite"]
        if birth.may_be_later:
            said = [
                f"{name} is state, not part of this step's batch, and is not finite now. The guard "
                "has no copy from before the step, so this step may be what spoilt it"
            ]
        elif writer is not None:
            advice = ["reset it, or keep non-finite values out of it"]
            advice += [] if self.traced else ['to follow the value further back, use depth="op"']
            # A model's call is no one line, and a traced write would have been blamed by itself.
            blamed = None if writer.is_model or self.traced else writer
            return Explanation(Cause.BAD_STATE, [*said, _written_by(writer)], advice, writer=blamed)
        if self.traced:
            said.append("no traced op wrote that value")
            advice = ["if it is made or loaded before the guard's block, move that code inside"]
        else:
            said.append("the line that made or last wrote it is not known, and may be native code")
            advice = ['to find it, run again with depth="op" and with that code inside the block']
        return Explanation(Cause.BAD_STATE, said, advice)


def of_uncopied_write(
    name: str, key: StorageKey | None, recording: Recording
) -> Explanation | None:
    """Blame the loop's last write of a bad weight, if no replay could make that write again."""
    for weight, call in recording.weight_writes.values():
        if id(weight) not in recording.saved and key and compat.storage_key(weight) == key:
            said = [
                f"{name} is not finite: it was last written by {_call_text(call)}",
                "the guard has no copy from before that, so it may have been bad already",
            ]
            advice = ['look at what that line is given, or run again with depth="op" to trace it']
            writer = call.as_writer(compat.version(weight), in_place=True)
            return Explanation(Cause.BAD_STATE, said, advice, writer=writer, in_model=True)
    return None


def _written_by(writer: Writer) -> str:
    verb = "last written" if writer.in_place else "made"
    return f"it was {verb} before this step, by {_call_text(writer)}"


def _call_text(call: RecordedCall | Writer) -> str:
    return call.name.strip("_") + line_of(call.site)
