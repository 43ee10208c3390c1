"""A kernel packs ragged histories and cuts them to a fixed length. Its backward fills a buffer from
torch.empty, and never writes the rows that were cut off. NumPy stands in for the kernel, and for
the leftover memory."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "backward",
    "ops": ["PackSegments", "PackSegmentsBackward"],
    "module": "pack",
    "cause": "invalid",
}
BAD_STEP = 3
LONGEST = 4


def unpack_kernel(out, packed, lengths):
    out[:] = np.nan  # what the allocator happened to hand over
    for row, (start, length) in enumerate(zip(lengths.cumsum() - lengths, lengths, strict=True)):
        kept = min(length, LONGEST)
        out[start : start + kept] = packed[row, :kept]


class PackSegments(torch.autograd.Function):
    @staticmethod
    def forward(ctx, events, lengths):
        ctx.lengths, ctx.shape = lengths.numpy(), events.shape
        packed = torch.zeros(len(lengths), LONGEST, events.shape[1])
        for row, part in enumerate(np.split(events.detach().numpy(), ctx.lengths.cumsum()[:-1])):
            packed.numpy()[row, : len(part)] = part[:LONGEST]
        return packed

    @staticmethod
    def backward(ctx, upstream):
        out = torch.empty(ctx.shape)  # origin
        unpack_kernel(out.numpy(), upstream.numpy(), ctx.lengths)  # origin
        return out, None


class Pack(nn.Module):
    def forward(self, events, lengths):
        return PackSegments.apply(events, lengths)  # origin


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 8)
        self.pack = Pack()
        self.head = nn.Linear(8 * LONGEST, 1)

    def forward(self, events, lengths):
        return self.head(self.pack(self.embed(events).tanh(), lengths).flatten(1))


def build():
    torch.manual_seed(0)
    model = Ranker()
    histories = [[2, 4, 3], [1, 3, 3], [4, 4, 2], [3, 6, 2], [2, 2, 4]]
    batches = [(torch.randn(sum(n), 6), torch.tensor(n), torch.rand(3, 1)) for n in histories]
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01)

    def train():
        losses = []
        for events, lengths, clicks in batches:
            loss = F.binary_cross_entropy_with_logits(model(events, lengths), clicks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
