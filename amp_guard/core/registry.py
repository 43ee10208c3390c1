"""What is remembered of each model, optimizer and compiled function, for as long as it lives."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from amp_guard.checks.model_plan import ModelPlan
from amp_guard.checks.optimizer_plan import OptimizerPlan
from amp_guard.core.run_state import RunState
from amp_guard.hooks import model_tree, parallel
from amp_guard.replay.call_state import CallStatePlan


class Record:
    """It must not refer strongly to its object, which would then never be freed."""

    run: RunState | None = None
    writes_its_input = False
    inner: Callable[[], nn.Module | None] = type(None)
    """The module without its wrappers."""
    model: Callable[[], nn.Module | None] = type(None)
    trains_in: RunState | None = None
    """For a model: the run that lists it."""
    wrappers: tuple[weakref.ref[Any], ...] = ()
    """For a model: what its last training call joined other ranks through."""
    sampled: Callable[[], Tensor | None] = type(None)
    """For a model: a parameter of it that has had a gradient."""
    has_partners = False
    has_stepped_in: RunState | None = None
    """For an optimizer."""
    _inner_wrappers: tuple[object, Sequence[weakref.ref[nn.Module]]] = None, ()

    def find_model(self, root: nn.Module) -> nn.Module:
        """The model that this record's module is called as a part of."""
        inner, model = model_tree.unwrap(root), model_tree.calling_model(root)
        self.inner, self.model = weakref.ref(inner), weakref.ref(model)
        return model

    def add_partner(self, optimizer: Any) -> None:
        self.related.add(optimizer)
        self.has_partners = True

    def note_wrappers(self, called: nn.Module) -> None:
        """`called` is running the model for training. Its wrappers may also lie inside it."""
        outline = self.model_plan.outline
        if outline is not self._inner_wrappers[0]:
            inside = parallel.joining_wrappers(part() for part in outline.parts) if outline else []
            self._inner_wrappers = outline, list(map(weakref.ref, inside))
        found = parallel.joining_wrappers(model_tree.wrappers_of(called))
        found = found or parallel.joining_wrappers(each() for each in self._inner_wrappers[1])
        found = [*filter(parallel.reduces_next_backward, found), *parallel.running_stage()]
        self.wrappers = tuple(map(weakref.ref, found))

    @functools.cached_property
    def call_state(self) -> CallStatePlan:
        return CallStatePlan()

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
ALWAYS_ROOTS: set[int] = set()
"""The ids of the modules for which `is_root` need not be asked again."""


def record_of(owner: Any) -> Record:
    try:
        return _records[id(owner)][0]
    except KeyError:
        forget = functools.partial(_forget, id(owner), _records, ALWAYS_ROOTS)
        return _records.setdefault(id(owner), (Record(), weakref.ref(owner, forget)))[0]


def _forget(key: int, records: dict[int, Any], roots: set[int], reference: object) -> None:
    records.pop(key, None)
    roots.discard(key)


def forget_parameters() -> None:
    """Call as a guard ends: `Module.to` cannot swap a parameter that has a weak reference."""
    for record, _ in list(_records.values()):
        record.sampled = type(None)


def is_root(module: nn.Module) -> bool:
    """Return whether a call of it, from outside any model, is a call of a model."""
    if not model_tree.has_parameters(module):
        return False
    record_of(module)
    if not model_tree.is_a(model_tree.unwrap(module), "LightningModule"):
        ALWAYS_ROOTS.add(id(module))
    return not model_tree.is_redirected(module)


def run_of(owner: Any) -> RunState:
    """Return the run of a model or an optimizer, or a new one for None."""
    if owner is None:
        return RunState()
    record = record_of(owner)
    record.run = record.run or RunState()
    return record.run
