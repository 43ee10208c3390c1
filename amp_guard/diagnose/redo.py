"""Runs a blamed op again from its inputs, in a wider dtype."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from amp_guard import measure
from amp_guard.hooks import tf32
from amp_guard.state import isolated
from amp_guard.trace import equivalents, ops
from amp_guard.trace.calls import decode_call, op_of
from amp_guard.trace.events import Operand, OpEvent
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation


class Redone(NamedTuple):
    dtype: torch.dtype
    peak: float


def redo(
    event: OpEvent, output: Operand, change: Callable[[torch.Tensor], object] | None = None
) -> Redone | None:
    """Return the narrowest wider result that is finite, else the widest. None if none can be run.

    `change` edits the copy of each floating-point input. With it, float64 is redone as it is.
    """
    tensors = {o.name: o.tensor for o in (*event.outputs, *event.inputs) if o.tensor is not None}
    if event.call is None or output.dtype is None or output.device is None:
        return None
    widest_input = max(
        (t.element_size() for t in tensors.values() if t.is_floating_point()), default=0
    )
    found = None
    for dtype in (torch.float32, torch.float64):
        is_wider = dtype.itemsize > output.dtype.itemsize and dtype.itemsize >= widest_input
        if not (is_wider or (change and dtype == output.dtype == torch.float64)):
            continue
        try:
            with measure.hidden(), isolated(logs_writes=False), tf32.disabled():
                needed = equivalents.without_unread(op_of(event.call), event.call)
                op, args, kwargs = decode_call(needed, tensors, dtype, output.device)
                for tensor in tensors_in((args, kwargs)):
                    if change is not None and tensor.is_floating_point():
                        change(tensor)
                result = equivalents.run(op, args, kwargs)
                call = OpInvocation(ops.describe(op), tuple(args), kwargs, result)
                position = next(n for n, o in enumerate(event.outputs) if o is output)
                found = Redone(dtype, measure.peak(call.outputs()[position]))
        except (RuntimeError, ValueError, TypeError, IndexError):
            # No kernel in this dtype, no memory, or an input that was not kept.
            continue
        if math.isfinite(found.peak):
            break
    return found
