"""The op tracer: scans what every op writes, and feeds the provenance."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from amp_guard import measure
from amp_guard.hooks import compat, patch_table, patches
from amp_guard.measure import Scan
from amp_guard.trace import operands, ops
from amp_guard.trace.calls import encode_call
from amp_guard.trace.event_queue import Action, EventQueue
from amp_guard.trace.events import BirthKind, Operand, OpEvent, Origin, Taint
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation
from amp_guard.trace.ops import OpInfo, Role
from amp_guard.trace.origins import Origins
from amp_guard.trace.provenance import Provenance, is_numpy
from amp_guard.trace.rounding import Roundings, lost_constant
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.stats import TensorStats

# The ops inside these obey CPU autocast, which is off while a dispatch mode runs.
_AUTOCAST_INSIDE = {
    getattr(torch.ops.aten, name).default
    for name in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
    if hasattr(torch.ops.aten, name)
}
_NUMBERS = (int, float, bool)
_IGNORED = Role.IGNORED  # looking up an enum's member is slow
_NOTHING: dict[int, Any] = {}
_TRACED_WHOLE = ("torch.nested", "torch._subclasses")

Observer = Callable[[OpEvent, Taint | None], None]


class _Before(NamedTuple):
    """An input as it was before the op overwrote it. Neither is set if it was large and finite."""

    stats: TensorStats | None
    copy: torch.Tensor | None


class Tracer(compat.TorchDispatchMode):
    """Where scans are deferred, events wait in its queue before the provenance sees them."""

    supports_higher_order_operators = True
    keeps_inputs_up_to = 2**14
    """Elements of an input that is copied before an in-place op, in case the op then fails."""
    obeys_unobserved = True
    intercepts = False
    """Whether `intercept` must see every op."""

    def __init__(self, is_muted: Callable[[], bool] = bool) -> None:
        super().__init__()
        self.provenance = Provenance()
        self.origins = Origins()
        self._is_muted = is_muted
        self._flags = vars(patches.thread)
        """Of the thread that it serves. It follows that thread's backward onto a device's."""
        self.observer: Observer | None = None
        """Told of every op with a non-finite output."""
        self.observe_finite = False
        self._roundings = Roundings()
        self.queue = EventQueue()
        self._wrappers = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._wrappers.enter_context(patch_table.TRACE.installed())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._wrappers:
            super().__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while it traces, so torch's wrapper would only cost time."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = ops.describe(func)
        if info.reads_constants:
            # TorchScript's constants reach a mode as numbers, which these ops refuse.
            args = [torch.as_tensor(each) if type(each) in _NUMBERS else each for each in args]
        if self._is_off():
            return func(*args, **kwargs)
        origin = self.origins.note(
            info.name, writes_view=bool(info.written) and _writes_view(info, args)
        )
        if not (types or self.intercepts):
            if info.role is _IGNORED:
                return func(*args, **kwargs)
            if info.is_simple and not kwargs.get("non_blocking") and self._is_quiet(info, args):
                return self._run_simple(func, OpInvocation(info, args, kwargs), origin)
        call = OpInvocation(info, args, kwargs)
        if any(map(_unwraps, types)):
            # A subclass, such as a DTensor or a float8 tensor, then runs ops on the plain tensors
            # inside it, and those come back here. It may have no memory of its own to copy.
            return NotImplemented
        if call.info.role is Role.COMMUNICATES:
            self._safely(self._send, call)
        self.intercept(call)
        if call.info.role is Role.IGNORED:
            return func(*args, **kwargs)
        before = self._safely(self._look_before, call)
        if func in _AUTOCAST_INSIDE:
            with torch.overrides.enable_reentrant_dispatch():
                enabled = torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled):
                call.result = func(*args, **kwargs)
        elif torch.is_inference_mode_enabled():
            call.result = compat.run_as_without_mode(func, args, kwargs)
        else:
            call.result = func(*args, **kwargs)
        if before is not None:
            self._safely(self._look_after, func, call, origin, before)
        return call.result

    def intercept(self, call: OpInvocation) -> None:
        """A chance for a subclass to act before the op runs."""

    def run_function(
        self, name: str, run: Callable[[], Any], arguments: Any, is_backward: bool
    ) -> Any:
        """Run the forward or the backward of a custom autograd function."""
        if self._is_off():
            return run()
        event = self._safely(self._enter_function, name, arguments, is_backward)
        if event is None:
            return run()
        result = None
        try:
            result = run()
        finally:
            self._safely(self._exit_function, event, arguments, result)
        return result

    def note_export(self, tensor: torch.Tensor, name: str) -> None:
        may_be_bad = self.queue or self.provenance.taints or self.provenance.suspects
        if may_be_bad and not self._is_off():
            self._safely(self._export, tensor, name)

    def note_unscanned(
        self, call: OpInvocation, origin: Origin | None, tensors: list[torch.Tensor]
    ) -> None:
        """Memory that is new, or that a collective is filling."""
        moved = [Operand.of("output", tensor) for tensor in tensors]
        event = OpEvent(call.info, origin or self.origins.of(call.info.name), moved, moved)
        self.queue.submit(self._record, event, [], [])

    def end_step(self) -> None:
        self.provenance.prune()
        self.origins.age()
        self._roundings.clear()

    def _is_off(self) -> bool:
        unobserved = self._flags.get("unobserved") or patches.thread.unobserved
        return self._is_muted() or (self.obeys_unobserved and unobserved)

    def _is_quiet(self, info: OpInfo, args: Any) -> bool:
        """Whether an op with a finite result would leave nothing to note."""
        taints = self.provenance.taints
        return not (
            self.observe_finite
            or self.queue
            or self._roundings
            or self.provenance.functions
            or (info.written and taints and compat.storage_key(args[0]) in taints)
            or (info.has_epsilon and float in map(type, args) and _may_lose_constant(info, args))
            or torch.is_inference_mode_enabled()
        )

    def _run_simple(self, op: Any, call: OpInvocation, origin: Origin | None) -> Any:
        """The same as the general way, with less Python for a finite result on the CPU."""
        before: Any = _NOTHING
        if call.info.written:
            target = call.args[0]
            if target.numel() > self.keeps_inputs_up_to and _is_known_finite(target):
                before = {id(target): _Before(None, None)}
            else:
                before = self._safely(self._look_before, call)
        call.result = result = op(*call.args, **call.kwargs)
        if not _is_known_finite(result) and before is not None and not measure.capturing():
            self._safely(self._look_after, op, call, origin, before)
        return result

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with measure.hidden():
                return function(*args)
        except NumericsError:
            raise
        except Exception as error:
            own_failure("an op could not be traced, and is not checked", error)
            return None

    def _look_before(self, call: OpInvocation) -> dict[int, _Before] | Scan | None:
        if measure.capturing():
            return None
        if not call.info.written or call.info.role is not Role.COMPUTES:
            return {}
        overwritten = call.written(read_too=True)
        if self.queue.defers(overwritten):
            return measure.scan_stats(overwritten)
        before = {}
        for tensor in overwritten:
            if tensor.numel() <= self.keeps_inputs_up_to:
                before[id(tensor)] = _Before(None, tensor.clone())
            else:
                bad = not measure.is_finite(tensor)
                before[id(tensor)] = _Before(_stats(tensor) if bad else None, None)
        return before

    def _look_after(
        self, op: Any, call: OpInvocation, origin: Origin | None, before: dict[int, _Before] | Scan
    ) -> None:
        info = call.info
        if info.role is Role.EXPORTS:
            is_bad = type(call.result) is float and not math.isfinite(call.result)
            return self._export(call.args[0], "item") if is_bad else None
        if info.role is Role.REINTERPRETS:
            whole = compat.base(call.args[0])
            is_frozen = isinstance(whole, torch.nn.Parameter) and not whole.requires_grad
            if is_frozen and not call.result.is_floating_point():
                self.provenance.packed.add(compat.storage_key(whole))
            return None
        outputs = call.outputs()
        if info.role is Role.MAY_COPY and outputs:
            same = compat.storage_key(outputs[0]) is compat.storage_key(call.args[0])
            outputs = [] if same else outputs
        if info.role is Role.COMMUNICATES:
            outputs = call.received()
        if not any(t.is_floating_point() or t.is_complex() for t in outputs):
            return
        if info.role is Role.LIFTS and not (
            outputs[0].is_cpu and bool(outputs[0].isfinite().all())
        ):
            shares_memory = is_numpy(compat.storage_key(outputs[0]))
            origin = self.origins.of("from_numpy" if shares_memory else "tensor")
            call.info = dataclasses.replace(info, name=origin.op)
        if info.role in (Role.ALLOCATES, Role.COMMUNICATES):
            return self.note_unscanned(call, origin, outputs)
        if "non_blocking" in info.arguments:
            outputs = [item.readable(t) for item in call.items() for t in item.outputs()]
        if isinstance(before, Scan) or self.queue.defers(outputs):
            return self._enqueue(call, origin or self.origins.of(info.name), before)
        for item in call.items():
            self._examine(op, item, origin, before)

    def _examine(
        self, op: Any, call: OpInvocation, origin: Origin | None, before: dict[int, _Before]
    ) -> None:
        outputs = call.outputs()
        may_round = self._roundings or call.info.has_epsilon
        rounded = self._roundings.follow(call, outputs) if may_round else None
        clean = all(measure.is_finite(call.readable(tensor)) for tensor in outputs)
        if clean and not self.observe_finite:
            if call.info.written and self.provenance.taints:
                self._clear_taints(call.written())
            self.provenance.suspect(map(compat.storage_key, outputs))
            return
        read = [] if clean or call.info.role is Role.LIFTS else operands.input_operands(call)
        wrote = operands.output_operands(call)
        values: list[tuple[Operand, torch.Tensor]] = [(o, call.readable(t)) for o, t in wrote]
        for operand, tensor in read:
            operand.stats, tensor = before.get(id(tensor), (None, tensor))
            if tensor is not None:
                values.append((operand, call.readable(tensor)))
        scan = measure.scan_stats([tensor for _, tensor in values])
        for index, (operand, _) in enumerate(values):
            operand.stats = scan.stats(index)
        event = OpEvent(
            call.info,
            origin or self.origins.of(call.info.name),
            [operand for operand, _ in read],
            [operand for operand, _ in wrote],
            call.non_finite_constants(),
            rounded=rounded,
        )
        taint = self.provenance.record(event)
        if taint and taint.birth.event is event and taint.birth.kind is not BirthKind.DELIBERATE:
            names = {id(tensor): operand.name for operand, tensor in (*wrote, *read)}
            event.call = encode_call(op, call.args, call.kwargs, lambda t: names.get(id(t), ""))
            operands.keep_values(values)
            if taint.birth.kind is BirthKind.OUTSIDE:
                event.batch = operands.batch_names(event.inputs)
        self._tell(event, taint)

    def _clear_taints(self, written: list[torch.Tensor]) -> None:
        for tensor in written:
            key = compat.storage_key(tensor)
            if key in self.provenance.taints and operands.fills_storage(tensor, key):
                del self.provenance.taints[key]

    def _enqueue(self, call: OpInvocation, origin: Origin, before: object) -> None:
        """Scan the inputs too: by the time that the numbers are read, they are gone."""
        overwritten = call.written(read_too=True) if isinstance(before, Scan) else []
        early = {id(tensor): Operand("") for tensor in overwritten}
        late: list[tuple[Operand, torch.Tensor]] = []
        events = []
        for item in call.items():
            read = [] if call.info.role is Role.LIFTS else operands.input_operands(item)
            wrote = operands.output_operands(item)
            late += [(operand, item.readable(tensor)) for operand, tensor in wrote]
            for operand, tensor in read:
                if id(tensor) in early:
                    early[id(tensor)] = operand
                elif tensor is not None:
                    late.append((operand, item.readable(tensor)))
            inputs, outputs = [o for o, _ in read], [o for o, _ in wrote]
            events.append(OpEvent(call.info, origin, inputs, outputs, item.non_finite_constants()))
        scans = [(measure.scan_stats([t for _, t in late]), [operand for operand, _ in late])]
        if isinstance(before, Scan):
            scans.append((before, [early[id(tensor)] for tensor in overwritten]))
        for number, event in enumerate(events):
            self.queue.add(self._record, event, [] if number else scans, self.observe_finite)

    def _enter_function(self, name: str, arguments: Any, is_backward: bool) -> OpEvent | None:
        if compat.is_capturing():
            return None
        origin = self.origins.of(name) if is_backward else self.origins.of_function(name)
        info = OpInfo(name, Role.COMPUTES, is_custom=True)
        return self._hand_over(self.provenance.enter_function, info, origin, arguments)

    def _exit_function(self, event: OpEvent, arguments: Any, result: Any) -> None:
        results = _floating(result)
        wrote = operands.output_operands(OpInvocation(event.info, (), {}, results))
        event.outputs = [operand for operand, _ in wrote]
        overwritten = {operand.key for operand in event.outputs}
        read = zip(event.inputs, _floating(arguments), strict=False)
        values = [each for each in read if each[0].key not in overwritten] + wrote
        # A queued event must not keep them alive.
        values = [] if self.queue.defers(results) else values

        def finish(event: OpEvent) -> None:
            if (taint := self.provenance.exit_function(event)) is not None:
                if taint.birth.event is event and values:
                    operands.keep_values(values)
                    event.batch = operands.batch_names(event.inputs)
                self._tell(event, taint)

        self.queue.submit(finish, event, event.outputs, results)

    def _export(self, tensor: torch.Tensor, name: str) -> None:
        if _floating(tensor):  # In a replay without backward, a gradient is None.
            info = OpInfo(name, Role.EXPORTS)
            self._hand_over(self.provenance.export, info, self.origins.of(name), tensor)

    def _send(self, call: OpInvocation) -> None:
        origin = self.origins.of(call.info.name)
        self._hand_over(self.provenance.send, call.info, origin, call.sent())

    def _hand_over(self, action: Action, info: OpInfo, origin: Origin, arguments: Any) -> OpEvent:
        """Scan values that leave the traced ops: for a custom kernel, Python or another rank."""
        tensors = _floating(arguments)
        inputs = [Operand.of(f"input {n}", tensor) for n, tensor in enumerate(tensors)]
        event = OpEvent(info, origin, inputs, [])
        self.queue.submit(action, event, inputs, tensors)
        return event

    def _record(self, event: OpEvent) -> None:
        self._tell(event, self.provenance.record(event))

    def _tell(self, event: OpEvent, taint: Taint | None) -> None:
        if self.observer is not None and (taint is not None or self.observe_finite):
            self.observer(event, taint)


def _unwraps(kind: Any) -> bool:
    dispatches = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not kind.__module__.startswith(_TRACED_WHOLE)


def _floating(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _stats(tensor: torch.Tensor) -> TensorStats:
    return measure.scan_stats([tensor]).stats(0)


def _is_known_finite(result: Any) -> bool:
    peak = measure.quick_peak(result)
    return peak is not None and peak < math.inf


def _may_lose_constant(info: OpInfo, args: Any) -> bool:
    """A float32 input makes a result at least as wide, unless it is a lone number."""
    is_wide = isinstance(args[0], torch.Tensor) and args[0].dtype is torch.float32 and args[0].dim()
    return not is_wide or lost_constant(info.name, torch.float32, args) is not None


def _writes_view(info: OpInfo, args: Any) -> bool:
    target = args[0] if info.written[0] == 0 and args else None
    return isinstance(target, torch.Tensor) and compat.base(target) is not target
