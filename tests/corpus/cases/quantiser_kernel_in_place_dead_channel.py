"""A fake-quantisation kernel rescales each channel by its peak and writes over its input. On one
batch a ReLU channel never fires, so the kernel makes 0 * inf. NumPy stands in for CUDA."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["FakeQuantise"],
    "module": "quantise",
    "cause": "invalid",
}
BAD_STEP = 3


@np.errstate(all="ignore")
def quantise_kernel(x):
    scale = 448 / np.abs(x).max(axis=0)
    x[:] = np.rint(x * scale) / scale


class FakeQuantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        quantise_kernel(x.detach().numpy())  # origin
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, upstream):
        return upstream


class Quantiser(nn.Module):
    def forward(self, x):
        return FakeQuantise.apply(x)  # origin


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.quantise = Quantiser()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        h = (x + 0.1 * self.proj(x)).clamp(min=0)
        return self.head(self.quantise(h))


def build():
    torch.manual_seed(0)
    model = Net()
    batches = [(1 + torch.rand(8, 4), torch.randint(3, (8,))) for _ in range(5)]
    batches[BAD_STEP][0][:, 2] *= -1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        losses = []
        for x, y in batches:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
