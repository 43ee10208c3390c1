"""A step, written down so that it can be run again.

A model's call is one `RecordedCall`, and so is each torch call between models. A call refers to
what an earlier one made by a `Slot`, so the recording keeps alive only what came from outside.

No `grad_fn` is read on the way: a long graph whose nodes have all been handed to Python overflows
the C stack when it is freed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.compat import TensorRef
from amp_guard.replay.arguments import ObjectState, PastTensor, is_object
from amp_guard.replay.call_state import CallStatePlan
from amp_guard.replay.calls import (
    REFERENCES,
    GradientOf,
    RecordedCall,
    Reference,
    Slot,
    Use,
    WeakInput,
    ancestors,
)
from amp_guard.replay.history import History
from amp_guard.replay.prefetching import unused_preparation
from amp_guard.state import RandomState, is_copyable
from amp_guard.state.generators import is_generator
from amp_guard.trace.nested import ATOMS, map_tensors, tensors_in

MEMORY_CAP = 2**30
"""Bytes, for all that the guard holds of a step."""
MOST_CALLS = 20_000
# What a call's stack and bookkeeping take, and a copy of the random generators.
_CALL_BYTES, _RANDOM_BYTES = 2**12, 2**15
# How much may be recorded before the recording is trimmed.
_TRIM_CALLS, _TRIM_MODELS, _TRIM_BYTES = 2000, 6, 2**25
# Leaves room for the calls that are added before the next trim.
_INPUT_CAP = MEMORY_CAP - 2 * _TRIM_BYTES
_LONGEST_CARRY, _MOST_SCALARS = 3, 8
_ALIASES = frozenset({"data", "detach"})
_NOT_OBJECTS = ATOMS.union(REFERENCES)
_DROPPED = {"dropped": True}
"""All that a dropped call keeps: a `Slot` may outlive it, and must not keep the batch alive."""


class OldValues(NamedTuple):
    """An outside tensor's values from before `call` wrote over them."""

    tensor: Tensor
    values: Tensor
    call: RecordedCall


class Recording:
    """Owns a step's calls and inputs, and never holds more than `MEMORY_CAP` less `reserved`."""

    writing: tuple[str, Any, Any] | None = None
    """While a write is announced: its name and arguments. It has yet to run."""

    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []
        self.reserved = 0
        """What the rest of the guard holds."""
        self.history = History()
        self.has_training = False
        """Until then no write of a weight is recorded: a replay must not initialise the model."""
        self.scale_id: int | None = None
        """The id of the scaler's tensor that holds the loss scale."""
        self.reads_scale = False
        """The loop has read that tensor, as `get_scale()` does."""
        self.exposures = 0
        """Counts the reads of a `.grad` and the calls of models, which may write one unseen."""
        self.shared_with_numpy: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.passes = 0
        """Counts the calls of models and the backward passes."""
        self._loads = self._preparing = 0
        """How many batches have been loaded, and that number until a model or a backward runs."""
        self._prefetches = False
        self._prefetched: list[RecordedCall] = []
        """Calls of the step before, which go in front of this step's first call."""
        self._reset()

    def _reset(self) -> None:
        self.differentiation: RecordedCall | None = None
        """The last call of `autograd.grad`."""
        self.last_tested: tuple[Slot, Tensor | None] | None = None
        """The last result that the loop tested or exported, with its value if it is a scalar."""
        self.gradient_uses: tuple[Use | Literal["compared"], ...] = ()
        """What the loop has done with a gradient, or its norm, since the last backward."""
        self.exports: list[RecordedCall] = []
        """The last calls that handed a non-finite value to Python or NumPy."""
        self.models: list[RecordedCall] = []
        """The calls of models."""
        self.saved: dict[int, OldValues] = {}
        self.weight_writes: dict[int, tuple[Tensor, RecordedCall]] = {}
        """Each parameter that the loop has written, with the last call that did, by its id."""
        self.gradients: dict[int, Tensor] = {}
        """The parameter of each gradient that the step has read, by the gradient's id."""
        self.functions: dict[int, RecordedCall] = {}
        """Custom autograd functions, by the sequence number of their node."""
        self._edges: dict[tuple[int | None, int], Slot] = {}
        """Results from whose gradient edges a backward may start, after they are gone."""
        self.gaps: set[str] = set()
        """Why this is not the whole step."""
        self.held_bytes = 0
        self.needs_trim = self.writes_state = False
        self._made: dict[int, tuple[TensorRef, Slot]] = {}
        self._held: dict[Hashable, list[int]] = {}
        """For each storage, its size and how many calls hold it."""
        self._settled = 0
        """The calls up to the last backward stay until the step ends."""
        self.models_before_trim = _TRIM_MODELS
        self._trim_at_calls, self._trim_at_bytes = _TRIM_CALLS, _TRIM_BYTES

    @property
    def is_full(self) -> bool:
        return (
            len(self.calls) >= MOST_CALLS
            or self.held_bytes + self.reserved > MEMORY_CAP - _TRIM_BYTES
        )

    def note_training(self) -> None:
        self.has_training = True

    def note_load(self, is_ahead: bool) -> None:
        """Note that a DataLoader has given a batch, which the next calls may prepare for later."""
        self._loads = self._preparing = self._loads + 1
        self._prefetches |= is_ahead

    def forget_loads(self) -> None:
        """Clear the recording, with the calls that prepared batches which are yet to be used."""
        self._prefetches, self._preparing = False, 0
        self.clear()

    def add(self, function: Any, name: str, args: Any, kwargs: Any, site: Site) -> RecordedCall:
        call = RecordedCall(function, name, site)
        if self._preparing:
            call.load = self._preparing
        if self._prefetched:
            self.calls[:0], self._prefetched = self._prefetched, []
        given, count = [*args, *kwargs.values()], len(args)
        for place, value in enumerate(given):
            if type(value) in ATOMS:
                continue
            if (made := self._made.get(id(value))) is not None and made[0]() is value:
                given[place] = made[1]
                call.parents.append(made[1].call)
            elif isinstance(value, Tensor):
                given[place] = self._refer(call, value)
            else:
                given[place] = map_tensors(functools.partial(self._refer, call), value)
        for parent in call.parents:
            call.from_model |= parent.from_model
            if parent.gradient_of is not None:
                call.gradient_of = parent.gradient_of
        call.arguments = (
            given[:count],
            dict(zip(kwargs, given[count:], strict=True)) if kwargs else {},
        )
        self.calls.append(call)
        self.held_bytes += _CALL_BYTES
        if len(self.calls) >= self._trim_at_calls or self.held_bytes >= self._trim_at_bytes:
            self.needs_trim = True
        return call

    def add_model(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        site: Site,
        state: tuple[CallStatePlan, nn.Module] | None,
    ) -> RecordedCall:
        """Record a model's call. `state` is None for a function that is not known to call one."""
        if isinstance(function, nn.Module):
            call = self.add(function, type(function).__name__, args, kwargs, site)
            call.training = function.training
        else:
            if state is not None and getattr(function, "__self__", None) is state[1]:
                site = site._replace(modules=[weakref.ref(state[1]), *site.modules])
            call = self.add(function, getattr(function, "__name__", "function"), args, kwargs, site)
        call.is_model = call.from_model = True
        call.nodes, given = range(compat.next_sequence_nr(), 2**62), []
        self.held_bytes += _RANDOM_BYTES
        self.models.append(call)
        self.exposures += 1
        self.passes += 1
        self.models_before_trim -= 1
        self._preparing = 0
        args, kwargs = call.arguments
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) in _NOT_OBJECTS:
                continue
            given.append(value)
            if is_object(value) and not tensors_in(value, REFERENCES):
                keep = functools.partial(self._refer, call) if call.modes.grad else PastTensor
                call.objects = {**(call.objects or {}), id(value): ObjectState.of(value, keep)}
        if state is None:
            call.random = RandomState.capture(*filter(is_generator, given))
        else:
            call.random, call.attributes = state[0].capture(state[1], given)
        return call

    def add_backward(self, function: Any, args: Any, kwargs: Any, site: Site) -> RecordedCall:
        call = self.add(function, "backward", args, kwargs, site)
        call.is_backward, self.gradient_uses, self._preparing = True, (), 0
        self.passes += 1
        if self._edges and args and type(args[0]) in (list, tuple):
            roots = call.arguments[0][0] = list(call.arguments[0][0])
            for index, root in enumerate(args[0]):
                if isinstance(root, GradientEdge) and (
                    slot := self._edges.pop((compat.sequence_nr(root.node), root.output_nr), None)
                ):
                    roots[index] = slot
                    call.parents.append(slot.call)
        self._settled, self.models_before_trim = len(self.calls), _TRIM_MODELS
        return call

    def note_edges(self, results: list[Tensor]) -> None:
        """From torch 2.16, a pipeline stage keeps only its outputs' gradient edges."""
        for tensor in results:
            if not tensor.is_leaf and isinstance(slot := self.reference(tensor), Slot):
                self._edges[compat.sequence_nr(tensor.grad_fn), tensor.output_nr] = slot

    def capture_random(self, call: RecordedCall, *own: Any, host: bool = False) -> None:
        call.random = RandomState.capture(*own, host=host)
        self.held_bytes += _RANDOM_BYTES

    def finish(self, call: RecordedCall, result: Any) -> list[Tensor]:
        """Note the call's results, and return them."""
        if call.is_model:
            call.nodes = range(call.nodes.start, compat.next_sequence_nr())
        results = [result] if type(result) is Tensor else tensors_in(result)
        for index, tensor in enumerate(results):
            key = id(tensor)
            # An in-place op returns its argument, which keeps the reference that it has.
            if key in self._made and self._made[key][0]() is tensor:
                continue
            # A gradient that has been cleared may have left its id to this tensor.
            if key in self.gradients and self.gradients[key].grad is tensor:
                continue
            for given, _ in call.inputs:
                if given is tensor:
                    break
            else:
                if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
                    self._made[key] = TensorRef(tensor), Slot(call, index)
        return results

    def note_write(self, call: RecordedCall, owner: Reference) -> None:
        if isinstance(owner, Slot):
            call.writes += (owner.call,)
            owner.call.last_write = call
        elif isinstance(owner, GradientOf):
            call.writes_state = self.writes_state = True
        elif isinstance(owner, nn.Parameter):
            call.writes_state = self.writes_state = True
            self.weight_writes[id(owner)] = owner, call
        elif isinstance(owner, Tensor):
            call.writes += (_storage_of(owner)[0],)
            call.written += (owner,)

    def take_as_given(self, tensors: list[Tensor]) -> None:
        """Another rank is about to fill these, which a replay of their making would not do."""
        for tensor in tensors:
            if not tensor.requires_grad:
                self._made.pop(id(tensor), None)

    def note_test(self, tensor: Tensor, mark: Use = "tested") -> None:
        """Mark the call that made `tensor`, and all that went into it."""
        slot = self.reference(tensor)
        calls = [slot.call] if isinstance(slot, Slot) else []
        if isinstance(slot, Slot) and mark != "validated":
            self.last_tested = slot, tensor.detach() if tensor.numel() == 1 else None
        if mark not in self.gradient_uses and _may_be_of_gradients(tensor, slot):
            self.gradient_uses += (mark,)
        while calls:
            call = calls.pop()
            if not (getattr(call, mark) or call.dropped):
                setattr(call, mark, True)
                calls += call.parents
                calls += [call.last_write] if call.last_write else ()

    def note_comparison(self, number: Any) -> None:
        """After a backward, the loop may be putting a limit on the gradients' norm."""
        if self._settled and type(number) is Tensor and number.is_floating_point():
            is_norm = not number.dim() and _may_be_of_gradients(number, self.reference(number))
            if is_norm and "compared" not in self.gradient_uses:
                self.gradient_uses += ("compared",)

    def note_scalar(self, call: RecordedCall, scalar: Tensor) -> None:
        """Give it to the models whose results it is the first single number to come from."""
        calls, seen, call.scalars = list(call.parents), set(), ()
        while calls:
            if (each := calls.pop()).is_model:
                each.scalars = (*(each.scalars or ())[-_MOST_SCALARS:], scalar)
            elif each.from_model and each.scalars is None and each not in seen:
                seen.add(each)
                calls += each.parents

    def note_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        self.gradients[id(gradient)] = parameter
        self.exposures += 1

    def note_export(self, call: RecordedCall) -> None:
        self.exports, self.history.export = [*self.exports[-7:], call], call.site
        self.history.export_lines.note(call.site)

    def note_differentiation(self, call: RecordedCall) -> None:
        self.differentiation = call

    def save(self, call: RecordedCall, tensor: Tensor) -> bool:
        """Copy what `call` is about to overwrite. False if that cannot be done."""
        if id(tensor) not in self.saved:
            values = tensor.detach()
            if (
                not is_copyable(values)
                or self.held_bytes + self.reserved + values.nbytes > _INPUT_CAP
            ):
                return False
            self.saved[id(tensor)] = OldValues(tensor, values.clone(), call)
            self.held_bytes += values.nbytes
        return True

    def was_written(self, tensor: Tensor) -> bool:
        """Whether the recording knows of a change to this outside tensor."""
        storage = _storage_of(tensor)[0]
        return id(tensor) in self.saved or any(storage in call.writes for call in self.calls)

    def reference(self, tensor: Tensor) -> Reference:
        made = self._made.get(id(tensor))
        if made is not None and made[0]() is tensor:
            return made[1]
        if self.functions and not tensor.is_leaf and compat.is_custom_node(node := tensor.grad_fn):
            call = self.functions.get(compat.sequence_nr(node) or 0)
            if call is not None:
                return Slot(call, tensor.output_nr)
        parameter = self.gradients.get(id(tensor))
        if parameter is not None and parameter.grad is tensor:
            return GradientOf(parameter)
        return tensor

    def add_function(self, number: int, apply: Any, args: Any, site: Site) -> None:
        """A custom autograd function, whose results are recognised by their node."""
        call = self.functions[number] = self.add(apply, "apply", args, {}, site)
        call.modes = call.modes._replace(grad=True)
        self.capture_random(call, host=True)

    def owner(self, tensor: Tensor) -> Reference:
        """What a write to `tensor` lands in, through views, `.data` and `detach()`."""
        if type(tensor) is nn.Parameter:
            return tensor
        reference = self.reference(tensor)
        # A gradient may itself be a view, of DDP's bucket or of FSDP's flat gradient.
        if not isinstance(reference, GradientOf):
            reference = self.reference(compat.base(tensor))
        while isinstance(reference, Slot) and reference.call.name in _ALIASES:
            reference = reference.call.arguments[0][0]
            if isinstance(reference, Tensor):
                reference = self.reference(compat.base(reference))
        return reference

    def alive(self) -> list[tuple[Tensor, Slot]]:
        """What the calls made, and something still holds."""
        alive = []
        for key, (reference, slot) in list(self._made.items()):
            if reference() is None:
                del self._made[key]
            elif (tensor := compat.revive(reference)) is not None:
                alive.append((tensor, slot))
        return alive

    def trim(self, alive: list[tuple[Tensor, Slot]], wanted: list[Slot]) -> None:
        """Drop the calls that nothing can ask for.

        The next trim waits in proportion to what is left, so that all trims cost linear time.
        """
        kept_anyway = self._settled or self.functions or self._edges or self.exports
        if not (alive or wanted or kept_anyway or self.writes_state):
            return self.clear()
        needed = self._with_graphs(alive).union(self._keep_prefetched())
        tail = self.calls[self._settled :]
        needed.update([slot.call for slot in wanted], [c for c in tail if c.writes_state])
        needed = ancestors(tail, needed.union(self.exports))
        # A new result with no graph, such as a teacher's, may be about to join one.
        new = ancestors(tail, {slot.call for _, slot in alive if not slot.call.survived})
        kept: list[RecordedCall] = []
        lost: set[Hashable] = set()
        self._remember(tail)
        for call in tail:
            if call in needed or (
                call in new and not call.survived and lost.isdisjoint(call.parents + call.storages)
            ):
                call.survived += 1
                kept.append(call)
            else:
                lost.update(call.writes, [call])
                self._drop(call)
        self.calls[self._settled :] = kept
        self._forget_dropped()
        work = len(kept) + len(self._made)
        self.needs_trim, self.models_before_trim = False, max(_TRIM_MODELS, work // 4)
        self._trim_at_calls = min(len(self.calls) + max(_TRIM_CALLS, work), MOST_CALLS)
        self._trim_at_bytes = self.held_bytes + _TRIM_BYTES

    def trim_soon(self) -> None:
        self.models_before_trim = _TRIM_MODELS

    def has_model_with_graph(self, alive: list[tuple[Tensor, Slot]]) -> bool:
        """Whether a backward may yet go back to a model's call."""
        graphs = self._with_graphs(alive) if alive or self._edges else set()
        return not ancestors(self.calls, graphs).isdisjoint(self.models)

    def forget_backward(self) -> None:
        """The loop has thrown its gradients away: only graphs that are still alive matter."""
        self._keep([call for call in self.calls if not call.is_backward])

    def end_step(self, is_stale: Callable[[RecordedCall], bool]) -> None:
        """Release the step, but for calls of models that it did not update.

        A GAN's generator runs before the discriminator's update, and backward after it.
        """
        fresh: dict[RecordedCall, None] = {}
        for call in self.calls:
            usable = not (call.is_backward or is_stale(call)) and call.survived < _LONGEST_CARRY
            if usable and all(parent in fresh for parent in call.parents):
                call.survived += 1
                fresh[call] = None
        self._keep(list(fresh))

    def clear(self) -> None:
        """Drop every call, but for those that prepared a batch which is yet to be used."""
        may_prefetch = self._prefetches or self._preparing or self._prefetched
        if may_prefetch and (prefetched := self._keep_prefetched()):
            self._keep_only(prefetched)
            kept = self._made, self._held, self.saved, self.held_bytes
            self._reset()
            self._made, self._held, self.saved, self.held_bytes = kept
            self._trim_at_bytes += self.held_bytes
            self._prefetched, self.calls = self.calls, []
            return
        self._remember(self.calls)
        for call in self.calls:
            call.__dict__ = _DROPPED.copy()
        self.calls = []
        self._reset()

    def close(self) -> None:
        """Let go of every tensor, and of the weak references that `Module.to` would trip over."""
        self.forget_loads()
        self.history.known.clear()

    def give_up(self) -> None:
        self.forget_loads()
        self.gaps.add("the step was too long or too large to record whole")

    def _keep(self, candidates: list[RecordedCall]) -> None:
        kept = ancestors(candidates, self._with_graphs(self.alive()))
        if not kept:
            return self.clear()
        self._keep_only(kept | self._keep_prefetched())

    def _keep_prefetched(self) -> set[RecordedCall]:
        """Return the calls that prepared a batch for a later step, and let them stand alone.

        What they read of other calls' results, such as a mean, is from now on an outside tensor.
        """
        if self._prefetched:
            self.calls[:0], self._prefetched = self._prefetched, []
        if not (self._prefetches or self._preparing):
            return set()
        alive = {slot: tensor for tensor, slot in self.alive()}
        found = unused_preparation(self.calls, self._loads, alive)
        self._prefetches = bool(found)

        def cut(call: RecordedCall, slot: Slot) -> Reference:
            return slot if slot.call in found else self._refer(call, alive[slot], as_input=True)

        for call in found:
            if not found.issuperset(call.parents):
                call.arguments = map_tensors(functools.partial(cut, call), call.arguments, Slot)
                call.parents = [parent for parent in call.parents if parent in found]
        return found

    def _keep_only(self, kept: set[RecordedCall]) -> None:
        self._remember(self.calls)
        for call in self.calls:
            if call not in kept:
                self._drop(call)
        self.calls = [call for call in self.calls if call in kept]
        self._settled, self.models_before_trim = 0, _TRIM_MODELS
        self._forget_dropped()

    def _remember(self, calls: list[RecordedCall]) -> None:
        """Note which tensors `calls` read and who made what is alive, before they are dropped."""
        history = self.history
        known = history.known
        for call in calls:
            for tensor, _ in () if call.is_model else call.inputs:
                if id(tensor) not in known or known[id(tensor)][0]() is not tensor:
                    history.add(tensor, None)
            for tensor in call.written:
                version = compat.version(tensor)
                history.add(tensor, call.as_writer(version, True))
        for reference, slot in self._made.values():
            if (made := reference()) is not None and not made.requires_grad:
                write = slot.call.last_write
                last = write if write and not write.dropped else slot.call
                history.add(made, last.as_writer(compat.version(made), last is write))

    def _with_graphs(self, alive: list[tuple[Tensor, Slot]]) -> set[RecordedCall]:
        return {slot.call for tensor, slot in alive if not tensor.is_leaf}.union(
            self.functions.values(), (slot.call for slot in self._edges.values())
        )

    def _drop(self, call: RecordedCall) -> None:
        self.held_bytes -= _CALL_BYTES if call.random is None else _CALL_BYTES + _RANDOM_BYTES
        for storage in call.storages:
            held = self._held[storage]
            held[1] -= 1
            if not held[1]:
                self.held_bytes -= self._held.pop(storage)[0]
        call.__dict__ = _DROPPED.copy()

    def _forget_dropped(self) -> None:
        """What those calls made now counts as coming from outside."""
        self._made = {key: made for key, made in self._made.items() if not made[1].call.dropped}
        self.models = [call for call in self.models if not call.dropped]
        self.exports = [call for call in self.exports if not call.dropped]
        if self.differentiation is not None and self.differentiation.dropped:
            self.differentiation = None
        if self.weight_writes:
            self.weight_writes = {k: w for k, w in self.weight_writes.items() if not w[1].dropped}
        if self._edges:
            self._edges = {key: slot for key, slot in self._edges.items() if not slot.call.dropped}
        if self.functions:
            self.functions = {n: call for n, call in self.functions.items() if not call.dropped}
        for key in [key for key, old in self.saved.items() if old.call.dropped]:
            self.held_bytes -= self.saved.pop(key).values.nbytes

    def _refer(self, call: RecordedCall, tensor: Tensor, as_input: bool = False) -> Reference:
        """Return how `call` refers to the tensor. One that no call has made is held as an input."""
        if not as_input and (id(tensor) in self._made or self.functions or self.gradients):
            reference = self.reference(tensor)
            if type(reference) is Slot:
                call.parents.append(reference.call)
            elif type(reference) is GradientOf:
                call.gradient_of = reference.parameter
            if reference is not tensor:
                return reference
        try:
            memory, version = tensor.untyped_storage(), compat.strict_version(tensor)
            storage, size = memory.data_ptr() or id(tensor), memory.nbytes()
        except RuntimeError:  # an inference tensor, or one with no storage
            (storage, size), version = _storage_of(tensor), compat.version(tensor)
        if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
            if (held := self._held.get(storage)) is not None:
                held[1] += 1
            elif self.held_bytes + self.reserved + size <= _INPUT_CAP:
                self._held[storage] = [size, 1]
                self.held_bytes += size
            else:
                return WeakInput(tensor)
            call.storages.append(storage)
        call.inputs.append((tensor, version))
        return tensor


def _may_be_of_gradients(tensor: Tensor, reference: Reference) -> bool:
    """The norm that clipping returns is not recorded, so any number counts that no model made."""
    if isinstance(reference, Slot):
        call = reference.call
        return call.gradient_of is not None or (tensor.numel() == 1 and not call.from_model)
    return isinstance(reference, GradientOf) or tensor.numel() == 1


def _storage_of(tensor: Tensor) -> tuple[int, int]:
    """What holding the tensor keeps alive, and its size. A view keeps all of its base."""
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr() or id(tensor), storage.nbytes()
    except RuntimeError:
        return id(tensor), compat.local(tensor).numel() * tensor.element_size()
