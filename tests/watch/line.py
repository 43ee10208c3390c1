"""A model whose gradients can be worked out on paper, and its training loop."""

import torch
from torch import nn


class Line(nn.Module):
    """The output is `w * x`, so as a loss its gradient is `x`. `w` starts at 1."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.fc.weight)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen += 1
        return self.fc(x)


def train(model, inputs, scaler=None, unscale=False, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64)
    for x in inputs:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
            loss = model(torch.tensor([[float(x)]])).float().sum()
        (scaler.scale(loss) if scaler else loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
