"""Plain torch versions of the fused kernels that exist only on a GPU, or only in some dtypes.

A version's parameters are named as in its op's schema, and are only those that it reads. It returns
the op's results in their order, and may leave out workspaces at the end. It computes in the dtype
of its arguments, so a caller widens those first.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from amp_guard.trace import ops
from amp_guard.trace.equivalents import attention, layers, recurrent
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.names import bare_op
from amp_guard.vocabulary.records import OpCall

BY_NAME: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention.forward,
    "scaled_dot_product_cudnn_attention": attention.forward,
    "scaled_dot_product_cudnn_attention_backward": attention.backward,
    "scaled_dot_product_efficient_attention": attention.forward,
    "scaled_dot_product_efficient_attention_backward": attention.backward,
    "scaled_dot_product_flash_attention": partial(attention.forward, is_flash=True),
    "scaled_dot_product_flash_attention_backward": partial(attention.backward, is_flash=True),
    "scaled_dot_product_flash_attention_for_cpu": attention.forward,
    "scaled_dot_product_flash_attention_for_cpu_backward": attention.backward,
    "cudnn_batch_norm": layers.batch_norm,
    "cudnn_batch_norm_backward": layers.batch_norm_backward,
    "cudnn_ctc_loss": layers.ctc_loss,
    "fused_rms_norm": layers.rms_norm,
    "fused_rms_norm_backward": layers.rms_norm_backward,
    "cudnn_rnn": recurrent.rnn,
    "cudnn_rnn_backward": recurrent.rnn_backward,
    "thnn_fused_gru_cell": recurrent.gru_cell,
    "thnn_fused_gru_cell_backward": recurrent.gru_cell_backward,
    "thnn_fused_lstm_cell": recurrent.lstm_cell,
    "thnn_fused_lstm_cell_backward_impl": recurrent.lstm_cell_backward,
}


def of(op: Any) -> Callable[..., Any] | None:
    """Return the plain version of an aten op, if it has one."""
    info = ops.describe(op)
    # The other overloads take scales for float8, or tensors to write to.
    is_usual = not info.is_custom and str(op).endswith((".default", ".Tensor"))
    return BY_NAME.get(bare_op(info.name)) if is_usual else None


def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the op's plain version, or the op itself if it has none."""
    if (function := of(op)) is None:
        return op(*args, **kwargs)
    given = dict(zip(ops.describe(op).arguments, args, strict=False)) | dict(kwargs)
    read = {name: given[name] for name in inspect.signature(function).parameters if name in given}
    with torch.autocast(tensors_in(read)[0].device.type, enabled=False):
        return function(**read)


def without_unread(op: Any, call: OpCall) -> OpCall:
    """Return the call with None for each argument that `run` will not read.

    Those are seeds and workspaces, whose values may not have been kept.
    """
    if (function := of(op)) is None:
        return call
    read, names = inspect.signature(function).parameters, ops.describe(op).arguments
    args = [arg if name in read else None for name, arg in zip(names, call.args, strict=False)]
    return dataclasses.replace(call, args=args)
