"""The learning rate is itself learnt, from the cosine between this gradient and the last. One batch
already meets its margin, so its gradient is zero and the cosine, taken by .item(), is 0 / 0."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "optimizer",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3
PREVENTABLE = True


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    batches = [(torch.randn(8, 8), margin) for margin in (5.0, 5.0, 5.0, -9.0, 5.0)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def train():
        losses, last = [], None
        for x, margin in batches:
            optimizer.zero_grad()
            loss = F.relu(margin - model(x)).mean()
            loss.backward()
            slope = torch.cat([p.grad.flatten() for p in model.parameters()])
            if last is not None:
                cosine = slope @ last / (slope.norm() * last.norm())  # origin
                for group in optimizer.param_groups:
                    group["lr"] *= 1 + 0.1 * cosine.item()
            last = slope
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
