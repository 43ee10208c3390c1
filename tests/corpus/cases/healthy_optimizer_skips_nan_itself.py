"""A subclass of AdamW looks at the gradients inside step(), and returns at once if any is not
finite. One batch has a distance of zero under a square root."""

import torch
from torch import nn

EXPECT = {"verdict": "healthy"}


class CarefulAdamW(torch.optim.AdamW):
    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        if not all(grad.isfinite().all() for grad in grads):
            return None
        return super().step(closure)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
    batches = [(torch.randn(6, 8), torch.randn(6, 4)) for _ in range(6)]
    batches[3][0][1], batches[3][1][1] = 0, 0
    optimizer = CarefulAdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for x, y in batches:
            loss = (model(x) - y).square().sum(dim=1).sqrt().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
