"""A noise schedule ends with no signal at all. The table of loss weights is made once, before the
loop, and its last entry is 0 / 0. Nothing happens until that timestep is drawn."""

import torch
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 16), nn.SiLU(), nn.Linear(16, 8))
    batches = [(torch.randn(4, 8), torch.randn(4, 8), torch.randint(49, (4,))) for _ in range(6)]
    batches[BAD_STEP][2][1] = 49
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        signal = torch.linspace(0.999, 0, 50)
        snr = signal / (1 - signal)
        weights = snr.clamp(max=5) / snr  # origin
        losses = []
        for clean, noise, t in batches:
            optimizer.zero_grad()
            share = signal[t, None]
            noisy = share.sqrt() * clean + (1 - share).sqrt() * noise
            with torch.autocast("cpu", dtype=torch.bfloat16):
                guess = model(torch.cat([noisy, share], dim=1))
            loss = (weights[t] * (guess.float() - noise).square().mean(dim=1)).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
