"""The audit leaves everything as it was, copes with wrappers, and refuses bad input."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_guard import audit, check, keep_float32
from tests.audit.models import WIDTH, Attention, batch, loss_of, stack


class Restless(nn.Module):
    """Changes all that a forward pass can change."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, WIDTH, max_norm=1.0)
        self.body = stack(nn.BatchNorm1d(WIDTH), nn.Dropout(), Attention(500.0))
        self.calls, self.history = 0, []

    def forward(self, x, y):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        return self.body(x + self.embed(y) * self.history[-1])


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(3), random.seed(3), np.random.seed(3)


@pytest.mark.parametrize("raises", [False, True])
def test_it_leaves_everything_as_it_was(raises):
    model, (x, y) = Restless(), batch()
    x.requires_grad_()
    optimizer = torch.optim.AdamW(model.body.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model.body(x.detach()).sum().backward()
    optimizer.step()
    scheduler.step()
    gradients = [(w.grad, None if w.grad is None else w.grad.clone()) for w in model.parameters()]
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    def loss_fn(target):
        loss = F.cross_entropy(model(x, target), target)
        if raises and torch.is_autocast_enabled("cpu"):
            raise KeyboardInterrupt
        return loss

    loader = torch.utils.data.DataLoader(y, batch_size=len(y), shuffle=True)
    seed()
    expected = draws()
    seed()
    if raises:
        with pytest.raises(KeyboardInterrupt):
            audit(model, loss_fn, batches=loader, optimizer=optimizer)
    else:
        assert audit(model, loss_fn, batches=loader, optimizer=optimizer).keep_float32 == ["body.3"]

    assert draws() == expected
    after = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    for weight, (gradient, values) in zip(model.parameters(), gradients, strict=True):
        assert weight.grad is gradient and (values is None or torch.equal(gradient, values))
    assert (model.calls, model.history, x.grad) == (0, [], None)
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    "around", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_modes_do_not_change_the_result(around):
    model = stack(Attention(500.0))
    loss_fn = loss_of(model)
    expected = audit(model, loss_fn).to_dict()
    with around():
        assert audit(model, loss_fn).to_dict() == expected


def test_a_model_that_is_already_fixed_needs_nothing_more_and_stays_fixed():
    model = stack(Attention(500.0))
    keep_float32(model, "1")
    assert audit(model, loss_of(model)).keep_float32 == []
    assert "forward" in vars(model[1])


@pytest.mark.parametrize("depth", ["step", "op"])
def test_a_guard_around_it_ignores_its_overflows(depth):
    model = stack(Attention(500.0))
    with check(model, depth=depth, max_dumps=0) as guard:
        assert audit(model, loss_of(model)).keep_float32 == ["1"]
    assert not guard.incidents


def test_a_frozen_model_is_audited_forward_only():
    model = stack(Attention(500.0)).requires_grad_(False)
    result = audit(model, loss_of(model))
    assert result.keep_float32 == ["1"] and "only the forward pass" in result.notes[0]


def test_narrow_weights_and_inputs_are_compared_with_wide_copies():
    model, (x, y) = stack(nn.BatchNorm1d(WIDTH), Attention(500.0)).half(), batch()
    weights = list(model.parameters())
    result = audit(model, lambda: F.cross_entropy(model(x.half()), y))
    assert result.keep_float32 == ["2"] and "optimizer=" in result.notes[0]
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert model[1].running_mean.dtype == torch.float16


def test_a_compiled_model_under_ddp(process_group):
    graphs = []
    ddp = nn.parallel.DistributedDataParallel(stack(Attention(500.0)))
    model = torch.compile(ddp, backend=lambda graph, _: graphs.append(graph) or graph)
    assert audit(model, loss_of(model)).keep_float32 == ["1"]
    assert not graphs and ddp.require_backward_grad_sync and ddp.require_forward_param_sync
    loss_of(model)().backward()
    assert graphs


def test_bad_input_is_refused_by_name():
    model, (x, _) = stack(), batch()
    good = loss_of(model)
    generator = torch.Generator()

    def own_autocast():
        with torch.autocast("cpu", torch.float16):
            return good()

    def own_backward():
        loss = good()
        loss.backward()
        return loss

    old, one_batch = good(), iter([x])
    foreign = torch.optim.SGD(stack().parameters())
    cases = [
        ("not a NoneType", (None, good), {}),
        ("loss_fn must be a function", (model, good()), {}),
        ("must return a tensor, not a float", (model, lambda: good().item()), {}),
        (r"shape \(16, 4\)", (model, lambda: model(x)), {}),
        ("did not run the model", (model, loss_of(stack())), {}),
        ("turns autocast on itself", (model, own_autocast), {}),
        (
            "runs of loss_fn differ",
            (model, lambda: model(x.normal_(generator=generator)).sum()),
            {},
        ),
        ("torch.float16 or torch.bfloat16", (model, good, torch.float32), {}),
        ("batches is empty", (model, lambda x: good()), {"batches": []}),
        (r"pass `\[batch\]`", (model, lambda x: good()), {"batches": x}),
        ("margin=0.5", (model, good), {"margin": 0.5}),
        ("none of the model's weights", (model, good), {"optimizer": foreign}),
        ("called with no arguments.*'batch'", (model, lambda batch: good()), {}),
        ("called with no arguments.*'input'", (model, nn.MSELoss()), {}),
        ("called with one batch", (model, good), {"batches": [x]}),
        ("more than 256", (model, lambda x: good()), {"batches": itertools.cycle([x])}),
        ("more than 256", (model, lambda x: good()), {"batches": [x] * 300}),
        ("ran out", (model, lambda: model(next(one_batch)).sum()), {}),
        (r'Return its `\["loss"\]`', (model, lambda: {"loss": good()}), {}),
        ("returns an old loss", (model, lambda: old), {}),
        ("calls backward itself", (model, own_backward), {}),
        ("weight has no values yet", (nn.LazyLinear(2), good), {}),
    ]
    for message, args, kwargs in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            audit(*args, **kwargs)
