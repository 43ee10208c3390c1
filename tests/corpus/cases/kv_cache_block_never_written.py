"""A streaming model attends to its cache in whole blocks and masks the unused slots by adding -inf.
The cache came from torch.empty, and its second block, first read at step 3, holds a leftover NaN,
which build() plants. The batch is sound."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "state",
    "ops": ["slice", "clone", "_to_copy", "mm", "matmul"],
    "module": "attn",
    "cause": "bad_state",
}
BAD_STEP = 3
BLOCK = 6


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, cache, used):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        end = used + len(x)
        cache["keys"][used:end], cache["values"][used:end] = k.detach(), v.detach()
        span = -(-end // BLOCK) * BLOCK
        bias = torch.zeros(span)
        bias[end:] = -torch.inf
        scores = q @ cache["keys"][:span].T + bias  # origin
        return scores.softmax(dim=-1) @ cache["values"][:span] + v


class Streamer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = CachedAttention()
        self.head = nn.Linear(8, 4)

    def forward(self, x, cache, used):
        return self.head(self.attn(x, cache, used))


def build():
    torch.manual_seed(0)
    model = Streamer()
    cache = {"keys": torch.zeros(2 * BLOCK, 8), "values": torch.zeros(2 * BLOCK, 8)}
    cache["keys"][-1, 2] = torch.nan
    chunks = [(torch.randn(2, 8), torch.randint(4, (2,))) for _ in range(5)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for step, (x, y) in enumerate(chunks):
            loss = F.cross_entropy(model(x, cache, 2 * step), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
