import re
from math import inf, nan

import numpy as np
import pytest
import torch

from amp_guard.testing import assert_finite, assert_grad_value, assert_value

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]


def fails(text):
    return pytest.raises(AssertionError, match=re.escape(text))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_assert_finite_names_the_first_bad_element(dtype, device):
    tensor = torch.tensor([[1, 2, -inf], [nan, 3, 4]], device=device).to(dtype)
    assert_finite(tensor[:, 1])
    with fails("tensor[0, 2]: expected a finite value, actual -inf"):
        assert_finite(tensor)
    with fails("tensor[0, 1]: expected a finite value, actual nan"):
        assert_finite(tensor.T)


def test_assert_finite_names_the_tensor_in_a_container():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.tensor([nan])], layout=torch.jagged)
    with fails("state['b'][1][1]: expected a finite value"):
        assert_finite(
            {"a": torch.ones(2), "b": [torch.ones(1), torch.tensor([0, inf])]}, name="state"
        )
    with fails("tensor[1][0]: expected a finite value"):
        assert_finite(nested)
    with fails("tensor[2]: expected a finite value"):
        assert_finite(torch.tensor([0, 0, inf]).to_sparse())


@pytest.mark.parametrize("device", DEVICES)
def test_assert_value_names_index_expected_and_actual(device):
    tensor = torch.tensor([[2.0, 2.0], [2.5, 7.0]], device=device)
    with pytest.raises(AssertionError) as failure:
        assert_value(tensor, 2.0)
    assert str(failure.value) == (
        "tensor[1, 0]: expected 2.0, actual 2.5. That is the first bad index, (1, 0); "
        "2 of 4 elements are bad (float32, shape [2, 2])."
    )
    with fails("tensor[1, 1]: expected 2 within rtol=0.25, atol=0, actual 7.0"):
        assert_value(tensor, 2, rtol=0.25)
    assert_value(tensor, 2, atol=5)
    assert_value(tensor, 2, rtol=1, atol=3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_expected_value_may_be_rounded_to_the_dtype(dtype):
    assert_value(torch.full((3,), 0.1, dtype=torch.float64).to(dtype), 0.1)
    with fails("expected 0.2"):
        assert_value(torch.full((3,), 0.1).to(dtype), 0.2)


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        (torch.tensor(inf).half(), 70_000),
        (torch.tensor(0.0).half(), 1e-10),
        (torch.tensor(1), 1.5),
        (torch.tensor(2**62), 2**62 + 1),
        (torch.tensor(nan), 1.0),
        (torch.tensor(1.0), nan),
        (torch.tensor(-inf), inf),
        (torch.tensor(1.0), 1 + 1j),
    ],
)
def test_rounding_hides_no_real_difference(tensor, value):
    with fails(f"tensor: expected {value!r}, actual {tensor.item()!r}"):
        assert_value(tensor, value)


def test_the_value_broadcasts():
    tensor = torch.tensor([[1, inf, nan]] * 2)
    for value in [1, inf, nan], np.array([1, inf, nan]), tensor.double():
        assert_value(tensor, value)
    assert_value(torch.ones(0), 5)
    assert_value(torch.ones(2, dtype=torch.bool), True)
    with fails("tensor has shape [2, 3], expected shape [2]"):
        assert_value(tensor, [1, 2])


@pytest.mark.parametrize("device", DEVICES)
def test_assert_grad_value(device):
    x = torch.tensor([1.0, 2.0], requires_grad=True, device=device)
    with fails("no backward has reached it"):
        assert_grad_value(x, 0)
    square = x * x
    square.sum().backward()
    assert_grad_value(x, [2, 4])
    with fails("x.grad[1]: expected 2, actual 4.0"):
        assert_grad_value(x, 2, name="x")
    with fails("call retain_grad()"):
        assert_grad_value(square, 1)
    with fails("requires_grad is False"):
        assert_grad_value(x.detach(), 1)


def test_bad_arguments_are_errors_and_not_failures():
    with pytest.raises(TypeError, match="not list"):
        assert_value([1.0], 1)
    with pytest.raises(TypeError, match=r"tensor\[0\] is a float"):
        assert_finite([1.0])
    with pytest.raises(TypeError, match="value must be a number"):
        assert_value(torch.ones(1), "1")
    with pytest.raises(ValueError, match="rtol=-1"):
        assert_value(torch.ones(1), 1, rtol=-1)
    with pytest.raises(ValueError, match="meta tensor"):
        assert_value(torch.ones(1, device="meta"), 1)
