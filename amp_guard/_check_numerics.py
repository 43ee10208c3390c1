"""PaddlePaddle's `check_numerics`, for one torch tensor."""

import contextlib
import enum
import os

import torch
from torch import Tensor

from amp_guard._tensors import tensor_stats
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, FailureKind, StepPhase
from amp_guard.evidence.incidents import build_incident
from amp_guard.evidence.tensor_log import PaddleLog, paddle_values, place
from amp_guard.hooks import call_sites
from amp_guard.measure import hidden
from amp_guard.measure.ranks import own_rank
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.options import parse_level
from amp_guard.vocabulary.records import TensorInfo
from amp_guard.vocabulary.stats import TensorStats


def check_numerics(
    tensor: Tensor,
    op_type: str = "",
    var_name: str = "",
    level: int | str | enum.Enum = 0,
    output_dir: str | os.PathLike[str] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return int64 `[nan, inf, zero]` counts and float32 `[max, min, mean]`, and log by level.

    >>> check_numerics(torch.tensor([1.0, 0.0, 5.0]))
    (tensor([0, 0, 1]), tensor([5., 0., 2.]))

    NaN or Inf logs an error line, and at level 0 then raises `NumericsError`. Level 2 also logs a
    tensor that would not fit float16, and level 3 any. `op_type` and `var_name` label the line,
    which is also appended to a `worker_*` file in `output_dir`. Inf takes part in the three values;
    NaN makes the mean NaN, and max and min ignore it. The call waits for the tensor's device.
    """
    level = parse_level("level", level)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"check_numerics takes a tensor, not {type(tensor).__name__}")
    stats = tensor_stats(tensor)
    folder = None if output_dir is None else os.path.expanduser(output_dir)
    with contextlib.closing(PaddleLog(level, folder, own_rank())) as log:
        log.write(op_type, var_name, tensor.dtype, tensor.device, stats)
    if level == 0 and not stats.finite:
        raise _error(tensor, op_type, var_name, stats)
    # A guard around this call must not take an infinite `max` for a fault of the run.
    with hidden():
        counts = [stats.num_nan, stats.num_inf, stats.num_zero]
        return (
            torch.tensor(counts, dtype=torch.int64, device=tensor.device),
            torch.tensor(paddle_values(stats), dtype=torch.float32, device=tensor.device),
        )


def _error(tensor: Tensor, op_type: str, var_name: str, stats: TensorStats) -> NumericsError:
    counts = f"num_nan={stats.num_nan}, num_inf={stats.num_inf}, num_zero={stats.num_zero}"
    where = place(op_type, var_name, tensor.dtype, tensor.device)
    message = f"There are NAN or INF ({counts}) in {where}."
    frame = call_sites.user_frame(call_sites.here())
    name, shape = var_name or "tensor", () if tensor.is_nested else tuple(tensor.shape)
    found = Diagnosis(
        Cause.UNKNOWN,
        StepPhase.BACKWARD if op_type.endswith("_grad") else StepPhase.FORWARD,
        FailureKind.STRICT,
        headline=message,
        op=op_type.removesuffix("_grad") or None,
        frame=frame,
        harmed=[TensorInfo(name, dtype_name(tensor.dtype), str(tensor.device), shape, stats=stats)],
        harmed_names=[name],
    )
    return NumericsError(message, build_incident(found))
