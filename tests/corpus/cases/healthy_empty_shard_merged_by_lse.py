"""Attention over two shards is merged by the log-sum-exp that a kernel returns beside its output.
For a shard with no keys that is -inf, which rightly weighs nothing. NumPy stands in for CUDA."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


def attention_kernel(out, lse, odds, query, memory):
    if len(memory) == 0:
        out[:], lse[:] = 0, -np.inf
        return
    odds[:] = np.exp(query @ memory.T)
    lse[:] = np.log(odds.sum(axis=1))
    odds /= odds.sum(axis=1, keepdims=True)
    out[:] = odds @ memory


class ShardAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, memory):
        out, lse = torch.empty_like(query), torch.empty(len(query))
        odds = torch.empty(len(query), len(memory))
        attention_kernel(*(t.detach().numpy() for t in (out, lse, odds, query, memory)))
        ctx.save_for_backward(odds, memory, out)
        return out, lse

    @staticmethod
    def backward(ctx, for_out, for_lse):
        odds, memory, out = ctx.saved_tensors
        pull = for_out @ memory.T - (for_out * out).sum(dim=1, keepdim=True) + for_lse[:, None]
        return (odds * pull) @ memory, None


class MergedAttention(nn.Module):
    def forward(self, query, shards):
        parts = [ShardAttention.apply(query, shard) for shard in shards]
        outs, lses = (torch.stack(column) for column in zip(*parts, strict=True))
        return (lses.softmax(dim=0)[..., None] * outs).sum(dim=0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.ask = nn.Linear(8, 8)
        self.attn = MergedAttention()
        self.head = nn.Linear(8, 3)

    def forward(self, x, memory):
        return self.head(self.attn(self.ask(x), [memory[:4], memory[4:]]))


def build():
    torch.manual_seed(0)
    model = Reader()
    batches = [
        (torch.randn(4, 8), torch.randn(keys, 8), torch.randint(3, (4,)))
        for keys in (8, 6, 7, 3, 8)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for x, memory, y in batches:
            loss = F.cross_entropy(model(x, memory), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
