"""torchao's float8 training, whose tensors have no memory of their own."""

import pytest
import torch
from torch import nn

import amp_guard
from tests.support import assert_same, caught

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.usefixtures("sandbox")


def model_and_data():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16))
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    return model, torch.randn(5, 16, 32)


def train(model, data, loss=torch.square):
    optimizer = torch.optim.AdamW(model.parameters())
    for x in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        loss(y.float()).mean().backward()
        optimizer.step()
    return model.state_dict()


def test_a_healthy_run_is_silent_and_unchanged(depth):
    expected = train(*model_and_data())
    with amp_guard.check(depth=depth) as guard:
        assert_same(train(*model_and_data()), expected)
    assert not guard.incidents


def test_a_bad_batch_is_named_and_skipped(depth):
    model, data = model_and_data()
    expected = train(model, data[[0, 1, 2, 4]])
    model, data = model_and_data()
    data[3, 2, 2] = torch.inf
    with amp_guard.check(depth=depth, skip_bad_steps=1) as guard:
        assert_same(train(model, data), expected)
    assert [(i.step, i.phase) for i in guard.incidents] == [(3, "input")]


def test_a_backward_fault_is_named_through_the_float8_layers(depth):
    with caught(depth=depth) as info:
        train(*model_and_data(), loss=lambda y: (y * 0).sqrt())
    assert (info.value.incident.phase, info.value.incident.op) == ("backward", "sqrt")


def test_a_finite_bad_batch_is_skipped_under_an_optimizer_with_quantized_state():
    torch.manual_seed(0)
    model, data = nn.Linear(64, 64), torch.randn(30, 16, 64)
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit(model.parameters())
    data[25, 3] *= 1e4
    with torch.compiler.set_stance("force_eager"), amp_guard.check(recover=1, max_dumps=0) as guard:
        for x in data:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert [(i.step, i.cause, i.remedy) for i in guard.incidents] == [(25, "bad_input", "skip")]
