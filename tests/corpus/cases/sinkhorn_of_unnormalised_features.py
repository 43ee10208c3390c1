"""Cluster targets come from Sinkhorn iterations, in place and under no_grad, on exp(score / 0.05).
The features were never normalised, so one bright batch overflows float32."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["exp"],
    "module": None,
    "cause": "overflow",
}
BAD_STEP = 3


@torch.no_grad()
def sinkhorn(scores):
    plan = torch.exp(scores / 0.05).T  # origin
    plan /= plan.sum()
    for _ in range(3):
        plan /= plan.sum(dim=1, keepdim=True) * plan.shape[0]
        plan /= plan.sum(dim=0, keepdim=True) * plan.shape[1]
    return plan.T * plan.shape[1]


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 6, bias=False))
    batches = [0.3 * torch.randn(2, 8, 8) for _ in range(5)]
    batches[BAD_STEP] *= 300
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def train():
        losses = []
        for views in batches:
            with torch.no_grad():
                model[2].weight.copy_(F.normalize(model[2].weight, dim=1))
            left, right = model(views.flatten(0, 1)).chunk(2)
            loss = F.cross_entropy(left / 0.1, sinkhorn(right))
            loss = loss + F.cross_entropy(right / 0.1, sinkhorn(left))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
