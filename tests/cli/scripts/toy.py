"""A model whose `gate` overflows float16 on a loud batch."""

import torch
from torch import nn

STEPS, LOUD_STEP = 4, 2


class Gate(nn.Module):
    def forward(self, x):
        return x.exp()


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("project", nn.Linear(4, 4))
    model.add_module("gate", Gate())
    return model


def make_batches(loud):
    batches = torch.randn(STEPS, 8, 4, generator=torch.Generator().manual_seed(1))
    if loud:
        batches[LOUD_STEP] *= 20
    return list(batches)


def train(model, loud):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for batch in make_batches(loud):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(batch).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
