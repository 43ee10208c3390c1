"""A matcher, a module that runs under no_grad, prices each query for each box. A box of no width
makes its column infinite. The loop swaps such costs for a large finite one in NumPy and goes on."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


class Matcher(nn.Module):
    @torch.no_grad()
    def forward(self, guesses, boxes):
        stretch = (guesses[:, None] / boxes[None]).log().abs().sum(dim=-1)
        return torch.cdist(guesses, boxes, p=1) + stretch


def assign(costs):
    costs = costs.numpy().copy()
    finite = np.isfinite(costs)
    costs[~finite] = 2 * costs[finite].max()
    chosen = []
    for column in costs.T:
        chosen.append(next(int(row) for row in column.argsort(kind="stable") if row not in chosen))
    return chosen


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2), nn.Sigmoid())
    matcher = Matcher()
    batches = [(torch.randn(5, 8), 0.1 + 0.8 * torch.rand(3, 2)) for _ in range(6)]
    batches[3][1][1, 0] = 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for queries, boxes in batches:
            guesses = model(queries)
            loss = F.l1_loss(guesses[assign(matcher(guesses, boxes))], boxes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
