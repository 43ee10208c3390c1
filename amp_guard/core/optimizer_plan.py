"""The scan of what an update wrote: the weights always, the optimizer's state where it must be."""

import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, optim
from torch.nn import Parameter
from torch.optim import Optimizer

from amp_guard.core.detectors import StateCheck, is_floating
from amp_guard.core.run_state import RunState
from amp_guard.diagnose.failure import BadTensor, Failure, FailureKind
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.measure import Scan, ScanPlan, scan_peaks
from amp_guard.trace.nested import ATOMS

Key = tuple[int, str]
"""A parameter's id, and the name of one of its state tensors or "" for the parameter itself."""

# Their state is moving averages of the gradient and of its square, so the gradient bounds it.
# SGD's momentum is a sum, but once it is not finite, neither is the weight of the same step.
_BOUNDED = {
    **dict.fromkeys(
        (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax),
        itemgetter("betas", "weight_decay"),
    ),
    optim.RMSprop: itemgetter("alpha", "weight_decay"),
    optim.SGD: itemgetter("momentum", "weight_decay"),
}
STEPS_BETWEEN_STATE_SCANS = 32
"""For a write to the state that the recorder cannot see, as from inside a model."""


def parameters_of(optimizers: Iterable[Any]) -> list[Tensor]:
    parameters: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


class OptimizerPlan:
    """Owns what is known of one optimizer's tensors from step to step. It holds none of them."""

    def __init__(self) -> None:
        self.weight_peak = math.inf
        self._ids: list[int] = []
        self._weights, self._everything = ScanPlan(), ScanPlan()
        self._state_ids: list[int] = []
        self._state_id_set: frozenset[int] = frozenset()
        self._versions_at_exit: list[int] | None = None
        self._settings: list[Any] = []
        self._decay = self._largest_safe = 0.0
        """A gradient whose square the state's dtypes can hold."""
        self._steps_to_scan = 0

    def prepare(
        self, run: RunState, optimizer: Optimizer, parameters: list[Tensor], site: Site
    ) -> "UpdateCheck | None":
        """Call before the update. Returns the baseline of the parameters that have just joined."""
        if (versions := self._versions_at_exit) is not None:
            self._versions_at_exit = None
            if versions != _state_versions(optimizer):
                self.distrust_state()
        ids = list(map(id, parameters))
        if ids == self._ids:
            return None
        known, self._ids, self._steps_to_scan = set(self._ids), ids, 0
        new = [parameter for parameter in parameters if id(parameter) not in known]
        keys, state = state_of(optimizer, new)
        scan = scan_peaks([*new, *state])
        return UpdateCheck(run, optimizer, list(map(id, new)), keys, scan, site, baseline=True)

    def note_write(self, tensor: Tensor) -> None:
        """The loop is writing this tensor."""
        if id(tensor) in self._state_id_set:
            self.distrust_state()

    def note_exit(self, optimizer: Optimizer) -> None:
        """No recorder will see the loop's writes for a while."""
        if self._steps_to_scan > 0 and self._versions_at_exit is None:
            self._versions_at_exit = _state_versions(optimizer)

    def distrust_state(self) -> None:
        self._steps_to_scan = 0

    def check(
        self,
        run: RunState,
        optimizer: Optimizer,
        parameters: list[Tensor],
        site: Site,
        grad_peak: float | None,
    ) -> "UpdateCheck":
        """Of what an update has written. `grad_peak` is None if it was not prepared."""
        self._steps_to_scan -= 1
        if (
            self._steps_to_scan > 0
            and grad_peak is not None
            and self._is_bounded(optimizer, grad_peak)
        ):
            check = UpdateCheck(
                run, optimizer, self._ids, None, self._weights.peaks(parameters), site
            )
        else:
            keys, state = state_of(optimizer, parameters)
            scan = self._everything.peaks(parameters + state)
            check = UpdateCheck(run, optimizer, list(map(id, parameters)), keys, scan, site)
            if type(optimizer) in _BOUNDED:
                self._trust(optimizer, state)
        check.plan = self
        return check

    def _trust(self, optimizer: Optimizer, state: list[Tensor]) -> None:
        dtypes = {tensor.dtype for tensor in state if is_floating(tensor)}
        largest = min((torch.finfo(dtype).max for dtype in dtypes), default=math.inf)
        self._largest_safe = math.sqrt(largest) / 2
        self._state_ids = list(map(id, _state_values(optimizer)))
        self._state_id_set = frozenset(self._state_ids)
        self._steps_to_scan = STEPS_BETWEEN_STATE_SCANS

    def _accept(self, settings: list[tuple[Any, Any]]) -> bool:
        """Whether the groups' rates of decay make true averages."""
        rates = [x for each, _ in settings for x in (each if type(each) is tuple else [each])]
        decays = [decay for _, decay in settings]
        if not all(isinstance(number, int | float) for number in rates + decays):
            return False
        self._decay = sum(map(abs, decays))
        self._settings = settings
        if not all(0 <= rate <= 1 for rate in rates):
            self._settings = []
        return bool(self._settings)

    def _is_bounded(self, optimizer: Optimizer, grad_peak: float) -> bool:
        # A hook may edit the gradients or the state, and so may whoever put in another tensor.
        if compat.has_step_hooks(optimizer):
            return False
        if list(map(id, _state_values(optimizer))) != self._state_ids:
            return False
        settings = list(map(_BOUNDED[type(optimizer)], optimizer.param_groups))
        # By identity, since one may have become a tensor. Schedulers leave most of them alone.
        same = len(settings) == len(self._settings)
        for now, before in zip(settings, self._settings, strict=False):
            same = same and now[0] is before[0] and now[1] is before[1]
        if not (same or self._accept(settings)):
            return False
        return grad_peak + (self._decay and self._decay * self.weight_peak) < self._largest_safe


class UpdateCheck(StateCheck):
    """On a GPU it is judged a step later, so it keeps its own step, and keeps no tensor alive."""

    plan: OptimizerPlan | None = None
    had_state = True
    late = False

    def __init__(
        self,
        run: RunState,
        optimizer: Optimizer | None,
        ids: list[int],
        state_keys: list[Key] | None,
        scan: Scan,
        site: Site,
        *,
        baseline: bool = False,
    ) -> None:
        """`state_keys` is None where the state has not been scanned."""
        super().__init__(run.known_bad, scan, baseline)
        self.concerns_all_ranks = not baseline
        self._run, self._step, self._site = run, run.step, site
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        self._ids, self._state_keys = ids, state_keys
        self.parameters: list[Tensor] = []
        """Where there is no optimizer to ask for them."""

    @property
    def keys(self) -> list[Key]:
        return [(each, "") for each in self._ids] + (self._state_keys or [])

    def failures(self, run: RunState) -> list[Failure]:
        peak = self.scan.peak
        if self.plan is not None:
            self.plan.weight_peak = peak
        if not self._known and peak < math.inf:
            return []
        was_bad, keys = set(self._known), self.keys
        worse = [keys[index] for index in self.worse(self._run)]
        return [self._failure(worse, was_bad)] if worse and not self._baseline else []

    def _failure(self, worse: list[Key], was_bad: set[Hashable]) -> Failure:
        optimizer = self._optimizer() if self._optimizer else None
        candidates = [p for model in self._run.models for p in model.parameters()]
        own = self.parameters if optimizer is None else parameters_of([optimizer])
        keys, state = state_of(optimizer, own)
        if self._state_keys is None:
            rest = UpdateCheck(self._run, optimizer, [], keys, scan_peaks(state), self._site)
            worse += [keys[index] for index in rest.worse(self._run)]
        tensors = {(id(p), ""): p for p in candidates + own} | dict(zip(keys, state, strict=True))

        def bad_tensor(key: Key) -> BadTensor:
            holder = tensors.get((key[0], ""))
            label = "a parameter that is gone" if holder is None else key[1] and f".{key[1]}"
            wanted = holder if optimizer is None else None
            return BadTensor(label, tensors.get(key), wanted, holder, key=key)

        failure = Failure(FailureKind.UPDATE, self._step, self._site, list(map(bad_tensor, worse)))
        failure.optimizer, failure.had_state, failure.late = optimizer, self.had_state, self.late
        old = (key for key in keys if key in was_bad and key[0] == worse[0][0])
        failure.old_state = next(map(bad_tensor, old), None)
        return failure


def state_of(optimizer: object, parameters: Sequence[Tensor]) -> tuple[list[Key], list[Tensor]]:
    """With that of the optimizers that it wraps, and that which belongs to no one parameter."""
    found: dict[int, tuple[Key, Tensor]] = {}
    for each in optimizers_in(optimizer) if parameters and optimizer is not None else ():
        state = getattr(each, "state", None) or {}
        prefix = "" if each is optimizer else f"{type(each).__name__}."
        for parameter in parameters:
            _collect(state.get(parameter), id(parameter), prefix, found)
        # A wrapper may give its inner optimizer master weights in place of the parameters.
        is_foreign = each is not optimizer and _ids_in(each).isdisjoint(_ids_in(optimizer))
        for number, (key, value) in enumerate(state.items()):
            if is_foreign or not isinstance(key, Tensor):
                name = f"{prefix}state[{number if isinstance(key, Tensor) else repr(key)}]"
                _collect({name: value}, id(parameters_of([optimizer])[0]), "", found)
    return [key for key, _ in found.values()], [tensor for _, tensor in found.values()]


def optimizers_in(optimizer: object) -> list[Any]:
    """It, and those that it holds as attributes, alone or in a list or a dict."""
    found = [optimizer]
    for outer in found:
        for value in getattr(outer, "__dict__", {}).values():
            items = value.values() if type(value) is dict else value
            for item in items if type(value) in (dict, list, tuple) else (value,):
                if issubclass(type(item), Optimizer) and all(item is not each for each in found):
                    found.append(item)
    return found


def _ids_in(optimizer: object) -> set[int]:
    return set(map(id, parameters_of([optimizer])))


def _collect(
    value: Any, owner: int, prefix: str, found: dict[int, tuple[Key, Tensor]], depth: int = 4
) -> None:
    """The tensors inside one entry of an optimizer's state, by their paths."""
    if isinstance(value, dict):
        items: Iterable[tuple[object, Any]] = value.items()
    elif isinstance(value, list | tuple | deque):
        items = enumerate(value)
    else:
        items = () if callable(value) else getattr(value, "__dict__", {}).items()
    for name, item in items:
        if isinstance(item, Tensor):
            if name != "step" and not isinstance(item, Parameter):
                found.setdefault(id(item), ((owner, f"{prefix}{name}"), item))
        elif depth and type(item) not in ATOMS:
            _collect(item, owner, f"{prefix}{name}.", found, depth - 1)


def _state_values(optimizer: Optimizer) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, optimizer.state.values()))


def _state_versions(optimizer: Optimizer) -> list[int]:
    return compat.versions([v for v in _state_values(optimizer) if isinstance(v, Tensor)])
