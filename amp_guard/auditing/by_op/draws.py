"""Makes a run's random numbers the same in every dtype, and whichever kernel torch picks."""

from collections.abc import Sequence
from typing import Any

import torch

from amp_guard.auditing.by_op.shadows import is_plain
from amp_guard.float32.widening import NARROW, widen
from amp_guard.hooks import compat, tf32
from amp_guard.trace import equivalents
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.trace.ops import OpInfo, describe

_RATES = ("dropout_p", "dropout")
_SEEDS = ("philox_seed", "rng_state")


class SameDraws(compat.TorchDispatchMode):
    """Draws in float32, and takes dropout out of the kernels that lay out masks of their own.

    Fused attention gets the mask of torch's math backend, which another dtype may fall back to.
    Any other kernel with dropout inside, such as cuDNN's RNN, runs without it.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, info = kwargs or {}, describe(op)
        if info.is_custom or not info.arguments:
            return op(*args, **kwargs)
        if (rate := dropout_rate(info, args, kwargs)) is None:
            # The range of `random_` depends on its dtype.
            draws = info.draws and info.name != "random_"
            return _draw(op, info, args, kwargs) if draws else op(*args, **kwargs)
        if not rate:
            return op(*args, **kwargs)
        is_attention = info.name.startswith("_scaled_dot_product") and equivalents.of(op)
        if is_attention and is_plain(args[0]) and not args[0].is_cpu:
            run = _attention_backward if info.name.endswith("backward") else _attention
            return run(op, info, args, kwargs)
        return op(*without_dropout(info, args), **kwargs)


def dropout_rate(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> float | None:
    """Return the rate of the dropout inside a fused kernel, or None if the op has no such thing."""
    for name in _RATES:
        if name in info.arguments:
            return info.argument(info.arguments.index(name), args, kwargs) or 0.0
    return None


def without_dropout(info: OpInfo, args: Sequence[Any]) -> tuple[Any, ...]:
    """Return the op's positional arguments with a dropout rate of 0."""
    return tuple(0.0 if n in _RATES else arg for n, arg in zip(info.arguments, args, strict=False))


def _draw(op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    """Draw in float32, then round."""
    if info.name == "native_dropout" and is_plain(args[0]):
        # CUDA's mask also depends on the input's strides and alignment.
        dense = widen(args[0]).clone(memory_format=torch.contiguous_format)
        output, mask = op(dense, *args[1:], **kwargs)
        return torch.empty_like(args[0]).copy_(output), mask
    dtype = kwargs.get("dtype") or next((t.dtype for t in tensors_in(args)), None)
    if dtype not in NARROW or "out" in kwargs:
        return op(*args, **kwargs)
    wide = widen(args)
    result = op(*wide, **({**kwargs, "dtype": torch.float32} if "dtype" in kwargs else kwargs))
    for position in info.written:
        args[position].copy_(wide[position])
    if 0 in info.written:
        return args[0]
    return map_tensors(lambda t: t.to(dtype) if t.dtype == torch.float32 else t, result)


def _attention(op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Run the kernel for the layout of its results, and fill in the output."""
    results, device = list(op(*without_dropout(info, args), **kwargs)), args[0].device
    seed = next(n for n, each in enumerate(compat.schema(op).returns) if each.name in _SEEDS)
    # Autograd hands this to the backward op, which draws the mask again from it.
    results[seed] = torch.get_device_module(device).get_rng_state(device)
    results[0].copy_(_in_float32(op, args, kwargs))
    return tuple(results)


def _attention_backward(op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    device, dtype = args[1].device, args[1].dtype
    state = args[info.arguments.index("philox_seed")]
    with torch.random.fork_rng([device], device_type=device.type):
        torch.get_device_module(device).set_rng_state(state.cpu(), device)
        return map_tensors(lambda t: t.to(dtype), _in_float32(op, args, kwargs))


def _in_float32(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with tf32.disabled():
        return equivalents.run(op, widen(args), kwargs)
