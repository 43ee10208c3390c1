"""A model returns one loss for each utterance. Now and then pruning leaves one with no path, and
its loss is inf. The loop tests for that and sums the others."""

import torch
from torch import nn

EXPECT = {"verdict": "healthy"}


class PrunedScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.joiner = nn.Linear(8, 5)

    def forward(self, frames, kept):
        paths = self.joiner(frames).log_softmax(dim=-1).sum(dim=1)
        return -paths.masked_fill(~kept, -torch.inf).amax(dim=1)


def build():
    torch.manual_seed(0)
    model = PrunedScorer()
    batches = [(torch.randn(4, 6, 8), (torch.arange(5) < 3).repeat(4, 1)) for _ in range(6)]
    batches[3][1][2] = False
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for frames, kept in batches:
            each = model(frames, kept)
            finite = each.isfinite()
            if not finite.all():
                train.refused += 1
                each = each[finite]
            loss = each.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    train.refused = 0
    return model, train
