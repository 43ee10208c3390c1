"""Assertions on tensors of any device. A failure names the first bad element."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_guard._tensors import Tensors, all_finite
from amp_guard.hooks.compat import is_dtensor
from amp_guard.measure import hidden
from amp_guard.vocabulary import parsing
from amp_guard.vocabulary.names import dtype_name

__all__ = ["assert_finite", "assert_grad_value", "assert_value"]


def assert_finite(tensor: Tensors, *, name: str = "tensor") -> None:
    """Fail if a tensor, or any tensor in a list or dict, holds NaN or an infinity."""
    __tracebackhide__ = True
    for label, leaf in _leaves(tensor, name):
        if not all_finite(leaf):
            values = _on_host(leaf)
            with hidden():
                raise _failure(label, values, ~_widened(values).isfinite(), None)


def assert_value(
    tensor: Tensor, value: Any, *, rtol: float = 0.0, atol: float = 0.0, name: str = "tensor"
) -> None:
    """Fail unless every element is `value`, or within `atol + rtol * |value|` of it.

    `value` is a number, or anything that broadcasts to the tensor's shape. It may be rounded to the
    tensor's dtype, so `0.1` matches in float16, but not to zero or infinity. NaN matches NaN.
    """
    __tracebackhide__ = True
    _require_tensor(tensor)
    rtol, atol = parsing.number("rtol", rtol, least=0), parsing.number("atol", atol, least=0)
    for label, leaf in _leaves(tensor, name):
        actual, expected = _on_host(leaf), _expected(value)
        with hidden():
            try:
                expected = expected.expand(actual.shape)
            except RuntimeError:
                shapes = f"shape {list(actual.shape)}, expected shape {list(expected.shape)}"
                raise AssertionError(f"{label} has {shapes}") from None
            if (bad := ~_matches(actual, expected, rtol, atol)).any():
                tolerance = f" within rtol={rtol:g}, atol={atol:g}" if rtol or atol else ""
                raise _failure(label, actual, bad, expected, tolerance)


def assert_grad_value(
    tensor: Tensor, value: Any, *, rtol: float = 0.0, atol: float = 0.0, name: str = "tensor"
) -> None:
    """`assert_value` for `tensor.grad`. A missing gradient fails; it does not count as zero."""
    __tracebackhide__ = True
    _require_tensor(tensor)
    if not tensor.is_leaf and not tensor.retains_grad:
        why = "it is not a leaf; call retain_grad() on it before backward"
    elif tensor.grad is not None:
        return assert_value(tensor.grad, value, rtol=rtol, atol=atol, name=f"{name}.grad")
    else:
        why = "no backward has reached it" if tensor.requires_grad else "requires_grad is False"
    raise AssertionError(f"{name} has no gradient (grad is None): {why}")


def _require_tensor(value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a tensor, not {type(value).__name__}")


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and not value.is_nested:
        yield name, value
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | np.ndarray):
        value = value.unbind() if isinstance(value, Tensor) else value
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}[{key!r}]")
    else:
        kind = type(value).__name__
        raise TypeError(f"expected a tensor, or a list or dict of tensors, but {name} is a {kind}")


def _on_host(tensor: Any) -> Tensor:
    if tensor.is_meta:
        raise ValueError("cannot read the values of a meta tensor")
    tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor
    with hidden():
        return (tensor.dequantize() if tensor.is_quantized else tensor).cpu().to_dense()


def _expected(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return _on_host(value)
    try:
        with hidden():
            # Through NumPy, which keeps a Python float's precision.
            return torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise TypeError(f"value must be a number or an array of numbers, not {value!r}") from None


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _matches(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> Tensor:
    got, want = _widened(actual), _widened(expected)
    if _is_integral(actual) and _is_integral(expected) and not (rtol or atol):
        return (got == want) & (actual.long() == expected.long())  # float64 ends at 2^53
    if got.dtype != want.dtype:
        got, want = got.to(torch.complex128), want.to(torch.complex128)
    close = torch.isclose(got, want, rtol, atol, equal_nan=True)
    if _is_integral(actual) or (expected.is_complex() and not actual.is_complex()):
        return close
    rounded = _widened(_widened(expected).to(actual.dtype))
    # Some float8 casts saturate, so the range is tested apart from the rounding.
    within = (got - want).abs() <= torch.finfo(actual.dtype).eps * want.abs()
    subnormal = (want.abs() < torch.finfo(actual.dtype).tiny) & (got != 0)
    return close | ((got == rounded) & want.isfinite() & (within | subnormal))


def _failure(
    name: str, actual: Tensor, bad: Tensor, expected: Tensor | None, tolerance: str = ""
) -> AssertionError:
    index = tuple(map(int, np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)))
    where = f"{name}[{', '.join(map(str, index))}]" if index else name
    wanted = "a finite value" if expected is None else repr(expected[index].item())
    return AssertionError(
        f"{where}: expected {wanted}{tolerance}, actual {actual[index].item()!r}. That is the "
        f"first bad index, {index}; {int(bad.sum()):,} of {bad.numel():,} elements are bad "
        f"({dtype_name(actual.dtype)}, shape {list(actual.shape)})."
    )
