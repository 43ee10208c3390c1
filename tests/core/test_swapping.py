"""`Module.to` swaps the tensors of an FSDP2 model, and refuses one that has a weak reference."""

import contextlib
import gc
import math

import pytest
import torch
from torch import nn

import amp_guard
from amp_guard import measure

OPTIONS = [
    {},
    {"depth": "module"},
    {"depth": "op"},
    {"spikes": True},
    {"recover": 2},
    {"skip_bad_steps": 1},
    {"audit_steps": [3]},
    {"log_layers": True},
    {"record": "record"},
]


@pytest.fixture(autouse=True)
def swapping_with_no_collection():
    torch.__future__.set_swap_module_params_on_conversion(True)
    gc.disable()
    yield
    gc.enable()
    torch.__future__.set_swap_module_params_on_conversion(False)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


@pytest.mark.parametrize("path", [contextlib.nullcontext, measure.defer_on_cpu])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_model_can_be_converted_in_the_guard_and_after_it(options, path):
    torch.manual_seed(0)
    model, average = network(), network().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    drops = "recover" in options or "skip_bad_steps" in options
    guard = amp_guard.check(max_dumps=0, **options)

    def train():
        for step in range(12):
            x = torch.randn(8, 4) * (math.nan if drops and step == 10 else 1)
            penalty = sum(weight.square().sum() for weight in model.parameters())
            (model(x).square().mean() + 1e-3 * penalty).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(weight, 0.1)

    with path(), guard:
        average.load_state_dict(model.state_dict())
        train()
        model.float()
        train()

    assert len(guard.incidents) == 2 * drops
    for each in model, average:
        each.load_state_dict(network().state_dict())
        assert {weight.dtype for weight in each.double().parameters()} == {torch.float64}
