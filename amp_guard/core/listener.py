"""The base class of a feature that looks at more of a step than the core's checks do."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from amp_guard.core.view import StepView, UpdateView
from amp_guard.replay.calls import RecordedCall
from amp_guard.vocabulary.options import GuardConfig

NEVER = 2**63


class ForwardMode(TorchFunctionMode):
    """Sees the torch calls inside a model's real forward pass. It must not change them or raise."""

    def note_unseen(self, place: str) -> None:
        """The mode is being turned off for a part of the model, such as "compiled code"."""


class Listener:
    """One of each kind lives as long as its run, so it must not keep a model alive.

    It is called on the steps that `next_step` asks for, and the other steps pay nothing for it.
    What it runs is not recorded or checked. If it raises, the guard warns once and goes on.
    """

    reads_weights = False
    """The weights are scanned after each update that it is called for, even a bounded one."""
    records_integers = False
    """On its steps, calls that make only indices and masks are recorded too."""
    watches_models = False
    """On its steps, `before_model` and `after_model` are called."""
    watches_modules = False
    """`after_module` is called too."""
    forward_mode: ForwardMode | None = None
    """If set when a step opens, it is on in the models' training calls up to the first backward."""

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return True

    def next_step(self, step: int, config: GuardConfig) -> int:
        """Return the first step, from this one on, on which it wants to be called."""
        return step

    def before_model(self, view: StepView, call: RecordedCall, args: Any, kwargs: Any) -> None:
        """A model, or a compiled function, is about to run with gradients on."""

    def after_module(self, view: StepView, module: nn.Module, result: Any) -> None:
        """One inside such a call has returned. Compiled code hides its modules."""

    def after_model(self, view: StepView, call: RecordedCall, result: Any) -> None:
        pass

    def before_backward(self, view: StepView, roots: object) -> None:
        """`roots` is the first argument of `backward`."""

    def after_backward(self, view: StepView) -> None:
        """A backward pass has ended, and nothing has edited its gradients."""

    def before_clipping(self, view: StepView, parameters: list[Tensor], bound: object) -> None:
        pass

    def before_write(self, view: StepView, parameter: Tensor) -> None:
        """The loop itself is about to write a parameter. Its first write is told on any step."""

    def before_other_write(self, view: StepView, tensor: Tensor) -> None:
        """The same for any other tensor from before the step."""

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        """The step's scans have been read. `update` is None for one that the loop makes by hand."""

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        """The step is still recorded. It may have been skipped."""

    def end_block(self, view: StepView) -> None:
        """A block is ending with no error. What followed its last update is still recorded."""

    def before_exit(self, view: StepView) -> None:
        """The thread's last block is ending, and nothing will be called until the next begins."""

    # These are rare, so they are called on any step.

    def after_skip(self, view: StepView) -> None:
        """The scaler or the guard has thrown this step away."""

    def after_restart(self, view: StepView) -> None:
        """A backward pass has ended, in a step whose earlier gradients the loop has thrown away."""

    def after_tests(self, view: StepView) -> None:
        """Calls are about to be released, of which the loop has tested some for NaN."""

    def before_cast(self, view: StepView, module: nn.Module, arguments: list[object]) -> None:
        """`arguments` are those of the module's `to` or `type`, and none for `half`."""

    def after_cast(self, view: StepView, module: nn.Module) -> None:
        pass

    def after_outside_writes(
        self, view: StepView, parameters: list[Tensor], optimizers: list[Optimizer]
    ) -> None:
        """Between two blocks, the loop has given these finite weights other values, and these
        optimizers other state. That is looked for only if some listener `reads_weights`."""

    def after_load(self, view: StepView, owner: nn.Module | Optimizer, loaded: object) -> None:
        """`loaded` is what `load_state_dict` was given."""
