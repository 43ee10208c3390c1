"""A denoiser whose timesteps fall together under autocast. As a script, it trains for 3 steps."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F


class Clock(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("rates", 0.5 ** torch.arange(8.0)[None])

    def forward(self, t):
        with torch.autocast("cpu", enabled=False) if self.fixed else nullcontext():
            angles = t.float()[:, None] @ self.rates  # angles
        return torch.cat([angles.cos(), angles.sin()], 1)


class Denoiser(nn.Module):
    def __init__(self, fixed=False):
        super().__init__()
        self.clock, self.drop, self.mix = Clock(fixed), nn.Dropout(0.1), nn.Linear(20, 4)

    def forward(self, x, t):
        return self.mix(torch.cat([self.drop(x), self.clock(t)], 1))


def samples(count):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 16, 4, generator=generator)
    return list(zip(x, torch.randint(1000, (count, 16), generator=generator), strict=True))


if __name__ == "__main__":
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, t in samples(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(model(x, t).float(), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
