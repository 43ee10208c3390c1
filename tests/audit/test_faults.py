"""Each kind of fault is found and cured, as judged by a run that the audit has no part in."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from amp_guard import audit, keep_float32
from tests.audit.models import (
    WIDTH,
    Apply,
    Attention,
    Residual,
    RMSNorm,
    batch,
    linear,
    loss_of,
    stack,
)


def step(model, loss_fn, dtype=None, scale=1.0):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = loss_fn()
    (loss.float() * scale).backward()
    return loss.item(), [weight.grad / scale for weight in model.parameters()]


def agrees(model, loss_fn, dtype=torch.float16, scale=1.0):
    (exact, true), (loss, found) = step(model, loss_fn), step(model, loss_fn, dtype, scale)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, true, strict=True) if b.ndim == 2]
    return abs(loss / exact - 1) < 0.01 and all(error < 0.1 for error in errors)


def cure(model, loss_fn=None, dtype=torch.float16):
    loss_fn = loss_fn or loss_of(model)
    assert not agrees(model, loss_fn, dtype)
    result = audit(model, loss_fn, dtype)
    assert result.verified
    with keep_float32(model, result.keep_float32):
        assert agrees(model, loss_fn, dtype, result.loss_scale)
    return result


def found(result):
    return [(finding.kind, finding.module) for finding in result.findings]


def assert_healthy(result):
    assert (result.keep_float32, result.findings, result.verified) == ([], [], True)
    assert result.first_jump is None


def test_an_overflow_inside_a_module():
    result = cure(stack(Attention(), Attention(500.0), Attention()))
    assert result.keep_float32 == ["2"] and found(result) == [("overflow", "2")]
    assert result.first_jump == "2"
    assert result.modules["2"].headroom < 1 < result.modules["1"].headroom
    assert result.modules["2.qkv"].kept and not result.modules["1"].kept


def test_many_overflows_do_not_take_a_run_each():
    result = cure(stack(*(Attention(500.0) for _ in range(6))))
    assert result.keep_float32 == list("123456")
    assert result.runs <= 4


def test_a_value_that_is_too_large_is_followed_into_the_next_product():
    result = cure(stack(linear(2e5), nn.ReLU(), linear(1e-2), nn.LayerNorm(WIDTH)))
    assert result.keep_float32 == ["1", "3"]


def test_a_residual_sum_is_cured_without_keeping_its_whole_parent():
    result = cure(stack(Residual()))
    assert found(result)[0] == ("overflow", "1")
    assert len(result.keep_float32) == 1 and result.kept_share == 0


def test_an_overflow_in_the_loss_function():
    model, (x, _) = stack(), batch()
    result = cure(model, lambda: (model(x) * 1e4).square().float().mean() * 1e-8)
    assert result.keep_float32 == ["3"]


def test_an_overflow_in_backward_only():
    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 1e4 * 1e4 * 1e2 / 1e4 / 1e4 / 1e2

    result = cure(stack(linear(), Apply(Steep.apply)))
    assert result.keep_float32 == ["2"] and found(result) == [("gradient_overflow", "2")]


def test_a_constant_that_raises_in_float16():
    result = audit(model := stack(Attention(mask=-1e9)), loss_of(model))
    assert found(result) == [("exception", "1")] and result.autocast_loss is None
    keep_float32(model, result.keep_float32)
    assert result.keep_float32 == ["1"] and agrees(model, loss_of(model))


def test_the_margin_keeps_what_only_just_fits():
    model = stack(layer := linear(), Apply(lambda x: x / 40_000))
    nn.init.constant_(layer.bias, 40_000.0)
    result = audit(model, loss_of(model))
    assert result.keep_float32 == ["1"] and found(result)[0] == ("headroom", "1")
    assert audit(model, loss_of(model), margin=1.5).keep_float32 == []


def test_a_large_value_counts_only_where_its_overflow_would_matter():
    def run(module, peak):
        model = stack(Apply(lambda x: x / x.detach().abs().max() * peak), module)
        return audit(model, loss_of(model))

    squashed = run(Apply(lambda x: torch.tanh(x**3)), 45)
    assert squashed.keep_float32 == [] and "inside 2 come near or pass" in squashed.notes[0]
    normed = run(RMSNorm(), 220)
    assert normed.keep_float32 == ["2"] and found(normed) == [("headroom", "2")]


def test_a_norm_whose_variance_overflows_and_zeroes_its_output():
    result = cure(stack(linear(2_000.0), RMSNorm()))
    assert result.autocast_loss < 10
    assert result.keep_float32 == ["2"] and result.first_jump == "2"
    assert result.modules["2"].error > 0.9 and result.modules["2"].fixed_error < 0.01
    assert_healthy(audit(twin := stack(linear(), RMSNorm()), loss_of(twin)))


def test_gradients_that_underflow_without_a_scaler():
    model = stack()
    result = cure(model, loss_fn := loss_of(model, 1e-6))
    assert result.keep_float32 == [] and found(result)[0][0] == "gradient_underflow"
    assert result.modules["0"].gradients.fits["float16"].flushed > 0.9
    low, high = result.loss_scale_range
    assert 1 < low < result.loss_scale < high
    assert agrees(model, loss_fn, scale=low) and agrees(model, loss_fn, scale=high)
    assert not agrees(model, loss_fn, scale=high * 2)
    assert not agrees(model, loss_fn, scale=low / 64)
    assert_healthy(audit(model, loss_of(model)))
    assert_healthy(twin := audit(model, loss_fn, torch.bfloat16))
    assert twin.loss_scale == 1


def test_a_scale_that_overflows_inside_a_module_is_lowered_only_as_far_as_needed():
    model = stack(linear(), Apply(lambda x: x * 1e-2 * 1e-2 * 1e4))
    loss_fn = loss_of(model)
    result = audit(model, loss_fn)
    low, high = result.loss_scale_range
    assert result.keep_float32 == [] and low < result.loss_scale < high < 2**12
    assert agrees(model, loss_fn, scale=high) and not agrees(model, loss_fn, scale=2 * high)


def test_gradients_too_far_apart_for_any_scale():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.faint = stack(), nn.Linear(WIDTH, 4)

        def forward(self, x):
            return self.main(x) + self.faint(x).float() * 1e-13

    assert cure(Branches()).keep_float32 == ["faint"]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_bfloat16_updates_too_small_to_move_a_weight(optimizer):
    def run(stored, lr):
        model = stack().to(stored)
        stepper = optimizer(model.parameters(), lr=lr)
        return audit(model, loss_of(model), torch.bfloat16, optimizer=stepper), model, stepper

    result, model, stepper = run(torch.bfloat16, 1e-5)
    assert [kind for kind, _ in found(result)] == ["lost_updates"]
    before = model[0].weight.clone()
    step(model, loss_of(model), torch.bfloat16)
    stepper.step()
    unmoved = (model[0].weight == before).float().mean().item()
    assert result.modules["0"].lost_updates == pytest.approx(unmoved, abs=0.03) and unmoved > 0.9
    assert_healthy(run(torch.float32, 1e-5)[0])
    assert_healthy(run(torch.bfloat16, 10.0)[0])


def test_bfloat16_cancellation_is_cured_where_the_digits_are_lost():
    model = stack(layer := linear(), nn.LayerNorm(WIDTH))
    nn.init.constant_(layer.bias, 500.0)
    result = cure(model, dtype=torch.bfloat16)
    assert result.first_jump == "2" and result.keep_float32 == ["1"]


def test_an_activation_that_underflows():
    result = cure(stack(Apply(lambda x: x * 1e-4 * 1e-4 * 1e4 * 1e4)))
    assert result.keep_float32 == ["1"] and found(result) == [("error_jump", "1")]


def test_it_says_when_no_set_cures():
    def loss_fn():
        output = model(x) * 1e3
        return (output @ output.T).mean()

    model, (x, _) = stack(), batch()
    result = audit(model, loss_fn)
    assert (result.verified, result.keep_float32, result.loss_scale_range) == (False, [], None)
    assert "no set of modules kept in float32 cures it" in str(result)
    assert found(result) == [("overflow", None)] and "in the loss function" in result.notes[0]


def test_it_says_when_float32_is_broken_too():
    result = audit(model := stack(Apply(torch.log)), loss_of(model))
    assert not result.verified and found(result) == [("float32", "1")]


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_inside_a_checkpoint(reentrant):
    result = cure(stack(Checkpointed(Attention(500.0), reentrant)))
    assert result.keep_float32 == ["1.inner"]
    assert result.modules["1.inner.qkv"].gradients.peak > 0
    assert result.modules["1"].gradients == result.modules["1.inner"].gradients


def test_a_fault_in_one_batch_of_several():
    model = stack(RMSNorm())
    x, y = batch()

    def loss_fn(data):
        return F.cross_entropy(model(data.pop("x")), y)

    batches = [{"x": x}, {"x": x * 2_000}, {"x": x}]
    assert audit(model, loss_fn, batches=iter(batches)).keep_float32 == ["1"]
    assert_healthy(audit(model, loss_fn, batches=batches[:1]))


def test_a_model_whose_parts_are_called_by_the_loss_function():
    model = nn.ModuleDict({"body": stack(Attention(500.0)), "unused": linear()})
    assert audit(model, loss_of(model["body"])).keep_float32 == ["body.1"]


def masks(x):
    """Each common way to write a mask, handed from module to module."""
    future = torch.ones(len(x), len(x)).triu(1)
    lowest = torch.finfo(x.dtype).min
    made = [future * lowest, (future * -1e9).to(x.dtype), future * -1e4]
    return {"x": x, "masks": [*made, torch.full_like(future, -torch.inf).triu(1)]}


def attend(parts):
    x = parts["x"]
    return sum((x @ x.T + mask).softmax(-1) @ x for mask in parts["masks"])


HEALTHY = {
    "masks": lambda: stack(Attention(), Apply(masks), Apply(attend)),
    "dropout": lambda: stack(nn.Dropout(0.5), linear(), nn.ReLU(inplace=True)),
    "noise": lambda: stack(Apply(lambda x: x + torch.randn_like(x) * torch.rand_like(x))),
    "batch norm": lambda: stack(nn.BatchNorm1d(WIDTH), linear(), nn.BatchNorm1d(WIDTH)),
    "shared": lambda: stack(*[linear()] * 3),
    "encoder": lambda: stack(nn.TransformerEncoderLayer(WIDTH, 2, 32)),
    "top-k": lambda: stack(Apply(lambda x: x * (x >= x.topk(4).values[:, -1:]))),
    "own float32": lambda: stack(linear(2_000.0), Apply(lambda x: F.normalize(x.float() ** 2))),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_needs_nothing(name, dtype):
    result = audit(model := HEALTHY[name](), loss_of(model), dtype)
    assert (result.keep_float32, result.findings, result.verified) == ([], [], True)
