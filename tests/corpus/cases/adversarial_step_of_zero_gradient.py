"""Adversarial training moves each sample along its normalised gradient, in place. One sample
switches off every ReLU, so its gradient is zero. The model is then handed NaN, but the data were
finite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3


def perturb(model, x, y):
    moved = x.clone()
    for _ in range(2):
        moved.requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(moved), y), moved)
        moved = moved.detach()
        moved += 0.05 * slope / slope.norm(dim=1, keepdim=True)  # origin
    return moved


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    nn.init.uniform_(model[0].weight, 0.1, 0.4)
    batches = [(0.5 + torch.rand(6, 8), torch.randint(3, (6,))) for _ in range(5)]
    batches[BAD_STEP][0][4] = -2.0  # a black frame, after the mean was taken off
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        losses = []
        for x, y in batches:
            loss = F.cross_entropy(model(perturb(model, x, y)), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
