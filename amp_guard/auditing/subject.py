"""The model under audit: runs it without leaving a trace."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_guard.auditing import sampling
from amp_guard.auditing.arguments import Step, run_step
from amp_guard.auditing.by_op.draws import SameDraws
from amp_guard.auditing.formats import Format
from amp_guard.auditing.ops import OpWatcher
from amp_guard.auditing.recorder import ModuleRecorder, Pass
from amp_guard.auditing.runs import Outcome, Watcher, entered, leaves_below
from amp_guard.experiments import ReplayError
from amp_guard.float32.keep import keep_float32
from amp_guard.float32.widening import NARROW, widen
from amp_guard.hooks.model_tree import buffer_table, names_of, parameter_table, unwrap
from amp_guard.state import RandomState, isolated
from amp_guard.trace.nested import map_tensors
from amp_guard.vocabulary.errors import first_line

GradientReader = Callable[[dict[Tensor, Tensor]], None]


class Subject:
    """Every run of a batch starts from the same weights, buffers and random state."""

    def __init__(self, model: nn.Module, steps: list[Step], dtype: torch.dtype) -> None:
        self.model, self.dtype, self.format = model, dtype, Format(dtype)
        self.modules = {name: m for m, name in names_of(model).items() if unwrap(m) is m}
        self.weights: list[Tensor] = list(model.parameters())
        self.narrow_weights = [weight for weight in self.weights if weight.dtype in NARROW]
        tensors = [*self.weights, *model.buffers()]
        self.devices = sorted({t.device.type for t in tensors} or {"cpu"})
        self.steps = steps
        self._starts = [RandomState.capture()]

    def weight_count(self, names: Iterable[str]) -> int:
        inside = {weight for name in names for weight in self.modules[name].parameters()}
        return sum(weight.numel() for weight in inside)

    def run_float32(self, batch: int, read_gradients: GradientReader | None = None) -> Pass:
        recorder = ModuleRecorder(OpWatcher(reference=True), self.devices)
        with self._isolated(batch):
            stand_ins = self._widen_weights()
            self._record(batch, recorder, 1.0)
            gradients = self._gradients(stand_ins)
            if read_gradients is not None:
                read_gradients(gradients)
            if len(self._starts) == batch + 1:
                self._starts.append(RandomState.capture())
            return recorder.finish(gradients, 1.0)

    def run_autocast(
        self, batch: int, keep: Iterable[str], scale: float, roof: float | None = None
    ) -> Pass:
        """With a `roof` it runs forward only, as if the narrow dtype ended there."""
        recorder = ModuleRecorder(OpWatcher(reference=False, roof=roof), self.devices)
        with self._isolated(batch), keep_float32(self.model, keep):
            try:
                self._record(batch, recorder, scale if roof is None else None)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                # What only raises in low precision is a finding: a constant that does not fit, say.
                where = "backward raises" if recorder.ops.in_backward else "raises"
                text = f"{where} under autocast: {type(error).__name__}: {first_line(error)}"
                recorder.record.failure = (recorder.running, text)
            return recorder.finish(self._gradients({}), scale)

    def run_inside(
        self, batch: int, scale: float, watchers: list[Watcher], backward: bool
    ) -> Outcome:
        """Run under autocast with nothing kept, for an `OpAudit`."""
        with self._isolated(batch):
            try:
                with SameDraws(), entered(watchers):
                    loss = self._forward(batch, autocast=True)
                    if backward and loss.requires_grad:
                        self._scaled(loss, scale).backward()
            except Exception as error:
                kind = type(error).__name__
                raise ReplayError(f"it raised {kind}: {first_line(error)}") from None
            return Outcome(loss.item(), sampling.sketches(self._gradients({})))

    def _record(self, batch: int, recorder: ModuleRecorder, scale: float | None) -> None:
        """With no `scale` there is no backward."""
        with recorder.attach(self.modules), recorder.ops as ops:
            loss = self._forward(batch, autocast=not ops.is_reference)
            recorder.cross(None, True, loss)
            recorder.record.loss = loss.item()
            if scale and loss.requires_grad and math.isfinite(recorder.record.loss):
                scaled = self._scaled(loss, scale)
                ops.in_backward = True
                scaled.backward()

    def _forward(self, batch: int, *, autocast: bool) -> Tensor:
        with self._autocast(autocast):
            return run_step(self.steps[batch], list(self.model.parameters()))

    def _scaled(self, loss: Tensor, scale: float) -> Tensor:
        # Backward also reaches inputs and a criterion's weights, which `isolated` does not know.
        self._isolation.add(set(leaves_below(loss.grad_fn)).difference(self.model.parameters()))
        return loss.float() * scale

    def _gradients(self, stand_ins: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        found = ((weight, stand_ins.get(weight, weight).grad) for weight in self.weights)
        return {weight: gradient for weight, gradient in found if gradient is not None}

    @contextmanager
    def _isolated(self, batch: int) -> Iterator[None]:
        replicas = [m for m in self.model.modules() if isinstance(m, DistributedDataParallel)]
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            isolated([self.model]) as self._isolation,
            self._autocast(False),
            # Ranks make different numbers of runs, so none may wait for another.
            entered(replica.no_sync() for replica in replicas),
        ):
            for replica in replicas:
                replica.require_forward_param_sync = False
            self._starts[batch].restore()
            yield

    @contextmanager
    def _autocast(self, enabled: bool) -> Iterator[None]:
        with entered(torch.autocast(device, self.dtype, enabled) for device in self.devices):
            # Inside a caller's own autocast block, cached casts would outlive the run.
            torch.clear_autocast_cache()
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def _widen_weights(self) -> dict[Tensor, Tensor]:
        """Put float32 copies in the place of narrow weights, until `isolated` undoes it."""
        wide: dict[Tensor, Any] = {
            weight: nn.Parameter(weight.detach().float(), weight.requires_grad)
            for weight in self.narrow_weights
        }
        for module in self.modules.values() if wide else ():
            parameter_table(module).update(
                {k: wide[w] for k, w in parameter_table(module).items() if w in wide}
            )
            buffer_table(module).update(widen(dict(buffer_table(module))))
            module.register_forward_pre_hook(
                lambda _, *given: map_tensors(widen, given), with_kwargs=True
            )
        return wide
