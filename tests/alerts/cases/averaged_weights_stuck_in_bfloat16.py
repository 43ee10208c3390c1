"""The averaged copy that will be shipped is stored in bfloat16. Each step should move it a
thousandth of the way to the trained weights, which rounds to nothing."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"module": None}


def build(fixed=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8))
    average = (
        copy.deepcopy(model).requires_grad_(False).to(torch.float32 if fixed else torch.bfloat16)
    )
    x = torch.randn(32, 8)
    y = x @ (model[0].weight.detach() * 2).T
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def loss_fn():
        return F.mse_loss(model(x).float(), y)

    def train():
        losses = []
        for _ in range(600):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = loss_fn()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                    slow.lerp_(fast.to(slow.dtype), 0.001)  # origin
            losses.append(loss.item())
        with torch.no_grad():
            train.damage = F.mse_loss(average(x.to(average[0].weight.dtype)).float(), y).item()
        return losses

    return model, train
