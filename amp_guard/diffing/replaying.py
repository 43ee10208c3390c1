"""Runs a record's first step again in float32, where 16-bit rounding can hide no small fault."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from amp_guard import measure
from amp_guard.core.view import StepView
from amp_guard.diffing.capture import StepCapture, has_compiled_code, trained_calls
from amp_guard.diffing.sketching import CallScans, Scans, eps_of
from amp_guard.diffing.steps import Step
from amp_guard.experiments import Variant
from amp_guard.hooks import compat, model_tree
from amp_guard.replay.calls import GradientOf
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation


class Float32Replay:
    """Owns the scans of that replay. Its constructor raises `ReplayError` if there can be none."""

    def __init__(self, view: StepView, capture: StepCapture) -> None:
        self.scans, self._names = Scans(), capture.modules
        self._calls: list[CallScans] = []
        self._depth, self._eps = 0, 0.0
        self._sizes: Counter[tuple[str, str]] = Counter()
        trained, runner = trained_calls(view), view.runner()
        # Clipping is not replayed, so neither are the loop's own edits of the gradients.
        calls = [call for call in view.recording.calls if call in trained]
        if has_compiled_code(view, calls):
            runner.run(Variant(calls, backward=False), [], watcher=self._see_op)
        self.compiled_eps, self._eps = self._eps, capture.product_eps()
        """Of the ops that compiled code hides."""
        losses = [check.wanted for check in view.losses]
        wanted = [*losses, *map(GradientOf, capture.parameters.values())]
        variant = Variant(calls, dtype=torch.float32)
        values = runner.run(variant, wanted, inside=self._hooked(), watcher=self._see_op)
        gradients = dict(zip(capture.parameters, values[len(losses) :], strict=True))
        self.scans.add("gradients", {name: g for name, g in gradients.items() if g is not None})
        self.losses = [measure.scan_value(each) for each in tensors_in(values[: len(losses)])]
        self.scans.parts += (part for call in self._calls for part in call.parts)
        self._names, self._scale = {}, view.loss_scale or 1.0

    def _see_op(self, op: OpInvocation, module: nn.Module | None) -> None:
        # In backward, a narrow weight's own gradient is cast, and `diff` allows for that.
        if compat.current_node() is None:
            self._eps = max([self._eps, *(eps_of(each.dtype) for each in tensors_in(op.result))])

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self._names:
                is_wrapper = model_tree.unwrap(module) is not module
                if not (is_wrapper or isinstance(module, torch.jit.ScriptModule)):
                    stack.enter_context(module.register_forward_pre_hook(self._enter))
                    stack.enter_context(module.register_forward_hook(self._exit))
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        if compat.current_node() is None:
            if not self._depth:
                self._calls.append(CallScans(self._names[module], self._sizes))
            self._depth += 1

    def _exit(self, module: nn.Module, args: Any, result: Any) -> None:
        if compat.current_node() is None:
            self._depth -= 1
            if self._depth:
                self._calls[-1].add_module(self._names[module], result)
            else:
                self._calls[-1].add_result(result)

    def finished(self, real: Step) -> Step:
        """Call once the scans have been read."""
        loss = sum(each.value for each in self.losses) if self.losses else None
        tables = self.scans.tables(self._scale)
        return Step(real.number, self._eps, backwards=real.backwards, loss=loss, tables=tables)
