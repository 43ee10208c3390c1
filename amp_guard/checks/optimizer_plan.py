"""The scan of what an update wrote: the weights and the optimizer's state, unless bounded."""

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from amp_guard.checks.detectors import Check, StateCheck
from amp_guard.checks.run import Run
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import compat, parallel
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.optimizers import Key, parameters_of, state_of
from amp_guard.measure import Scan, ScanPlan, scan_peaks
from amp_guard.measure.update_bounds import UpdateBounds

STEPS_BETWEEN_SCANS = 32
"""Of what is bounded: for a write that the guard cannot see, as through `.data` inside a model."""
STEPS_BETWEEN_COMPARISONS = 128
"""Of the weights after one update with those before the next, for such writes on every step."""


class OptimizerPlan:
    """Owns what is known of one optimizer's tensors from step to step. It holds none of them."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._weights, self._everything = ScanPlan(), ScanPlan()
        self._bounds: UpdateBounds | None = None
        self._state_ids: list[int] = []
        self._state_id_set: frozenset[int] = frozenset()
        self._versions_at_exit: list[int] | None = None
        self._steps_to_scan = self._steps_to_comparison = 0
        self._versions: list[int] | None = None
        self._addresses: list[int] | None = None
        """These two are of the weights as the last update left them. None if they must be read."""
        self._norms: Scan | None = None
        """Of the same, on a step that is compared."""
        self._comparison: _Comparison | None = None
        self.shard_shares: dict[int, float] = {}
        self._flat_share = 0.0

    def prepare(
        self, run: Run, optimizer: Optimizer, parameters: list[Tensor], site: Site, flat: float
    ) -> list[Check]:
        """Call before the update. Returns checks that only learn, such as of new parameters.

        `flat` is as for `parallel.shard_shares`.
        """
        if (versions := self._versions_at_exit) is not None:
            self._versions_at_exit = None
            if versions != _state_versions(optimizer):
                self.distrust_state()
        norms, self._norms = self._norms, None
        ids = list(map(id, parameters))
        is_new = ids != self._ids
        if is_new or flat != self._flat_share:
            self.shard_shares, self._flat_share = parallel.shard_shares(parameters, flat), flat
        if is_new:
            known, self._ids, self._steps_to_scan = set(self._ids), ids, 0
            new = [parameter for parameter in parameters if id(parameter) not in known]
            keys, state = state_of(optimizer, new)
            scan, self._steps_to_comparison = scan_peaks([*new, *state]), 0
            return [
                UpdateCheck(run, optimizer, list(map(id, new)), keys, scan, site, baseline=True)
            ]
        if self._versions is not None and (
            list(map(compat.strict_version, parameters)) != self._versions
            or _addresses(parameters) != self._addresses
        ):
            self._versions = None
        if norms is None:
            return []
        self._comparison = _Comparison(norms, self._weights.norms(parameters))
        return [self._comparison]

    def note_write(self, tensor: Tensor) -> None:
        """The loop is writing this tensor."""
        if id(tensor) in self._state_id_set:
            self.distrust_state()

    def note_written(self, parameters: Set[int]) -> None:
        """The loop has written the parameters with these ids."""
        if not parameters.isdisjoint(self._ids):
            self._versions = None

    def note_exit(self, optimizer: Optimizer) -> None:
        """No recorder will see the loop's writes for a while."""
        self._versions = None
        if self._steps_to_scan > 0 and self._versions_at_exit is None:
            self._versions_at_exit = _state_versions(optimizer)

    def distrust_state(self) -> None:
        self._steps_to_scan = 0

    def check(
        self,
        run: Run,
        optimizer: Optimizer,
        parameters: list[Tensor],
        site: Site,
        grad_peak: float | None,
        reads_weights: bool,
    ) -> "UpdateCheck | None":
        """Scan what an update has written. Returns None where all of it must be finite.

        `grad_peak` is None if the update was not prepared.
        """
        self._steps_to_scan -= 1
        bounds, check = self._bounds, None
        if (
            bounds is None
            or self._steps_to_scan <= 0
            or grad_peak is None
            # A hook may edit the gradients or the state, and so may whoever put in another tensor.
            or compat.has_step_hooks(optimizer)
            or list(map(id, _state_values(optimizer))) != self._state_ids
            or not bounds.state_is_finite(optimizer, grad_peak)
        ):
            check = self._check_everything(run, optimizer, parameters, site)
        elif (
            not bounds.weights_are_finite(optimizer, grad_peak)
            or reads_weights
            or self._versions is None
            or not (self._comparison and self._comparison.is_same)
        ):
            check = UpdateCheck(
                run, optimizer, self._ids, None, self._weights.peaks(parameters), site
            )
        if check is not None:
            check.bounds = self._bounds
        if self._bounds is None or reads_weights:
            return check
        if check is not None:
            self._addresses = _addresses(parameters)
        self._versions = self._addresses and list(map(compat.strict_version, parameters))
        self._steps_to_comparison -= 1
        if self._steps_to_comparison <= 0 and self._versions:
            self._steps_to_comparison = STEPS_BETWEEN_COMPARISONS
            self._norms = self._weights.norms(parameters)
        return check

    def _check_everything(
        self, run: Run, optimizer: Optimizer, parameters: list[Tensor], site: Site
    ) -> "UpdateCheck":
        keys, state = state_of(optimizer, parameters)
        scan = self._everything.peaks(parameters + state)
        if UpdateBounds.knows(optimizer):
            self._bounds = UpdateBounds(optimizer, parameters, state)
            self._state_ids = list(map(id, _state_values(optimizer)))
            self._state_id_set = frozenset(self._state_ids)
            self._steps_to_scan = STEPS_BETWEEN_SCANS
        return UpdateCheck(run, optimizer, list(map(id, parameters)), keys, scan, site)


class _Comparison(Check):
    """Finds out whether anything wrote the weights between two updates."""

    is_same = False

    def __init__(self, earlier: Scan, later: Scan) -> None:
        self.scans = earlier, later

    def failures(self, run: Run) -> list[Failure]:
        self.is_same = np.array_equal(self.scans[0].rows, self.scans[1].rows)
        return []


def _addresses(parameters: list[Tensor]) -> list[int] | None:
    """Return None for a tensor subclass, whose arithmetic is its own, apart from a DTensor."""
    if not compat.PLAIN_TYPES.issuperset(map(type, parameters)):
        parameters = compat.local_parts(parameters)
        if not compat.PLAIN_TYPES.issuperset(map(type, parameters)):
            return None
    try:
        return list(map(Tensor.data_ptr, parameters))
    except RuntimeError:  # one is sparse
        return None


class UpdateCheck(StateCheck):
    """On a GPU it is judged a step later, so it keeps its own step, and keeps no tensor alive."""

    bounds: UpdateBounds | None = None
    """They start again from what it finds."""
    unread_since: int | None = None
    """The first of the bounded updates after which the weights were not read."""
    references: Sequence[compat.TensorRef] = ()
    """To the parameters, where they may outlive their optimizer."""
    had_state = True
    late = False

    def __init__(
        self,
        run: Run,
        optimizer: Optimizer | None,
        ids: list[int],
        state_keys: list[Key] | None,
        scan: Scan,
        site: Site,
        *,
        baseline: bool = False,
        step: int | None = None,
    ) -> None:
        """`state_keys` is None where the state has not been scanned."""
        super().__init__(run.known_bad, scan, baseline)
        self.concerns_all_ranks = not baseline
        self._run, self._step, self._site = run, run.step if step is None else step, site
        self._optimizer = None if optimizer is None else weakref.ref(optimizer)
        self._ids, self._state_keys = ids, state_keys
        self.parameters: list[Tensor] = []
        """Where there is no optimizer to ask for them."""

    @property
    def keys(self) -> list[Key]:
        return [(each, "") for each in self._ids] + (self._state_keys or [])

    def failures(self, run: Run) -> list[Failure]:
        peak = self.scan.peak
        if self._baseline:
            self._run.first_peaks.update(zip(self._ids, self.scan.peaks.tolist(), strict=False))
        if self.bounds is not None:
            self.bounds.start_from(peak, with_state=self._state_keys is not None)
        if not self._known and peak < math.inf:
            return []
        was_bad, keys = set(self._known), self.keys
        worse = [keys[index] for index in self.worse(self._run)]
        return [self._failure(worse, was_bad)] if worse and not self._baseline else []

    def _failure(self, worse: list[Key], was_bad: set[Hashable]) -> Failure:
        optimizer = self._optimizer() if self._optimizer else None
        candidates: list[Tensor] = [p for model in self._run.models for p in model.parameters()]
        candidates += [p for p in map(compat.revive, self.references) if p is not None]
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
        failure.unread_since = self.unread_since
        old = (key for key in keys if key in was_bad and key[0] == worse[0][0])
        failure.old_state = next(map(bad_tensor, old), None)
        return failure


def _state_values(optimizer: Optimizer) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, optimizer.state.values()))


def _state_versions(optimizer: Optimizer) -> list[int]:
    return compat.versions([v for v in _state_values(optimizer) if isinstance(v, Tensor)])
