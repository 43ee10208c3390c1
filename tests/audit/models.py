"""Tiny models with one planted fault each. A gain of 1 gives the healthy twin."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 16


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class Attention(nn.Module):
    """With a large gain the scores overflow before they are scaled down."""

    def __init__(self, gain=1.0, mask=float("-inf")):
        super().__init__()
        self.qkv, self.gain, self.mask = nn.Linear(WIDTH, 3 * WIDTH), gain, mask

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q * self.gain) @ (k * self.gain).mT / self.gain / self.gain / 4
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return x + scores.masked_fill(future, self.mask).softmax(-1) @ v


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    """Each branch fits float16, and their sum does not."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(linear(), nn.ReLU()) for _ in range(3))
        for branch in self.branches:
            nn.init.constant_(branch[0].bias, 25_000.0)
        self.tail = Apply(lambda x: x / 25_000)

    def forward(self, x):
        return self.tail(sum(branch(x) for branch in self.branches))


def linear(gain=1.0):
    layer = nn.Linear(WIDTH, WIDTH)
    with torch.no_grad():
        layer.weight *= gain
    return layer


def stack(*middle):
    """`middle` starts at the name "1"."""
    return nn.Sequential(linear(), *middle, linear(), nn.GELU(), nn.Linear(WIDTH, 4))


def batch(seed=0, rows=16):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, WIDTH, generator=generator)
    return x, torch.randint(4, (rows,), generator=generator)


def loss_of(model, weight=1.0):
    x, y = batch()
    return lambda: F.cross_entropy(model(x), y) * weight
