"""A frozen decoder feeds a probe from a paged cache whose unused slots hold NaN. The cache goes in
and out of the model on each call, but the kernel reads only the slots in use."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


def decode_kernel(out, query, cache, used):
    for row, length in enumerate(used):
        seen = cache[row, :length]
        odds = np.exp(seen @ query[row] / 8)
        out[row] = odds @ seen / odds.sum()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)

    def forward(self, tokens, cache, used):
        h = self.embed(tokens)
        cache[torch.arange(len(h)), used] = h
        out = torch.empty_like(h)
        decode_kernel(out.numpy(), h.numpy(), cache.numpy(), (used + 1).tolist())
        return out, cache


def build():
    torch.manual_seed(0)
    decoder = Decoder().requires_grad_(False).eval()
    model = nn.Linear(8, 12)
    text = torch.randint(12, (6, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        pool = np.full((3, 8, 8), np.nan, dtype=np.float32)  # as the allocator left it
        losses, cache = [], torch.from_numpy(pool)
        for step in range(5):
            with torch.no_grad():
                hidden, cache = decoder(text[step], cache, torch.full((3,), step))
            loss = F.cross_entropy(model(hidden), text[step + 1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
