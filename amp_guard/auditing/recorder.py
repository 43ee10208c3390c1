"""Records one forward and backward pass, cut up at the modules' borders."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.auditing import sampling
from amp_guard.auditing.ops import OpResult, OpWatcher
from amp_guard.float32.widening import NARROW
from amp_guard.hooks import compat
from amp_guard.measure import hidden, read_back, scan_exponents, scan_stats
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.stats import TensorStats


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module. It equals the same call in another run."""

    name: str
    number: int
    caller: ModuleCall | None = field(compare=False)

    def chain(self) -> Iterator[ModuleCall]:
        """This call, then those that it runs inside."""
        call: ModuleCall | None = self
        while call is not None:
            yield call
            call = call.caller


class Measured:
    """The scans of one tensor."""

    def __init__(self, tensor: Tensor, histogram: bool = True) -> None:
        self.scans = [scan_stats([tensor])]
        if histogram:
            self.scans.append(scan_exponents([tensor]))

    @property
    def stats(self) -> TensorStats:
        return self.scans[0].stats(0)

    @property
    def exponents(self) -> sampling.Values:
        return self.scans[1].rows[0]


class Snapshot(Measured):
    """What is kept of a tensor that went into or came out of a module."""

    def __init__(self, tensor: Tensor, histogram: bool) -> None:
        super().__init__(tensor, histogram)
        self.shape, self.narrow = tensor.shape, tensor.dtype in NARROW
        with hidden():
            self.sample: Any = sampling.sample(tensor)  # an array once the pass is finished


@dataclass(slots=True)
class Border:
    """The start or the end of a call, with the ops that ran since the border before."""

    call: ModuleCall | None
    """None for the last border, whose one tensor is the loss."""
    leaving: bool
    tensors: list[Snapshot]
    ops: list[OpResult]
    next_node: int
    """The autograd nodes of `ops` have sequence numbers below this."""

    @property
    def owner(self) -> ModuleCall | None:
        """Whose own code ran `ops`; None for the loss function's."""
        return self.call if self.leaving or self.call is None else self.call.caller


@dataclass
class Pass:
    """One batch's forward and backward."""

    borders: list[Border] = field(default_factory=list)
    backward_ops: list[OpResult] = field(default_factory=list)
    sketches: sampling.Sketches = field(default_factory=dict)
    """Of each weight's unscaled gradient."""
    gradients: list[tuple[str, Measured]] = field(default_factory=list)
    """Of the named modules' outputs."""
    weight_gradients: dict[Tensor, Measured] = field(default_factory=dict)
    loss: float | None = None
    failure: tuple[ModuleCall | None, str] | None = None
    """Where it raised, and what."""


class ModuleRecorder:
    """Module hooks that fill a `Pass`. Only the float32 run gets histograms."""

    def __init__(self, ops: OpWatcher, devices: list[str]) -> None:
        self.record = Pass()
        self.running: ModuleCall | None = None
        self.ops, self._devices = ops, devices
        self._calls: Counter[str] = Counter()
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Snapshot]] = {}
        self._hooks = ExitStack()

    def attach(self, modules: dict[str, nn.Module]) -> ExitStack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hook = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                self._hooks.enter_context(hook)
                self._hooks.enter_context(module.register_forward_hook(leave))
        return self._hooks

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.ops.in_backward:
            return
        must_be_wide = self.ops.is_reference and self.running is None
        if must_be_wide and any(map(torch.is_autocast_enabled, self._devices)):
            raise ValueError(
                "loss_fn turns autocast on itself, so there is no float32 run to compare with. "
                "Leave that to the audit."
            )
        self.running = ModuleCall(name, self._calls[name], self.running)
        self._calls[name] += 1
        self.cross(self.running, False, (args, kwargs))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self.running is not None and not self.ops.in_backward:
            # Not simply the innermost call: a module may have caught its child's exception.
            call = next((c for c in self.running.chain() if c.name == name), self.running)
            self.running = call.caller
            self.cross(call, True, output)
        # In backward too: a reentrant checkpoint's outputs only get gradients when it is redone.
        for tensor in _readable(output):
            if self.ops.is_reference and tensor.requires_grad:
                self._hooks.enter_context(tensor.register_hook(partial(self._note_gradient, name)))

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.record.gradients.append((name, Measured(gradient)))

    def cross(self, call: ModuleCall | None, leaving: bool, value: Any) -> None:
        snapshots = [self._snapshot(tensor) for tensor in _readable(value)]
        border = Border(call, leaving, snapshots, self.ops.take(), compat.next_sequence_nr())
        self.record.borders.append(border)

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        # One module's output is the next one's input, and often its parent's output too.
        known = self._seen.get(id(tensor))
        if known and known[0]() is tensor and known[1] == compat.version(tensor):
            return known[2]
        snapshot = Snapshot(tensor, self.ops.is_reference)
        self._seen[id(tensor)] = (weakref.ref(tensor), compat.version(tensor), snapshot)
        return snapshot

    def finish(self, gradients: dict[Tensor, Tensor], scale: float) -> Pass:
        """Bring the numbers to the host, all at once."""
        record = self.record
        record.backward_ops = [op for op in self.ops.take() if op.node is not None]
        record.sketches = {w: each / scale for w, each in sampling.sketches(gradients).items()}
        snapshots = list({shot for border in record.borders for shot in border.tensors})
        with hidden():
            samples = sampling.to_host([snapshot.sample for snapshot in snapshots])
        for snapshot, sample in zip(snapshots, samples, strict=True):
            snapshot.sample = sample
        if self.ops.is_reference:
            record.weight_gradients = {w: Measured(each) for w, each in gradients.items()}
        measured = *snapshots, *record.weight_gradients.values(), *(m for _, m in record.gradients)
        ops = *record.backward_ops, *(op for border in record.borders for op in border.ops)
        read_back([*(scan for each in measured for scan in each.scans), *(op.scan for op in ops)])
        return record


def _readable(value: Any) -> list[Tensor]:
    if compat.in_functorch():
        return []
    return [
        tensor
        for tensor in tensors_in(value)
        if tensor.is_floating_point()
        and tensor.element_size() > 1
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
    ]
