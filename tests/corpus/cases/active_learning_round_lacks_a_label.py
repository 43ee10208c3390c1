"""Each round of active learning balances its labels anew and builds a new criterion. In the second
round one label has no positive example, so the criterion is born with an infinite weight."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "divide_by_zero",
}
BAD_STEP = 3


def balanced_criterion(labels):
    positives = labels.sum(dim=0)
    weight = (len(labels) - positives) / positives  # origin
    return nn.BCEWithLogitsLoss(pos_weight=weight)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    rounds = [
        (torch.randn(12, 8), F.one_hot(torch.arange(12) % seen, 3).float()) for seen in (3, 2)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for texts, labels in rounds:
            criterion = balanced_criterion(labels)
            for x, y in zip(texts.split(4), labels.split(4), strict=True):
                loss = criterion(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return losses

    return model, train
