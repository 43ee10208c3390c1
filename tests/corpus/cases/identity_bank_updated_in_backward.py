"""A bank of identity features, a plain tensor, is refreshed inside a custom backward. At step 3 a
new identity's first feature is all zeros, and its row is rescaled by a length of zero. That step's
loss and gradients are fine; every loss from step 4 on is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "backward",
    "ops": ["div", "div_"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 4
PHASE_WITHOUT_TRACING = "state"


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, people, bank):
        ctx.save_for_backward(features, people)
        ctx.bank = bank
        return features @ bank.T

    @staticmethod
    def backward(ctx, upstream):
        features, people = ctx.saved_tensors
        downstream = upstream @ ctx.bank
        mixed = ctx.bank[people] + features
        ctx.bank[people] = mixed / mixed.norm(dim=1, keepdim=True)  # origin
        return downstream, None, None


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU())
    bank = torch.zeros(10, 16)
    batches = [(torch.randn(4, 8), torch.randperm(9)[:4]) for _ in range(7)]
    batches[3][0][2], batches[3][1][2] = 0, 9  # a blank crop of someone not seen before
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        losses = []
        for crops, people in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                features = model(crops)
            loss = F.cross_entropy(10 * Lookup.apply(features.float(), people, bank), people)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
