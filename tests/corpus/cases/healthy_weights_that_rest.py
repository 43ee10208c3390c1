"""Weights that rightly stand still for a long time: an adapter that starts at zero under a learning
rate of zero, a group that is frozen by its rate, an expert that is never chosen, and a bias that a
softmax ignores."""

import torch
from torch import nn

EXPECT = {"verdict": "healthy"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 3) for _ in range(2))
        self.shift = nn.Parameter(torch.zeros(()))
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        h = self.base(x) + self.up(self.down(x))
        return self.experts[0](h) + 0 * self.experts[1](h) + self.shift


def build():
    torch.manual_seed(0)
    model = Net()
    x = torch.randn(64, 8)
    rest = [p for name, p in model.named_parameters() if not name.startswith("base")]
    optimizer = torch.optim.AdamW(
        [{"params": rest}, {"params": model.base.parameters(), "lr": 0.0}], lr=0.01
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, max(0, step - 40) / 40)
    )

    def train():
        losses = []
        for _ in range(200):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return losses

    return model, train
