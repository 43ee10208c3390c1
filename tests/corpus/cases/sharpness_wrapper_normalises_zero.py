"""A wrapper round SGD keeps each gradient's direction in a nested dict of its own, and mixes it
into the gradient. One batch has no label for the second head, whose direction is then 0 / 0."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "optimizer",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3
PREVENTABLE = True


class LookAround:
    def __init__(self, base, pull=0.1):
        self.base, self.pull, self.memory = base, pull, {}

    def zero_grad(self):
        self.base.zero_grad()

    @torch.no_grad()
    def step(self):
        for group in self.base.param_groups:
            for p in group["params"]:
                unit = p.grad / p.grad.norm()  # origin
                kept = self.memory.setdefault(p, {"direction": torch.zeros_like(p)})
                kept["direction"].lerp_(unit, 0.5)
                p.grad.add_(kept["direction"], alpha=self.pull)
        self.base.step()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.kind, self.size = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        h = self.trunk(x).tanh()
        return self.kind(h), self.size(h).squeeze(1)


def build():
    torch.manual_seed(0)
    model = TwoHeads()
    batches = [
        (torch.randn(8, 8), torch.randint(3, (8,)), 3 + torch.rand(8), torch.arange(8) < known)
        for known in (4, 6, 3, 0, 5)
    ]
    optimizer = LookAround(torch.optim.SGD(model.parameters(), lr=0.01))

    def train():
        losses = []
        for x, kind, size, known in batches:
            logits, guess = model(x)
            loss = F.cross_entropy(logits, kind) + (known * (guess - size).square()).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
