"""Keeps a sketch of what each real backward pass adds, before DDP or the loop edits it."""

from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from amp_guard import measure
from amp_guard.auditing import sampling
from amp_guard.auditing.gradients.findings import Finding, GradientKind
from amp_guard.core.view import StepView
from amp_guard.float32.widening import NARROW
from amp_guard.hooks import compat
from amp_guard.vocabulary.names import dtype_name

_LEAST_TERMS, _STALLED = 8, 0.1


class Capture:
    """Owns one step's sums, and hooks that are in place only during a backward pass."""

    def __init__(self) -> None:
        self.backwards = 0
        self.made: dict[Tensor, Tensor] = {}
        self._lost: dict[Tensor, Tensor] = {}
        """Of a narrow gradient: what was made for it, less what it gained."""
        self._pending: dict[Tensor, Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def before_backward(self, parameters: list[Tensor], *, reduces: bool) -> None:
        """`reduces` says that other ranks' gradients will be mixed into `.grad`."""
        self.unhook()
        self.backwards, self._pending = self.backwards + 1, {}
        for weight in parameters:
            if type(weight) in compat.PLAIN_TYPES:
                self._hooks.append(weight.register_hook(partial(self._add, weight)))
                if weight.dtype in NARROW and weight.grad is not None and not reduces:
                    with measure.hidden():
                        self._pending[weight] = sampling.sketch(weight.grad)

    def _add(self, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        with measure.hidden():
            sketch = sampling.sketch(gradient)
            self.made[weight] = self.made.get(weight, 0) + sketch
            if weight in self._pending:
                self._pending[weight] = self._pending[weight] + sketch

    def after_backward(self) -> None:
        self.unhook()
        with measure.hidden():
            for weight, due in self._pending.items():
                if weight.grad is not None:
                    lost = due - sampling.sketch(weight.grad)
                    self._lost[weight] = self._lost.get(weight, 0) + lost

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def find_stall(self, view: StepView) -> Finding | None:
        """Return a finding if adding up the micro-batches in `.grad` has lost much of them."""
        if self.backwards < _LEAST_TERMS or not self._lost:
            return None
        made, lost = sampling.sketches(self.made), sampling.sketches(self._lost)
        sizes = {weight: sampling.norm(made[weight]) for weight in lost if weight in made}
        # A gradient of pure noise sums to almost nothing, and any rounding is large beside that.
        least = 1e-3 * max(sizes.values(), default=0.0)
        errors = {w: sampling.norm(lost[w]) / size for w, size in sizes.items() if size > least}
        harmed = [weight for weight in view.trainable() if errors.get(weight, 0) > _STALLED]
        if not harmed:
            return None
        harmed.sort(key=lambda weight: -errors[weight])
        names, dtype = list(map(view.names().tensor, harmed)), dtype_name(harmed[0].dtype)
        evidence = (
            f"after {self.backwards:,} backward passes, the gradient of {names[0]} is "
            f"{sampling.percent(errors[harmed[0]])} off the float32 sum of what they made"
        )
        advice = (
            "keep the weights in float32 and use autocast, or add each micro-batch's gradients to "
            "a float32 buffer"
        )
        title = f"the sum over micro-batches stalls in {dtype}"
        return Finding(GradientKind.STALLED_SUM, title, [evidence], [advice], names, view.site)
