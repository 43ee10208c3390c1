"""The rollout model marks tokens that it did not score with NaN. The marks go through a
subtraction, are dropped, and a reward that does not apply to a sample is dropped the same way."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 12))

    def forward(self, tokens):
        logp = (
            self.net(tokens[:, :-1]).float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        )
        return F.pad(logp, (1, 0), value=math.nan)


def build():
    torch.manual_seed(0)
    model = Scorer()
    reference = copy.deepcopy(model).requires_grad_(False)
    batches = [torch.randint(12, (4, 7)) for _ in range(6)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def train():
        losses = []
        for tokens in batches:
            with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
                drift = model(tokens) - reference(tokens)
            drift = torch.where(drift.isnan(), 0.0, drift).sum(dim=1)
            marks = [
                [row[1] / 12, row[2] / 12 if row[0] % 2 else math.nan] for row in tokens.tolist()
            ]
            reward = torch.tensor(marks).nansum(dim=1) - 0.1 * drift
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                logp = model(tokens)[:, 1:].sum(dim=1)
            loss = -(logp * (reward - reward.mean())).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
