"""Checks each custom autograd function and `torch.library` op as a replay's backward meets it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_guard.auditing.gradients.differences import Differences, Verdict
from amp_guard.auditing.gradients.findings import Finding, GradientKind, reached_by
from amp_guard.auditing.sampling import percent
from amp_guard.diagnose.names import NameIndex
from amp_guard.experiments import describe
from amp_guard.hooks import call_sites, compat, custom_functions, patch_table, unseen
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.wrapping import in_this_thread
from amp_guard.state import RandomState
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.numbers import figure

_CALLS_A_LINE = 2


class CustomNodes:
    """Owns the findings of one replay."""

    def __init__(self, names: NameIndex, loss_scale: float | None) -> None:
        self.findings: dict[object, Finding] = {}
        self.gaps: set[str] = set()
        self.is_measuring = False
        """The ops that run now are not the step's."""
        self._names, self._loss_scale = names, loss_scale
        self._calls: Counter[object] = Counter()
        self._is_applying = False
        self._last_node: object = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with in_this_thread(patch_table.AUDIT, unseen.FUNCTION_CLASS, "apply", self._apply):
                yield
        finally:
            self._last_node = None

    def before_op(self) -> None:
        """Find a call that passed no wrapper by its first op.

        That is one on a device's backward thread, and from torch 2.14 one of `f = Fused.apply`.
        """
        if self._is_applying or compat.forward_grad_enabled() or torch.is_inference_mode_enabled():
            return
        running = custom_functions.outermost()
        if running is None or ((node := running.node) is not None and node is self._last_node):
            return
        kind, self._last_node = running.function, node
        site = call_sites.here(frame=running.caller)
        if (watch := self._prepare(kind, kind.apply, running.args, site)) is None:
            return
        if node is None:
            self.gaps.add(f"a call of {_name(kind)} was seen too late to check its backward")
        else:
            watch(node)

    def _apply(self, original: Callable[..., Any], kind: type, /, *args: Any, **named: Any) -> Any:
        apply, watch = partial(original, kind, **named), None
        if torch.is_grad_enabled() and not self.is_measuring:
            watch = self._prepare(kind, apply, args, call_sites.here())
        was_applying, self._is_applying = self._is_applying, True
        try:
            result = apply(*args)
        finally:
            self._is_applying = was_applying
        nodes = (each.grad_fn for each in tensors_in(result))
        if watch and (node := next(filter(compat.is_custom_node, nodes), None)) is not None:
            watch(node)
        return result

    def _prepare(
        self, kind: type, apply: Callable[..., Any], args: Sequence[Any], site: Site
    ) -> Callable[[Any], None] | None:
        """Keep a call's arguments. Return what hooks its node, if the call is to be checked."""
        module = kind.__module__
        is_torchs = module.startswith("torch.") and not module.startswith("torch._library")
        tensors = [each for each in args if isinstance(each, Tensor)]
        if is_torchs or not any(each.requires_grad for each in tensors) or compat.in_functorch():
            return None
        key = kind, call_sites.user_frame(site)
        self._calls[key] += 1
        if self._calls[key] > _CALLS_A_LINE:
            return None
        if not compat.PLAIN_TYPES.issuperset(map(type, tensors)):
            self.gaps.add(f"{_name(kind)} takes a tensor subclass, so its backward is not checked")
            return None
        with self._measuring():
            copies = [_copy(each) if isinstance(each, Tensor) else each for each in args]
        call = Differences(apply, copies, RandomState.capture(), [])

        def keep(gradients: Sequence[Tensor | None]) -> None:
            # A fused backward may write over the gradient that it is given.
            with self._measuring():
                call.gradients[:] = map_tensors(lambda each: each.detach().clone(), gradients)

        def watch(node: Any) -> None:
            node.register_prehook(keep)
            node.register_hook(lambda returned, _: self._check(call, returned, key, site))

        return watch

    def _check(
        self, call: Differences, returned: Sequence[Any], key: tuple[type, object], site: Site
    ) -> None:
        if key in self.findings:
            return
        node, name = compat.current_node(), _name(key[0])
        tensors = {n: each for n, each in enumerate(call.args) if isinstance(each, Tensor)}
        for edge, (position, gradient) in enumerate(zip(tensors, returned, strict=False)):
            if gradient is None or not tensors[position].requires_grad:
                continue
            try:
                with self._measuring():
                    verdict = call.judge(position, gradient.detach().to_dense())
            except Exception as error:
                self.gaps.add(f"{name} did not run in float32 ({describe(error)})")
                return
            if verdict is not None:
                first = self.findings.get(key) or self._finding(name, position, verdict, site)
                harmed = [*first.harmed, *reached_by(node.next_functions[edge][0], self._names)]
                self.findings[key] = first._replace(harmed=list(dict.fromkeys(harmed)))

    def _finding(self, name: str, position: int, verdict: Verdict, site: Site) -> Finding:
        evidence = [
            f"the gradient that it returns for argument {position} is {percent(verdict.error)} off "
            "the slope of its own forward, by central differences in float32"
        ]
        advice = "compare it with autograd's gradient of a plain torch version, on these inputs"
        if (factor := verdict.factor) is not None:
            evidence.append(f"it is {figure(factor)} times the true gradient")
            if self._loss_scale and abs(factor * self._loss_scale - 1) < 0.05:
                advice = "that is 1 over the loss scale: multiply by the gradient that it is given"
        meant = "if it is meant, put the change in a function whose forward returns its input"
        title = f"the backward of {name} is wrong"
        return Finding(
            GradientKind.WRONG_BACKWARD, title, evidence, [advice, meant], [], site, name
        )

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        was_measuring, self.is_measuring = self.is_measuring, True
        try:
            yield
        finally:
            self.is_measuring = was_measuring


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _name(kind: type) -> str:
    return kind.__name__.removeprefix("GeneratedBackwardFor_").removesuffix("_default")
