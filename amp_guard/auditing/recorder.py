"""Records one forward and backward pass, cut up at the modules' borders."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from amp_guard.auditing import sampling
from amp_guard.auditing.ops import OpResult, OpWatcher
from amp_guard.float32.widening import NARROW
from amp_guard.hooks import compat
from amp_guard.measure import Scan, hidden, read_back, scan_exponents, scan_stats
from amp_guard.trace.nested import tensors_in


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


@dataclass(slots=True)
class Measured:
    stats: Scan
    exponents: Scan | None

    @classmethod
    def of(cls, tensor: Tensor, histogram: bool = True) -> Measured:
        return cls(scan_stats([tensor]), scan_exponents([tensor]) if histogram else None)


@dataclass(slots=True)
class Snapshot:
    """What is kept of a tensor that went into or came out of a module."""

    shape: tuple[int, ...]
    narrow: bool
    measured: Measured
    sample: Any  # a tensor until the pass is finished, then an array
    gradients: list[Measured] = field(default_factory=list)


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
    outputs: list[tuple[str, Snapshot]] = field(default_factory=list)
    backward_ops: list[OpResult] = field(default_factory=list)
    sketches: dict[Tensor, sampling.Values] = field(default_factory=dict)
    """Of each weight's unscaled gradient."""
    weight_gradients: dict[Tensor, Measured] = field(default_factory=dict)
    loss: float | None = None
    failure: tuple[ModuleCall | None, str] | None = None
    """Where it raised, and what."""


class ModuleRecorder:
    """Module hooks that fill a `Pass`. Only the float32 `reference` gets histograms."""

    def __init__(self, ops: OpWatcher, *, reference: bool) -> None:
        self.record = Pass()
        self.running: ModuleCall | None = None
        self._ops = ops
        self._reference = reference
        self._calls: Counter[str] = Counter()
        self._snapshots: list[Snapshot] = []
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Snapshot]] = {}
        self._hooks = ExitStack()

    def attach(self, modules: dict[str, nn.Module]) -> ExitStack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                self._attach(name, module)
        return self._hooks

    def _attach(self, name: str, module: nn.Module) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            if not self._ops.in_backward:
                self.running = ModuleCall(name, self._calls[name], self.running)
                self._calls[name] += 1
                self.cross(self.running, False, (args, kwargs))

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            if self._ops.in_backward:
                # A reentrant checkpoint's outputs only get gradients when it is redone.
                if self._reference:
                    self._watch_gradients(name, output)
            elif self.running is not None:
                # Not simply the innermost call: a module may have caught its child's exception.
                call = next((c for c in self.running.chain() if c.name == name), self.running)
                self.running = call.caller
                self.record.outputs += [(name, shot) for shot in self.cross(call, True, output)]

        hooks = self._hooks
        hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(leave))

    def cross(self, call: ModuleCall | None, leaving: bool, value: Any) -> list[Snapshot]:
        snapshots = [self._snapshot(tensor) for tensor in _readable(value)]
        border = Border(call, leaving, snapshots, self._ops.take(), compat.next_sequence_nr())
        self.record.borders.append(border)
        return snapshots

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        # One module's output is the next one's input, and often its parent's output too.
        known = self._seen.get(id(tensor))
        if known and known[0]() is tensor and known[1] == compat.version(tensor):
            return known[2]
        with hidden():
            sample = sampling.sample(tensor)
        measured = Measured.of(tensor, self._reference)
        snapshot = Snapshot(tuple(tensor.shape), tensor.dtype in NARROW, measured, sample)
        self._seen[id(tensor)] = (weakref.ref(tensor), compat.version(tensor), snapshot)
        self._snapshots.append(snapshot)
        if self._reference:
            self._on_gradient(tensor, snapshot)
        return snapshot

    def _watch_gradients(self, name: str, output: Any) -> None:
        for tensor in _readable(output):
            nothing = torch.empty(0, dtype=torch.float32)
            snapshot = Snapshot((), False, Measured.of(tensor, False), nothing)
            self._snapshots.append(snapshot)
            self.record.outputs.append((name, snapshot))
            self._on_gradient(tensor, snapshot)

    def _on_gradient(self, tensor: Tensor, snapshot: Snapshot) -> None:
        def measure(gradient: Tensor | None) -> None:
            if gradient is not None:
                snapshot.gradients.append(Measured.of(gradient))

        if tensor.requires_grad:
            self._hooks.enter_context(tensor.register_hook(measure))

    def finish(self, gradients: dict[Tensor, Tensor], scale: float) -> Pass:
        """Bring the numbers to the host, all at once."""
        record = self.record
        record.backward_ops = [op for op in self._ops.take() if op.node is not None]
        with hidden():
            sketches = [sampling.sketch(gradient) / scale for gradient in gradients.values()]
            record.sketches = dict(zip(gradients, sampling.to_host(sketches), strict=True))
            samples = sampling.to_host([snapshot.sample for snapshot in self._snapshots])
        for snapshot, sample in zip(self._snapshots, samples, strict=True):
            snapshot.sample = sample
        if self._reference:
            record.weight_gradients = {w: Measured.of(grad) for w, grad in gradients.items()}
        measured = [m for shot in self._snapshots for m in (shot.measured, *shot.gradients)]
        measured += record.weight_gradients.values()
        scans = [scan for m in measured for scan in (m.stats, m.exponents) if scan is not None]
        scans += [op.scan for border in record.borders for op in border.ops]
        read_back([*scans, *(op.scan for op in record.backward_ops)])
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
