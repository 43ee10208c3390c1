"""Runs each op as it ran, and once more on the float32 shadows of its inputs.

The result of a large matrix product counts as exact. That keeps the ordinary rounding of a deep
model out of the shadows, and spares running its costly ops twice. The exception is a result whose
values share a large offset.
"""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from amp_guard.auditing.by_op import rules, tables
from amp_guard.auditing.by_op.draws import dropout_rate, without_dropout
from amp_guard.auditing.by_op.places import Member, Places
from amp_guard.auditing.by_op.shadows import History, Operand, Rounding, Shadows, is_plain
from amp_guard.auditing.by_op.states import Change, State, States
from amp_guard.auditing.by_op.suspects import Suspect
from amp_guard.auditing.by_op.watching import Finish, WatchingMode
from amp_guard.float32.widening import NARROW, wide_copy, widen
from amp_guard.hooks import compat, tf32
from amp_guard.trace import equivalents
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.trace.operands import OpInvocation
from amp_guard.trace.ops import OpInfo, Role
from amp_guard.vocabulary.names import bare_op

MOST_OPS = 100_000
"""That one run shadows."""
# With the position of the operand whose last dimension is summed over.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "matmul": 0, "linear": 0}
_PRODUCTS |= {"addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
_OTHER_PRODUCTS = re.compile("conv|rnn|lstm|gru|_mm$|einsum|transformer|linear")
# Coordinates times frequencies, and not a layer.
_SHORT_SUM = 4
_GATHERS = {"embedding", "index", "index_select", "gather"}


class _Call(NamedTuple):
    op: Any
    info: OpInfo
    name: str
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Operand]
    """As they were before the op. Only the floating-point ones."""


class ShadowMode(WatchingMode):
    """One forward pass. What it finds is in `suspects` once it has been left."""

    def __init__(self, places: Places, nudged: Collection[State] = ()) -> None:
        """With `nudged` states nothing is judged: the run is only for their `changes`."""
        super().__init__()
        self.suspects: dict[object, Suspect] = {}
        self.changes: dict[State, Change] = {}
        self.followed = self.too_large = 0
        """Counts of ops."""
        self.met_float8 = False
        self._places, self._shadows, self._judges = places, Shadows(), not nudged
        self._states = States(places, self._shadows, nudged)
        self._members: dict[compat.StorageKey | None, Member] = {}
        self._tables: set[object] = set()

    def __enter__(self) -> Self:
        self._members = self._places.members()
        self._safely(self._states.begin)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.changes = self._safely(self._states.changes) or {}
        self._shadows.clear()

    def begin(self, op: Any, info: OpInfo, args: Any, kwargs: Any) -> Finish | None:
        if self.followed >= MOST_OPS:
            return None
        given = tensors_in((args, kwargs))
        written = OpInvocation(info, args, kwargs).written()
        if not all(map(is_plain, given)):
            self._reset(written)
            return None
        outside = [t for t in given if self._is_outside(t)]
        for tensor in outside:
            self._states.before_read(tensor)
            self._note_arrival(tensor, info.name)
        inputs = [self._shadows.of(tensor) for tensor in given if tensor.is_floating_point()]
        call = _Call(op, info, bare_op(info.name), args, kwargs, inputs)
        targets = None
        if written and self._follows(call, written):
            for tensor in written:
                if compat.storage_key(tensor) not in self._members:
                    self._states.before_write(tensor)
            targets = {id(tensor): self._shadows.writable(tensor) for tensor in written}
            inputs[:] = [_copied(each) if id(each.real) in targets else each for each in inputs]

        def finish(result: Any) -> None:
            outputs = OpInvocation(info, args, kwargs, result).outputs()
            keys = map(compat.storage_key, given)
            if info.role is Role.MAY_COPY and compat.storage_key(result) in keys:
                return  # It is a view.
            if not outputs or not all(map(is_plain, outputs)):
                return
            self.met_float8 |= outputs[0].is_floating_point() and outputs[0].itemsize == 1
            self._check_tables(call, outside, outputs[0])
            if targets or (not written and self._follows(call, outputs)):
                self._follow(call, outputs, targets or {})
            else:
                self._reset(outputs)

        return finish

    def _follows(self, call: _Call, outputs: list[Tensor]) -> bool:
        """Whether float32 could give another result that matters, at a bearable cost."""
        info, name, inputs, first = call.info, call.name, call.inputs, outputs[0]
        tensors = [*outputs, *(each.real for each in inputs)]
        if info.is_custom or info.per_item or not info.arguments or not first.numel():
            return False
        # Running it twice would move a generator. Attention is run again without its dropout.
        draws = info.draws and "dropout_p" not in info.arguments
        if draws or any(t.is_floating_point() and t.itemsize == 1 for t in tensors):
            return False
        has_positions = any(each.history.collapse for each in inputs)
        if not (first.is_floating_point() or name == "polar"):
            is_known = name in rules.TO_INTEGERS | rules.SEARCHES | rules.COMPARISONS
            is_cast = name in rules.TO_INTEGERS and any(each.history.path for each in inputs)
            if not ((has_positions or is_cast) and is_known and first.numel() > 1) or info.written:
                return False
        elif all(each.shadow is None and not each.history.arrival for each in inputs):
            only_moves = (info.moves or name in _GATHERS) and len({t.dtype for t in tensors}) == 1
            if first.dtype not in NARROW or (inputs and only_moves):
                return False
        if info.written and not all(
            t.is_floating_point() and not self._is_weight(t) for t in outputs
        ):
            return False
        if name in rules.TO_INTEGERS and inputs and self._is_weight(inputs[0].real):
            return False
        if "attention" in name and not has_positions:
            return False
        if _is_product(name) and not _is_short(call):
            is_simple = name in _PRODUCTS or name == "convolution"
            if info.written or not (is_simple and rules.has_offset(first)):
                return False
        unshadowed = [*outputs, *(each.real for each in inputs if each.shadow is None)]
        fits = all(map(self._shadows.has_room, unshadowed))
        self.too_large += not fits
        return fits

    def _follow(self, call: _Call, outputs: list[Tensor], targets: dict[int, Tensor]) -> None:
        def exact(tensor: Tensor) -> Tensor:
            return targets[id(tensor)] if id(tensor) in targets else self._shadows.of(tensor).exact

        self.followed += 1
        real = outputs[0]
        try:
            if dropout_rate(call.info, call.args, call.kwargs):
                # No float32 kernel draws the same mask, so the two are compared without one.
                call = call._replace(args=without_dropout(call.info, call.args))
                real = tensors_in(call.op(*call.args, **call.kwargs))[0]
            results = _run_wide(call, exact)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # The op has no kernel for float32.
            return self._reset(outputs)
        if not (outputs[0].is_floating_point() or outputs[0].is_complex()):
            share = float((outputs[0] != results[0]).float().mean())
            place = self._places.here()[0]
            return self._add(rules.wrong_integers(call.name, place, call.inputs, share))
        op = self._describe(call, real, results[0], id(outputs[0]) in targets)
        history, suspect = op.output.history, rules.judge(op) if self._judges else None
        self._add(suspect)
        if (suspect and not suspect.needs_proof) or "attention" in call.name:
            return self._reset(outputs)
        if rules.ends_positions(call.name):
            history.collapse = None
        if history.overflow and op.output.real.isfinite().all():
            history.overflow = None
        for real, wide in zip(outputs, results, strict=False):
            if id(real) in targets:
                self._shadows.set_history(real, history)
            elif real.is_floating_point() and real.shape == wide.shape:
                self._shadows.put(
                    real, wide.clone() if call.info.role is Role.MAY_COPY else wide, history
                )

    def _describe(
        self, call: _Call, real: Tensor, wide: Tensor, in_place: bool
    ) -> rules.ShadowedOp:
        place, site = self._places.here()
        history = History.joined(each.history for each in call.inputs)
        output, rounding = Operand(real, wide, history), None
        if real.dtype in NARROW:
            passes = history.path.pop(place).passes + 1 if place in history.path else 1
            error, distance = output.gap[2:]
            rounding = history.path[place] = Rounding(
                place, site, call.info.name, real.dtype, error, distance, self.followed, passes
            )
        if _is_product(call.name):
            own = {place: rounding} if rounding and rules.has_offset(real) else {}
            earlier = {k: replace(v, before_product=True) for k, v in history.path.items()}
            history.path = earlier | own
        if call.inputs and call.inputs[0].real.shape == real.shape:
            first = call.inputs[0]
            key = compat.storage_key(real if in_place else first.real)
            same_sum = place in first.history.path
            history.member = self._members.get(key) or (first.history.member if same_sum else None)
        redo = functools.cache(lambda: _redo(call))
        integers = [t for t in tensors_in(call.args) if t.dtype in (torch.int32, torch.int64)]
        op = rules.ShadowedOp(call.name, place, call.inputs, integers, output, rounding, redo)
        history.collapse = rules.collapse_in(op)
        history.has_squares |= rules.is_square(op)
        history.overflow = history.overflow or rules.overflow_in(op)
        return op

    def _is_outside(self, tensor: Tensor) -> bool:
        """Whether it holds values from before the step, and is not trained."""
        if tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex()):
            return False
        if not (tensor.numel() and self._shadows.of(tensor).is_outside):
            return False
        return not tensor.requires_grad

    def _note_arrival(self, tensor: Tensor, op: str) -> None:
        is_new = self._shadows.of(tensor).history.arrival is None
        if is_new and self._judges and not self._is_weight(tensor):
            member = self._members.get(compat.storage_key(tensor))
            if arrival := tables.arrival(tensor, member, op, self._places):
                self._shadows.mark(tensor, History(arrival=arrival))

    def _check_tables(self, call: _Call, outside: list[Tensor], output: Tensor) -> None:
        for tensor in outside:
            key, read = compat.storage_key(tensor), output if call.name in _GATHERS else tensor
            if (key, read.shape) not in self._tables:
                self._tables.add((key, read.shape))
                self._add(tables.judge(read, self._members.get(key), call.info.name, self._places))

    def _is_weight(self, tensor: Tensor) -> bool:
        """A rounded weight is ordinary, and updates have checks of their own."""
        member = self._members.get(compat.storage_key(tensor))
        is_large = tensor.dim() > 1 and isinstance(compat.base(tensor), nn.Parameter)
        return is_large or (member is not None and member.trained)

    def _reset(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if is_plain(tensor) and tensor.is_floating_point():
                self._shadows.reset(tensor)

    def _add(self, suspect: Suspect | None) -> None:
        if suspect is not None:
            self.suspects.setdefault(suspect.key, suspect).to_widen.update(suspect.to_widen)


def _is_product(name: str) -> bool:
    return name in _PRODUCTS or bool(_OTHER_PRODUCTS.search(name))


def _is_short(call: _Call) -> bool:
    """Whether a product sums few terms, or adds a bias that was made from positions."""
    if (left := _PRODUCTS.get(call.name)) is None:
        return False
    return call.args[left].shape[-1] <= _SHORT_SUM or bool(left and call.inputs[0].history.collapse)


def _copied(operand: Operand) -> Operand:
    shadow = None if operand.shadow is None else operand.shadow.clone()
    return replace(operand, real=operand.real.clone(), shadow=shadow)


def _run_wide(call: _Call, convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    def wide(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return widen(value)
        if name == "half_to_float":
            return False
        return map_tensors(lambda t: convert(t) if t.is_floating_point() else t, value)

    args = tuple(map(wide, call.info.arguments, call.args))
    kwargs = {name: wide(name, value) for name, value in call.kwargs.items()}
    with tf32.disabled():
        # Flash and cuDNN attention have no float32 kernel.
        if "attention" in call.name and not args[0].is_cpu:
            result = equivalents.run(call.op, args, kwargs)
        else:
            result = call.op(*args, **kwargs)
    return OpInvocation(call.info, args, kwargs, result).outputs()


def _redo(call: _Call) -> Tensor:
    before = iter(call.inputs)
    return _run_wide(call, lambda _: wide_copy(next(before).real))[0]
