"""What is remembered of each model, optimizer and compiled function, for as long as it lives."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from amp_guard.core.model_plan import ModelPlan
from amp_guard.core.optimizer_plan import OptimizerPlan
from amp_guard.core.run_state import RunState
from amp_guard.hooks import model_tree, parallel


class Record:
    """It must not refer strongly to its object, which would then never be freed."""

    run: RunState | None = None
    is_model = may_redirect = writes_its_input = False
    inner: Callable[[], nn.Module | None] = type(None)
    """The module without its wrappers."""
    model: Callable[[], nn.Module | None] = type(None)
    trains_in: RunState | None = None
    """For a model: the run that lists it."""
    wrappers: tuple[weakref.ref[nn.Module], ...] = ()
    """For a model: those through which its last training call joined other ranks."""
    sampled: weakref.ref[nn.Module] | None = None
    """For a model: a module of it that has had a gradient."""
    has_partners = False
    has_stepped_in: RunState | None = None
    """For an optimizer."""
    _inner_wrappers: tuple[object, Sequence[weakref.ref[nn.Module]]] = None, ()

    def find_model(self, root: nn.Module) -> bool:
        """Whether this module has parameters. If so, note the model that it is called as part of."""
        self.is_model = model_tree.has_parameters(root)
        if self.is_model:
            inner = model_tree.unwrap(root)
            self.may_redirect, self.inner = (
                model_tree.is_a(inner, "LightningModule"),
                weakref.ref(inner),
            )
            self.model = weakref.ref(model_tree.calling_model(root))
        return self.is_model

    def note_wrappers(self, called: nn.Module) -> None:
        """`called` is running the model for training. Its wrappers may also lie inside it."""
        outline = self.model_plan.outline
        if outline is not self._inner_wrappers[0]:
            inside = parallel.joining_wrappers(part() for part in outline.parts) if outline else []
            self._inner_wrappers = outline, list(map(weakref.ref, inside))
        found = parallel.joining_wrappers(model_tree.wrappers_of(called))
        found = found or parallel.joining_wrappers(each() for each in self._inner_wrappers[1])
        self.wrappers = tuple(map(weakref.ref, filter(parallel.reduces_next_backward, found)))

    @functools.cached_property
    def model_plan(self) -> ModelPlan:
        return ModelPlan()

    @functools.cached_property
    def optimizer_plan(self) -> OptimizerPlan:
        return OptimizerPlan()

    @functools.cached_property
    def related(self) -> weakref.WeakSet[Any]:
        """The models that a compiled function calls, or the optimizers that step after this one
        on the same gradients."""
        return weakref.WeakSet()


_records: dict[int, tuple[Record, weakref.ref[Any]]] = {}


def record_of(owner: Any) -> Record:
    try:
        return _records[id(owner)][0]
    except KeyError:
        forget = functools.partial(_records.pop, id(owner))
        return _records.setdefault(id(owner), (Record(), weakref.ref(owner, forget)))[0]


def run_of(owner: Any) -> RunState:
    record = record_of(owner)
    record.run = record.run or RunState()
    return record.run
