"""Small models and loops that the tests share."""

import contextlib
import inspect
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_guard


class Root(nn.Module):
    """Its gradient is not finite where an input row is all zeros."""

    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt() * x  # pole


class Net(nn.Module):
    """`FORWARD` and `BACKWARD` batches make it fail in that phase."""

    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(4, 8, bias=False)
        self.root = Root()
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.drop = nn.Dropout(dropout)
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        gain = (x[:, :1] + 10).log()  # log
        return self.last(self.drop(self.norm(self.root(self.first(x)) * gain)))


FORWARD, BACKWARD = -10.0, 0.0


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def batches(count=6, bad=None, seed=1):
    """`bad` maps a batch's index to FORWARD or BACKWARD."""
    generator = torch.Generator().manual_seed(seed)
    made = [
        (torch.randn(8, 4, generator=generator), torch.randn(8, 2, generator=generator))
        for _ in range(count)
    ]
    for index, value in (bad or {}).items():
        made[index][0][0] = value
    return made


def train(model, data, optimizer=None, scaler=None, dtype=None, accumulate=1, clip=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    losses = []
    for number, (x, y) in enumerate(data, 1):
        with torch.autocast(x.device.type, dtype=dtype, enabled=dtype is not None):
            loss = F.mse_loss(model(x), y) / accumulate
        scaler.scale(loss).backward()
        if number % accumulate == 0:
            if clip is not None:
                scaler.unscale_(optimizer)
                clip(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def caught(*args, **options):
    """A guard that must raise. Afterwards, `.value.incident` says what it found."""
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(*args, **options):
        yield info


def line_of(incident):
    """The comment that ends the blamed line."""
    return linecache.getline(incident.file, incident.line).rpartition("# ")[2].strip()


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)


def torch_state():
    """All that a guard patches or pushes."""
    hooks = inspect.getmodule(torch.optim.Optimizer)
    return (
        nn.Module.__call__,
        nn.Module.zero_grad,
        torch.optim.Optimizer.zero_grad,
        torch.autograd.backward,
        torch.amp.GradScaler.step,
        torch.amp.GradScaler.scale,
        torch.amp.GradScaler.unscale_,
        torch.utils.data.dataloader._BaseDataLoaderIter.__next__,
        dict(hooks._global_optimizer_pre_hooks),
        dict(hooks._global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
    )
