"""The base of the modes that look at each op of a run, and leave its result as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.measure import hidden
from amp_guard.trace.ops import OpInfo, Role, describe

Finish = Callable[[Any], None]


class WatchingMode(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.error: Exception | None = None
        """Its own first failure, which the model must not meet."""

    def begin(self, op: Any, info: OpInfo, args: Any, kwargs: Any) -> Finish | None:
        """Called before the op. What it returns is called with the op's result."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, info = kwargs or {}, describe(op)
        if info.reads_constants:
            # TorchScript's constants reach a mode as numbers, which these ops refuse.
            args = [each if isinstance(each, Tensor) else torch.as_tensor(each) for each in args]
        if self.error or info.role not in (Role.COMPUTES, Role.MAY_COPY):
            return op(*args, **kwargs)
        finish = self._safely(self.begin, op, info, args, kwargs)
        result = op(*args, **kwargs)
        if finish is not None:
            self._safely(finish, result)
        return result

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with hidden():
                return function(*args)
        except Exception as error:
            self.error = error
            return None
