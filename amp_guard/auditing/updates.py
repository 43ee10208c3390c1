"""Which of the optimizer's updates are too small to move a weight that is stored narrow."""

import torch
from torch import Tensor

from amp_guard.auditing.sampling import to_host
from amp_guard.float32.widening import NARROW
from amp_guard.replay.optimizer_step import stand_in_for
from amp_guard.trace.nested import map_tensors


def lost_updates(
    optimizer: torch.optim.Optimizer, gradients: dict[Tensor, Tensor], dtype: torch.dtype
) -> dict[Tensor, tuple[float, float]]:
    """For each weight, how many elements the next step moves in float32, and how many of those
    round back to where they were. A wide weight is treated as if it were stored in `dtype`.

    The step is rehearsed on a copy of one weight at a time.
    """
    counts = {}
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight not in gradients or not weight.is_floating_point():
                continue
            stored = weight.detach().to(weight.dtype if weight.dtype in NARROW else dtype)
            moved = stored.float().requires_grad_()
            moved.grad = gradients[weight].to(torch.float32, copy=True)
            state = map_tensors(_wide_copy, optimizer.state.get(weight, {}))
            stand_in_for(optimizer, {**group, "params": [moved]}, {moved: state}).step()
            changed = moved.detach() != stored
            lost = changed & (moved.detach().to(stored.dtype) == stored)
            counts[weight] = torch.stack([changed.sum(), lost.sum()])
    rows = to_host(list(counts.values()))
    return {
        weight: (float(row[0]), float(row[1])) for weight, row in zip(counts, rows, strict=True)
    }


def _wide_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
