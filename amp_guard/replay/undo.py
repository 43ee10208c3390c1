"""The tracer of a replay, which can undo what the replay writes."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.replay.state import is_copyable, overwrite
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation
from amp_guard.trace.ops import Role
from amp_guard.trace.tracer import Tracer


class ReplayError(Exception):
    """The step cannot be run again. The message says why."""


class UndoingTracer(Tracer):
    """Also saves whatever the replay is about to write that it did not make itself."""

    keeps_inputs_up_to = 2**26
    obeys_unobserved, intercepts = False, True

    def __init__(self, with_all_ranks: bool) -> None:
        super().__init__()
        self.queue.may_defer = False
        self.made: list[weakref.ref[torch.Tensor]] | None = None
        """Where a list is given, every op's results go into it."""
        self.left_out: str | None = None
        """Why an op was not run."""
        self._with_all_ranks = with_all_ranks
        self._own: set[compat.StorageKey | None] = set()
        self._saved: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = set(map(compat.storage_key, tensors_in((args, kwargs))))
        self._own.update(set(map(compat.storage_key, tensors_in(result))) - given)
        if self.made is not None:
            self.made += map(compat.TensorRef, tensors_in(result))
        return result

    def intercept(self, call: OpInvocation) -> None:
        if call.info.role is Role.COMMUNICATES and not self._with_all_ranks:
            # What it would have received may still be in its buffers, and was not born here.
            self._safely(self.note_unscanned, call, None, call.received())
            self.left_out = "it talks to other ranks, which are not replaying"
            raise ReplayError(self.left_out)
        self.protect_generators(call.numbers())
        if call.info.role is Role.COMPUTES:
            for tensor in call.written():
                self.protect(tensor)

    def protect(self, tensor: torch.Tensor) -> None:
        key = compat.storage_key(tensor)
        if key in self._own:
            return
        with measure.hidden():
            values = compat.local(tensor).detach()
            if is_copyable(values):
                region = key, values.storage_offset(), values.shape, values.stride()
                if region not in self._saved:
                    self._saved[region] = values, values.clone()

    def protect_generators(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Generator):
                self._generators.setdefault(value, value.get_state())

    def undo(self) -> None:
        for tensor, values in reversed(self._saved.values()):
            # FSDP frees its gathered parameters again.
            if tensor.untyped_storage().nbytes():
                overwrite(tensor, values)
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)
