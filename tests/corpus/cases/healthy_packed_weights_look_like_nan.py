"""An adapter is trained on frozen 4-bit weights that are stored in a bfloat16 parameter, so that
they can be sharded. Some pairs of bytes read as NaN, but they are only ever read as bytes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


def unpack(packed, shape):
    raw, out = packed.view(torch.uint8).numpy(), torch.empty(shape)
    codes = np.stack([raw >> 4, raw & 15], axis=-1).reshape(shape)
    out.numpy()[:] = np.linspace(-0.3, 0.3, 16)[codes]
    return out


class MatMul4Bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        ctx.packed = packed
        return x @ unpack(packed, (16, 16)).T

    @staticmethod
    def backward(ctx, upstream):
        return upstream @ unpack(ctx.packed, (16, 16)), None


class AdaptedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        raw = torch.randint(256, (128,), dtype=torch.uint8)
        raw[10:12] = 255
        self.packed = raw.view(torch.bfloat16)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        return MatMul4Bit.apply(x, self.packed) + self.up(self.down(x))


def build():
    torch.manual_seed(0)
    layers = [AdaptedLinear(), AdaptedLinear()]
    for layer in layers:
        layer.packed = nn.Parameter(layer.packed, requires_grad=False)
    network = nn.Sequential(layers[0], nn.GELU(), layers[1])
    # NaN never equals itself, so only the trained part is handed back for comparison.
    adapters = nn.ModuleList(part for layer in layers for part in (layer.down, layer.up))
    batches = [(torch.randn(8, 16), torch.randint(16, (8,))) for _ in range(5)]
    optimizer = torch.optim.AdamW(adapters.parameters(), lr=1e-3)

    def train():
        losses = []
        for x, y in batches:
            loss = F.cross_entropy(network(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return adapters, train
