"""Kernels that the dispatcher cannot see. NumPy, or a raw address, stands in for Triton."""

import ctypes

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import amp_guard
from tests.support import caught, line_of


def raw(tensor):
    """Its memory, reached as a Triton kernel does: with no torch op at all."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


@pytest.fixture(autouse=True)
def _dirty_memory():
    torch.use_deterministic_algorithms(True)  # `torch.empty` then holds NaN
    with np.errstate(all="ignore"):
        yield
    torch.use_deterministic_algorithms(False)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, way):
        if way == "in_place":
            np.exp(raw(x), out=raw(x))
            ctx.mark_dirty(x)
            return x
        if way == "from_numpy":
            return torch.from_numpy(np.exp(x.detach().numpy()))
        out = torch.empty_like(x) if way == "empty" else torch.zeros_like(x)
        np.exp(raw(x), out=raw(out))
        return out * 1 if way == "then_torch" else out

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


WAYS = pytest.mark.parametrize("way", ["in_place", "empty", "zeros", "then_torch", "from_numpy"])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def blame(*functions, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), *map(Apply, functions), nn.Linear(4, 1))
    with caught(**options) as info:
        model(torch.randn(8, 4)).mean().backward()
        torch.optim.SGD(model.parameters()).step()
    return info.value.incident


@WAYS
def test_a_custom_function_is_the_op(way, depth):
    found = blame(lambda x: Exp.apply(1000 * x, way), depth=depth)  # fused
    assert (found.op, found.module, found.phase, line_of(found)) == ("Exp", "1", "forward", "fused")
    assert found.event.startswith("Exp made")


@WAYS
def test_a_custom_function_passes_on_what_it_was_given(way, depth):
    found = blame(lambda x: (1000 * x).exp(), lambda x: Exp.apply(x * 1, way), depth=depth)
    assert (found.op, found.module, found.cause) == ("exp", "1", "overflow")


@torch.library.custom_op("amp_guard_tests::attend", mutates_args=())
def attend(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.clone(), torch.full((len(q),), torch.inf)


@torch.library.custom_op("amp_guard_tests::attend_backward", mutates_args=("dq",))
def attend_backward(dout: Tensor, lse: Tensor, dq: Tensor, gain: float) -> None:
    dq.copy_(dout * gain * gain)


class Attention(torch.autograd.Function):
    """The log-sum-exp of a padded row is inf, and the workspace is never written."""

    @staticmethod
    def forward(ctx, q, gain):
        out, lse = attend(q)
        ctx.save_for_backward(lse)
        ctx.gain = gain
        return out, torch.empty(5)

    @staticmethod
    def backward(ctx, dout, _):
        dq = torch.empty_like(dout)
        attend_backward(dout, ctx.saved_tensors[0], dq, ctx.gain)
        return dq, None


def test_auxiliary_results_and_unwritten_buffers_take_no_blame(depth):
    found = blame(
        lambda x: Attention.apply(x, 1.0)[0], lambda x: (x - x.detach()).sqrt(), depth=depth
    )
    assert (found.phase, found.op) == ("backward", "sqrt")


def test_a_backward_kernel_that_overflows_is_blamed_itself(depth):
    found = blame(lambda x: Attention.apply(x, 1e30)[0], depth=depth)
    assert (found.phase, found.op, found.module) == ("backward", "attend_backward", "1")


def test_a_kernel_outside_any_function_is_not_taken_for_bad_input():
    def fused(x):
        raw(x := x * 1)[0] = np.inf
        return x

    found = blame(fused)
    assert (found.phase, found.cause) == ("forward", "unknown")


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        return x * packed.view(torch.uint8).float().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize("marked", [False, True])
def test_packed_weights_are_no_numbers(marked, depth):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            codes = torch.full((8,), 255, dtype=torch.uint8).view(torch.bfloat16)
            self.weight = nn.Parameter(codes, requires_grad=False)
            if marked:
                self.weight.quant_state = object()

        def forward(self, x):
            return Dequantize.apply(x, self.weight)

    found = blame(lambda x: (x - 100).log(), Quantized(), depth=depth)
    assert (found.op, found.module) == ("log", "1")
    assert found.state[0] == "weights are untouched" or not marked


def test_tracing_changes_no_custom_function_s_result():
    x = torch.randn(4, requires_grad=True)
    with amp_guard.check(depth="op") as guard:
        Exp.apply(x, "empty").sum().backward()
    assert (x.grad.tolist(), guard.incidents) == ([1.0] * 4, [])


def test_an_auxiliary_result_that_a_model_returns_is_no_harm(depth):
    model = nn.Sequential(nn.Linear(4, 4), Apply(attend))
    with amp_guard.check(depth=depth) as guard, torch.no_grad():
        model(torch.ones(2, 4))
    assert guard.incidents == []
