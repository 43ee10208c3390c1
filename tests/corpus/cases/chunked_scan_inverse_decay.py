"""A gated linear recurrence is computed for a whole chunk by dividing out the running decay and
multiplying it back. When the gates forget hard, the inverse decay passes float32's range."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["exp"],
    "module": "scan",
    "cause": "overflow",
}
BAD_STEP = 3


class ChunkScan(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8)

    def forward(self, x):
        kept = -F.softplus(self.gate(x).float()).cumsum(dim=1)
        undo = torch.exp(-kept)  # origin
        return kept.exp() * (undo * x.float()).cumsum(dim=1)


def build():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Linear(4, 8))
    model.add_module("scan", ChunkScan())
    model.add_module("head", nn.Linear(8, 4))
    batches = [torch.randn(2, 32, 4) for _ in range(6)]
    batches[BAD_STEP] *= 40
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for x in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
