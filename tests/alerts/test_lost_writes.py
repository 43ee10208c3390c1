"""The loop's own write to a 16-bit weight gets an alert if most of it rounds away."""

import contextlib

import pytest
import torch
from torch import nn

import amp_guard
from amp_guard import measure

LOST = {
    "decay": lambda weight, other: weight.mul_(0.999),
    "pull": lambda weight, other: weight.add_(other - weight, alpha=1e-5),
    "lerp": lambda weight, other: weight.lerp_(other, 1e-5),
    "noise": lambda weight, other: weight.data.add_(torch.randn_like(weight), alpha=1e-5),
    "merge": lambda weight, other: weight.data.sub_(other[:, :1] @ other[:1] * 1e-5),
    "merge_in_place": lambda weight, other: weight.addmm_(other[:, :2], other[:2], alpha=1e-5),
    "outer_product": lambda weight, other: weight.addr_(other[0], other[1], alpha=1e-5),
    "quotient": lambda weight, other: weight.addcdiv_(other, other.abs() + 1, value=1e-5),
    "rows": lambda weight, other: weight.index_add_(0, torch.arange(32), other, alpha=1e-5),
    "alias": lambda weight, other: weight.multiply_(0.999),
    "keyword": lambda weight, other: weight.lerp_(end=other, weight=1e-5),
    "plus": lambda weight, other: weight.__iadd__(1e-5),
    "over": lambda weight, other: weight.__itruediv__(1.001),
}
KEPT = {
    "shrink": lambda weight, other: weight.mul_(0.9),
    "prune": lambda weight, other: weight.mul_(other > 0),
    "nothing": lambda weight, other: weight.add_(torch.zeros_like(other)),
    "master": lambda weight, other: weight.copy_(weight.float() * 1.0001),
    "large_merge": lambda weight, other: weight.addmm_(other[:, :2], other[:2], alpha=0.05),
    "clamp_at_the_edge": lambda weight, other: weight.clamp_(max=weight.max().item() * 0.9999),
    "draw": lambda weight, other: weight.normal_(std=0.1),
    "initialise": lambda weight, other: nn.init.uniform_(weight, -0.1, 0.1),
    "assign": lambda weight, other: weight.__setitem__(slice(None), other * 0.1),
    "out": lambda weight, other: torch.mul(weight, 0.9, out=weight),
    "foreach": lambda weight, other: torch._foreach_mul_([weight], 0.9),
}


def train(write, dtype, block):
    torch.manual_seed(0)
    model, other = nn.Linear(32, 32, dtype=dtype), torch.randn(32, 32, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with block:
        for step in range(12):
            optimizer.zero_grad()
            model(other).square().mean().backward()
            optimizer.step()
            if step >= 9:
                with torch.no_grad():
                    write(model.weight, other)
    return model.weight


def causes(write, dtype):
    guard = amp_guard.check(max_dumps=0)
    assert torch.equal(train(write, dtype, guard), train(write, dtype, contextlib.nullcontext()))
    return [(alert.cause, alert.harmed_names) for alert in guard.alerts]


@pytest.mark.parametrize("name", LOST)
def test_a_lost_write_is_named_in_bfloat16_alone(name):
    assert causes(LOST[name], torch.bfloat16) == [("lost_updates", ["weight"])]
    assert causes(LOST[name], torch.float32) == []


@pytest.mark.parametrize("name", KEPT)
def test_a_write_that_is_kept_gets_no_alert(name):
    assert causes(KEPT[name], torch.bfloat16) == []


@pytest.mark.parametrize("name", ["decay", "merge_in_place"])
def test_a_lost_write_is_named_where_numbers_come_back_late(name):
    with measure.defer_on_cpu():
        assert causes(LOST[name], torch.bfloat16) == [("lost_updates", ["weight"])]


def test_a_lost_write_is_named_in_a_model_that_is_made_under_the_guard():
    with amp_guard.check(max_dumps=0) as guard:
        train(LOST["merge"], torch.bfloat16, contextlib.nullcontext())
    assert [alert.cause for alert in guard.alerts] == ["lost_updates"]
