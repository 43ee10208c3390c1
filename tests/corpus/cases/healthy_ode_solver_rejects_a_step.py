"""A learnt tank drains as the square root of its level. The solver's first trial step overshoots
to a negative level, where the model returns NaN. It rejects that step and tries a shorter one."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


class Drain(nn.Module):
    def __init__(self):
        super().__init__()
        self.opening = nn.Linear(1, 1)
        nn.init.constant_(self.opening.weight, 0.1)
        nn.init.constant_(self.opening.bias, 1.0)

    def forward(self, level):
        return -self.opening(level) * level.sqrt()


def integrate(field, level, until):
    now, stride = 0.0, until
    while now < until:
        stride = min(stride, until - now)
        first = field(level)
        second = field(level + stride * first)
        if not (stride * (second - first)).abs().max().item() < 1.0:
            stride /= 4
            continue
        level, now = level + stride * (first + second) / 2, now + stride
    return level


def build():
    torch.manual_seed(0)
    model = Drain()
    starts = [4 + torch.rand(4, 1) for _ in range(6)]
    starts[3][2] = 0.6
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for start in starts:
            loss = F.mse_loss(integrate(model, start, 1.0), start / 2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
