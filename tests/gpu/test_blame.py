"""Blame through a device's own kernels and copies, and its dumps on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu

import amp_guard
from amp_guard.evidence.dump import load_dump
from amp_guard.evidence.dump_replay import replay
from tests.support import caught, line_of

DEVICE, HALF = "cuda", torch.float16
pytestmark = pytest.mark.usefixtures("sandbox")


class Lambda(nn.Module):
    def __init__(self, weight, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(weight.to(DEVICE)), function

    def forward(self):
        return self.function(self.weight)


def step(model):
    model().backward()
    torch.optim.SGD(model.parameters(), lr=0.0).step()


def incident_of(weight, function, **options):
    with caught(**options) as error:
        step(Lambda(weight, function))
    return error.value.incident


def finite_in(incident):
    trials = replay(load_dump(incident.dump)).trials
    assert [trial.error for trial in trials] == [None] * len(trials)
    return [trial.dtype for trial in trials if trial.finite]


def offloaded(h):
    with save_on_cpu(pin_memory=True):
        grown = (h * 1).exp()  # exp
        return torch.where(h > 0, h, grown - 1).mean()


def there_and_back(values, dtype=torch.float32):
    host = torch.zeros(values.shape, dtype=dtype, pin_memory=True)
    host.copy_(values.detach(), non_blocking=True)  # copy
    return host.to(DEVICE, torch.float32, non_blocking=True)


def through_a_buffer(h):
    grown = h.exp()  # exp
    return (h * there_and_back(grown)).sum()


def through_to(h):
    grown = h.detach().exp()  # exp
    return (h * grown.to("cpu", non_blocking=True).to(DEVICE, non_blocking=True)).sum()


@pytest.mark.parametrize("function", [offloaded, through_a_buffer, through_to])
def test_a_copy_that_does_not_wait_passes_the_origin_on(function, depth):
    incident = incident_of(torch.tensor([-1.0, 300.0]), function, depth=depth, max_dumps=0)
    assert (incident.op, incident.cause, line_of(incident)) == ("exp", "overflow", "exp")


def test_a_copy_that_does_not_wait_is_blamed_for_its_own_overflow(depth):
    def function(h):
        return (h * there_and_back(h, HALF)).sum()

    incident = incident_of(torch.tensor([1.0, 1e5]), function, depth=depth, max_dumps=0)
    assert (incident.op, incident.cause, line_of(incident)) == ("copy_", "overflow", "copy")


def test_healthy_offloading_passes_strict():
    with amp_guard.check(strict=True) as guard:
        step(Lambda(torch.tensor([-1.0, 3.0]), offloaded))
    assert guard.incidents == []


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_backward_of_fused_attention_is_redone_in_float32(has_mask, depth):
    def function(v):
        # All 16 queries attend to the first key, whose value then gets 16 gradients of 30,000.
        q = torch.ones_like(v, dtype=HALF)
        k = q * (torch.arange(16, device=DEVICE) == 0)[:, None] * 8
        mask = q.new_zeros(16, 16) if has_mask else None
        return F.scaled_dot_product_attention(q, k, v.half(), mask).float().sum() * 30_000

    incident = incident_of(torch.zeros(1, 1, 16, 8), function, depth=depth)
    assert (incident.cause, incident.phase) == ("overflow", "backward")
    assert "attention_backward" in incident.call.overload
    assert incident.true_peak == pytest.approx(16 * 30_000, rel=0.01)
    assert finite_in(incident) == ["bfloat16", "float32", "float64"]


def test_the_forward_of_fused_attention_is_redone_in_float32():
    def function(v):
        # Each query has two keys, and its result doubles where dropout keeps both.
        q = v.new_ones(1, 1, 64, 8, dtype=HALF)
        mixed = F.scaled_dot_product_attention(q, q[:, :, :2] * 0, v.half(), dropout_p=0.5)
        return mixed.float().sum()

    torch.manual_seed(0)
    incident = incident_of(torch.full((1, 1, 2, 8), 60_000.0), function)
    assert (incident.cause, incident.true_peak) == ("overflow", pytest.approx(120_000))
    assert finite_in(incident) == ["bfloat16", "float32", "float64"]


def test_a_dump_of_softmax_backward_from_float32_to_float16_replays():
    def function(h):
        with torch.autocast(DEVICE, HALF):
            return 1e7 * F.log_softmax(h.half(), -1)[:, 0].sum()

    incident = incident_of(torch.zeros(4, 16), function)
    assert finite_in(incident) == ["bfloat16", "float32", "float64"]


@pytest.mark.card("cuDNN and the fused cells")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(8, 8),
        lambda: nn.GRU(8, 8),
        lambda: nn.LSTMCell(8, 8),
        lambda: nn.GRUCell(8, 8),
        lambda: nn.RMSNorm(8),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2)),
    ],
)
def test_a_dump_of_a_fused_layers_backward_replays(layer):
    torch.manual_seed(0)
    model, x = layer().to(DEVICE, HALF), torch.rand(512, 8).to(DEVICE, HALF)
    with caught() as error:
        output = model(x)
        loss = (output[0] if isinstance(output, tuple) else output).float().sum() * 30_000
        loss.backward()
        torch.optim.SGD(model.parameters()).step()
    assert error.value.incident.cause == "overflow"
    assert "float32" in finite_in(error.value.incident)
