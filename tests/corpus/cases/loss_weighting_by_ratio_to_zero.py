"""Two losses are weighted by their ratio to a running mean, which starts anew with each epoch and
is updated in place. The second epoch opens with a hinge term of exactly zero."""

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


class Weighting:
    def __init__(self):
        self.mean, self.seen = torch.zeros(2), 0

    def combine(self, terms):
        now = torch.tensor([term.item() for term in terms])
        ratio = now / (self.mean if self.seen else now)  # origin
        self.seen += 1
        self.mean += (now - self.mean) / self.seen
        shares = ratio / ratio.sum()
        return sum(share * term for share, term in zip(shares, terms, strict=True))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    epochs = [
        [(torch.randn(8, 8), torch.randn(8, 1), floor) for _ in range(3)] for floor in (5.0, -9.0)
    ]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    weighting = Weighting()

    def train():
        losses = []
        for batches in epochs:
            weighting.seen = 0
            for x, y, floor in batches:
                depth = model(x)
                loss = weighting.combine([F.mse_loss(depth, y), F.relu(floor - depth).mean()])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return losses

    return model, train
