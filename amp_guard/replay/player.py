"""Runs recorded calls again, on stand-ins for the tensors that have gradients."""

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from amp_guard import measure
from amp_guard.hooks import call_sites, compat, patches
from amp_guard.hooks.model_tree import Table, buffer_table, is_a, parameter_table, walk
from amp_guard.replay import escapes
from amp_guard.replay.arguments import ObjectState
from amp_guard.replay.call_state import Contents, Holder
from amp_guard.replay.calls import (
    REFERENCES,
    GradientOf,
    Modes,
    RecordedCall,
    Reference,
    Slot,
    WeakInput,
    current_modes,
    from_models,
)
from amp_guard.replay.errors import ReplayError, describe, is_out_of_memory
from amp_guard.replay.recording import OldValues
from amp_guard.replay.tracer import ReplayTracer
from amp_guard.replay.variant import BufferOf, Replayed, ReplayedValue, ReplayInput, Variant, Wanted
from amp_guard.state import overwrite
from amp_guard.state.objects import refill
from amp_guard.state.reach import contents
from amp_guard.trace.events import STANDS_FOR, BirthKind, OpEvent, Taint
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.numbers import worse


class Player:
    """Makes one replay, inside `tracer.isolation`. Its own changes are undone as `stack` closes."""

    def __init__(
        self,
        source: ReplayInput,
        variant: Variant,
        tracer: ReplayTracer,
        stack: contextlib.ExitStack,
        *,
        healthy: bool,
    ) -> None:
        self._source, self._variant, self._tracer, self._stack = source, variant, tracer, stack
        self._calls = list(source.recording.calls if variant.calls is None else variant.calls)
        self._replaces_in = from_models(self._calls) if variant.at_models else set(self._calls)
        self.modules: set[nn.Module] = set()
        self._peaks: dict[nn.Module, float] = {}
        self._met: list[nn.Module] = []
        self._last: Taint | None = None
        self._out_of_memory = False
        self._escaped: dict[RecordedCall, list[torch.Tensor]] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._results: dict[RecordedCall, list[torch.Tensor]] = {}
        self._failures: dict[RecordedCall, str] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}
        """For each tensor attribute: as it was recorded, and as the last call found it."""
        self._last_modes: Modes | None = None
        # To clear the cache inside the loop's own autocast region would change a healthy run.
        self._caches_casts = not (healthy and compat.in_autocast_region())
        tracer.observer = self._note
        # A cycle would keep the replay's tensors until the next garbage collection.
        stack.callback(setattr, tracer, "observer", None)
        self._prepare()

    def _prepare(self) -> None:
        stack, calls = self._stack, self._calls
        modules = [call.function for call in calls if isinstance(call.function, nn.Module)]
        modules += [m for call in calls for ref in call.site.modules if (m := ref()) is not None]
        stack.enter_context(patches.unobserved(replaying=self))
        stack.enter_context(compat.eager())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_as_fabric_backward())
        stack.callback(self._clear_casts)
        self._tracer.isolation.add(code for call in calls for code in _code_of(call))
        self._rewind([*self._source.models, *modules])
        self._rewind_attributes()
        if self._tracer.scans:
            self._tracer.provenance.unchanged = self._unchanged_storages()
            self._tracer.provenance.export_lines = self._source.recording.history.export_lines
        self._unwrite()

    def before_module(self, module: nn.Module) -> None:
        if module not in self.modules:
            self._met.append(module)
            self._rewind([module])
        self._tracer.running.append(module)

    def after_module(self, module: nn.Module, result: Any) -> None:
        self._tracer.running.pop()
        if self._tracer.scans and not compat.in_functorch():
            for tensor in tensors_in(result):
                self._peaks[module] = worse(self._peaks.get(module, 0.0), measure.peak(tensor))

    def _rewind(self, modules: list[nn.Module]) -> None:
        """Put stand-ins into the modules, so that no real gradient, hook or buffer is reached."""
        old = {(id(buffers), name): values for buffers, name, values in self._source.buffers}
        self._tracer.isolation.add(modules)
        parts = {part for module in modules for part in walk(module)} - self.modules
        self.modules |= parts
        for part in parts:
            if is_a(part, "LightningModule"):
                vars(part).update(log=_ignore, log_dict=_ignore, print=_ignore)
            for name, parameter in parameter_table(part).items():
                values = old.get((id(parameter_table(part)), name))
                if parameter is not None and values is not None:
                    frozen = nn.Parameter(values.clone(), requires_grad=False)
                    self._stand_ins.setdefault(id(parameter), (parameter, frozen))
                if parameter is not None:
                    self._put(parameter_table(part), name, self._stand_in(parameter))
            for name, buffer in buffer_table(part).items():
                values = old.get((id(buffer_table(part)), name))
                if buffer is not None and values is not None:
                    twin = self._stand_ins.setdefault(id(buffer), (buffer, values.clone()))[1]
                    setattr(twin, STANDS_FOR, buffer)
                    self._put(buffer_table(part), name, twin)

    def _rewind_attributes(self) -> None:
        for owner, name, tensor, version in self._source.attributes:
            if compat.version(tensor) == version and name in vars(owner):
                # A library's object would otherwise be saved later, with the old tensor in it.
                self._tracer.isolation.objects.add_foreign(owner)
                self._put(vars(owner), name, self._stand_in(tensor))

    def _put(self, table: Table, name: str, tensor: torch.Tensor) -> None:
        """Until the replay ends. `isolated` cannot reach the tables of a scripted module."""
        self._stack.callback(table.__setitem__, name, table[name])
        table[name] = tensor

    def _unchanged_storages(self) -> set[compat.StorageKey | None]:
        """Those of the weights and buffers, and of inputs that are or will be as they were."""
        recording = self._source.recording
        tables = (table(part) for part in self.modules for table in (parameter_table, buffer_table))
        tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        tensors += [real for real, _ in self._stand_ins.values()]
        tensors += [old.tensor for old in recording.saved.values()]
        tensors += [t for *_, t, version in self._source.attributes if compat.version(t) == version]
        reads = (call for call in reversed(self._calls) if call.is_model or not call.written)
        first_reads = {id(each[0]): each for call in reads for each in call.inputs}
        tensors += [t for t, version in first_reads.values() if compat.version(t) == version]
        return set(map(compat.storage_key, tensors))

    def _unwrite(self) -> None:
        """Give outside tensors the values that they had before the step wrote them."""
        for tensor, values, _ in reversed(self._overwritten()):
            # One that `resize_` or `out=` has given another shape was filled anew.
            if tensor.shape == values.shape:
                twin = self._stand_in(tensor)
                self._tracer.isolation.writes.protect(twin)
                overwrite(twin, values)

    def _overwritten(self) -> list[OldValues]:
        """Return the writes to undo. One that went into a model ahead of the chosen calls stays."""
        recording = self._source.recording
        if self._variant.calls is None or not recording.saved:
            return list(recording.saved.values())
        state = (
            t for model in self._source.models for t in (*model.parameters(), *model.buffers())
        )
        storages, chosen = set(map(compat.storage_key, state)), set(self._calls)
        written = {storage for call in chosen for storage in call.writes}
        models = [n for n, call in enumerate(recording.calls) if call.is_model and call in chosen]
        undone = chosen.union(recording.calls[models[-1] :] if models else ())
        return [
            old
            for old in recording.saved.values()
            if compat.storage_key(old.tensor) not in storages
            or old.call in undone
            or not written.isdisjoint(old.call.writes)
        ]

    def play(self, wanted: Sequence[Wanted]) -> None:
        # A sharded model is left in a sound state only by a whole pass.
        calls, backward = self._calls, self._variant.backward or self._tracer.with_all_ranks
        self._escaped = escapes.escaped(calls, wanted)
        kept = {item.call for item in wanted if isinstance(item, Slot)}
        last_use = {call: call for call in calls}
        last_use.update((parent, call) for call in calls for parent in call.parents)
        leaves: dict[RecordedCall, list[tuple[torch.Tensor, Slot]]] = {}
        for tensor, slot in self._source.recording.alive():
            if tensor.is_leaf and tensor.requires_grad:
                leaves.setdefault(slot.call, []).append((tensor, slot))
        for call in calls:
            if backward or not call.is_backward:
                self._run(call)
            for leaf, slot in leaves.get(call, ()):
                if slot.index < len(self._results.get(call, ())):
                    self._stand_ins[id(leaf)] = leaf, self._results[call][slot.index]
            # Or every micro-batch's activations would be alive at once.
            for done in {call, *call.parents}:
                if last_use.get(done) is call and done in self._results:
                    results = self._results.pop(done)
                    if done in kept:
                        self._results[done] = list(map(_without_graph, results))

    def values(self, wanted: Sequence[Reference]) -> list[torch.Tensor | None]:
        """Return the tensors after `play`, or raise if a call that they may depend on failed."""
        if self._out_of_memory:
            raise torch.OutOfMemoryError
        for call, reason in self._failures.items():
            # Others may fail freely, such as one that reads a gradient where there is none.
            if call.is_model or call.is_backward or self._variant.calls is not None:
                raise ReplayError(reason)
        return [value if value is None else value.detach() for value in map(self._given, wanted)]

    def findings(self, wanted: Sequence[Wanted], watched: Sequence[Slot]) -> Replayed:
        """Return what the tracer saw during `play`."""
        values = {}
        for slot in watched:
            with contextlib.suppress(ReplayError):
                if (value := self._given(slot)) is not None:
                    values[id(slot)] = value
        provenance = self._tracer.provenance
        return Replayed(
            list(map(self._outcome, wanted)),
            values,
            provenance.sent,
            self._peaks,
            self._met,
            self._last,
            self._out_of_memory,
            provenance.exports,
            self._tracer.left_out,
        )

    def _outcome(self, wanted: Wanted) -> ReplayedValue | str:
        try:
            if isinstance(wanted, BufferOf):
                value = compat.member(wanted.buffers, wanted.name)
            else:
                value = self._given(wanted)
        except ReplayError as error:
            return str(error)
        peak = 0.0 if value is None else measure.peak(value)
        if value is not None and not math.isfinite(peak):
            return ReplayedValue(peak, self._tracer.provenance.taint_of(value))
        for call, reason in self._failures.items() if not isinstance(wanted, Slot) else ():
            if call.is_backward or call.is_model:
                return reason
        return ReplayedValue(peak)

    def _run(self, call: RecordedCall) -> None:
        try:
            resolve = self._given if call in self._replaces_in else self._resolve
            args, kwargs = map_tensors(resolve, call.arguments, REFERENCES)
            if call.objects:
                args = [self._rebuild(call.objects, value) for value in args]
                kwargs = {key: self._rebuild(call.objects, value) for key, value in kwargs.items()}
            training = bool(call.training) and not self._variant.evaluating
            if isinstance(call.function, nn.Module) and call.function.training != training:
                call.function.train(training)
            for module, name, value in call.attributes.items() if call.attributes else ():
                self._set_attribute(module, name, value)
            if call.random is not None:
                self._tracer.isolation.add(call.random.generators)
                call.random.restore()
            function = call.function
            if call in self._source.recording.exports:
                function, args, kwargs = (
                    self._tracer.note_export,
                    [args[0], call.name.strip("_")],
                    {},
                )
            modes = call.modes if self._caches_casts else call.modes._replace(caches_casts=False)
            if modes != self._last_modes:
                self._clear_casts()
            self._last_modes = modes
            with _entered(modes, self._variant.dtype), self._catching_escapes(call):
                result = call_sites.call_from(call.site, function, args, kwargs)
                self._results[call] = tensors_in(result)
            if call.is_backward or call.writes_state:
                self._clear_casts()
        except ReplayError as error:
            self._failures[call] = str(error)
        except Exception as error:
            self._out_of_memory |= is_out_of_memory(error)
            # A call that the harm does not depend on, such as logging, may fail freely.
            self._failures[call] = f"{call.name} failed ({describe(error)})"

    def _clear_casts(self) -> None:
        if self._caches_casts:
            torch.clear_autocast_cache()

    def _set_attribute(self, module: Holder, name: str, value: Any) -> None:
        """Give it the value that the call saw, unless the replay's last call has made that."""
        attributes = vars(module)
        if name not in attributes or (name == "training" and self._variant.evaluating):
            return
        if isinstance(module, ModuleType):
            self._tracer.isolation.objects.add_entry(attributes, name)
        if isinstance(value, torch.Tensor):
            recorded, found = self._attributes.get((id(module), name), (None, attributes[name]))
            if recorded is not value and attributes[name] is found:
                attributes[name] = self._stand_in(value)
            self._attributes[id(module), name] = value, attributes[name]
        elif isinstance(value, Contents):
            # In place, since other modules and hooks may share it.
            self._tracer.isolation.add([value.container])
            refill(value.container, contents(value.copy))
            attributes[name] = value.owner
        else:
            attributes[name] = value

    def _rebuild(self, objects: dict[int, Any], value: Any) -> Any:
        def resolve(item: Any) -> Any:
            return self._given(item) if isinstance(item, REFERENCES) else item

        return ObjectState.rebuild(objects[id(value)], resolve) if id(value) in objects else value

    @contextlib.contextmanager
    def _catching_escapes(self, call: RecordedCall) -> Iterator[None]:
        shift = compat.next_sequence_nr() - call.nodes.start
        self._tracer.made = [] if call in self._escaped else None
        try:
            yield
        finally:
            references, self._tracer.made = self._tracer.made or [], None
            made = [tensor for tensor in map(compat.revive, references) if tensor is not None]
            for tensor in self._escaped.get(call, ()):
                twin = escapes.counterpart(tensor, shift, made, self._results.get(call, []))
                if twin is not None:
                    self._stand_ins[id(tensor)] = tensor, twin

    def _note(self, event: OpEvent, taint: Taint | None) -> None:
        if taint is None:
            return
        # A NaN that was filled in is a marker, such as a missing label, until a model spreads it.
        is_spread = event.origin.site.modules and event is not taint.birth.event
        has_nan = is_spread and any(each.stats and each.stats.num_nan for each in event.outputs)
        if has_nan or taint.birth.kind in (BirthKind.MADE, BirthKind.OUTSIDE):
            self._last = taint

    def _given(self, reference: Reference) -> torch.Tensor | None:
        """Return the variant's tensor in its place, if there is one."""
        replaced = self._variant.replaced
        if id(reference) in replaced and not isinstance(reference, nn.Parameter):
            reference = replaced[id(reference)]
        return self._resolve(reference)

    def _resolve(self, reference: Reference) -> torch.Tensor | None:
        if isinstance(reference, GradientOf):
            twin = self._stand_in(reference.parameter)
            return twin.grad
        if isinstance(reference, WeakInput):
            if (tensor := reference.get()) is None:
                raise ReplayError("its inputs did not fit under the guard's memory cap")
            return self._stand_in(tensor)
        if isinstance(reference, torch.Tensor):
            return self._stand_in(reference)
        results = self._results.get(reference.call, [])
        if reference.index >= len(results):
            raise ReplayError(self._failures.get(reference.call, "a call returned other results"))
        return results[reference.index]

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        is_parameter = isinstance(tensor, nn.Parameter)
        # FSDP knows its parameters by identity. Their gradients have been set aside.
        if not tensor.requires_grad or (is_parameter and self._tracer.with_all_ranks):
            return tensor
        with measure.hidden() if not compat.is_sharded(tensor) else contextlib.nullcontext():
            other = self._variant.replaced.get(id(tensor), tensor)
            values = (other if is_parameter else tensor).detach()
        twin = nn.Parameter(values) if is_parameter else values.requires_grad_()
        vars(twin).update(vars(tensor))
        for hook in compat.gradient_hooks(tensor) if tensor.is_leaf else ():
            twin.register_hook(hook)
        self._stand_ins[id(tensor)] = tensor, twin
        self._stand_ins[id(twin)] = twin, twin
        return twin


def _code_of(call: RecordedCall) -> list[Any]:
    """Return what may lead to the user's code: a hook is an argument of `register_hook`."""
    given = [*call.arguments[0], *call.arguments[1].values()]
    return [call.function, *(given if call.is_model else filter(callable, given))]


@contextlib.contextmanager
def _as_fabric_backward() -> Iterator[None]:
    """Fabric's wrapper of a model refuses any backward that `fabric.backward` did not start."""
    loaded = (
        sys.modules.get(f"{name}.wrappers") for name in ("lightning.fabric", "lightning_fabric")
    )
    spaces = [vars(module) for module in loaded if hasattr(module, "_in_fabric_backward")]
    with contextlib.ExitStack() as stack:
        for space in spaces:
            stack.callback(space.__setitem__, "_in_fabric_backward", space["_in_fabric_backward"])
            space["_in_fabric_backward"] = True
        yield


@contextlib.contextmanager
def _entered(modes: Modes, autocast_to: torch.dtype | None) -> Iterator[None]:
    """Autocast is switched by hand: leaving its context would drop the cached weight casts."""
    now = current_modes()
    current, default = now.autocast, modes.default_dtype
    if autocast_to is torch.float32 and default.itemsize < 4:
        default = torch.float32
    dtypes = [(device, torch.get_autocast_dtype(device)) for device, _ in modes.autocast]
    with (
        torch.inference_mode(modes.inference),
        torch.set_grad_enabled(modes.grad),
        # On a device's own thread, the patches would not know that backward is being replayed.
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            torch.set_default_dtype(default)
            torch.set_autocast_cache_enabled(modes.caches_casts)
            for device, _ in current:
                torch.set_autocast_enabled(device, False)
            for device, dtype in modes.autocast if autocast_to is not torch.float32 else ():
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, autocast_to or dtype)
            yield
        finally:
            torch.set_default_dtype(now.default_dtype)
            torch.set_autocast_cache_enabled(now.caches_casts)
            for device, dtype in dtypes:
                torch.set_autocast_enabled(device, False)
                torch.set_autocast_dtype(device, dtype)
            for device, _ in current:
                torch.set_autocast_enabled(device, True)


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None
