"""A scripted normalisation layer keeps a running variance, and also takes each instance's variance
over time. A batch of one-frame clips makes that an unbiased variance of a single number."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["var"],
    "module": "norm",
    "cause": "invalid",
}
BAD_STEP = 3


class EvolvedNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1))
        self.register_buffer("running_var", torch.ones(channels, 1))

    def forward(self, x):
        own = x.var(dim=2, keepdim=True)  # origin
        self.running_var.mul_(0.9).add_(0.1 * own.detach().mean(dim=0))
        return self.gain * x / (own + self.running_var.clone()).sqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 3, padding=1)
        self.norm = torch.jit.script(EvolvedNorm(4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        h = self.conv(x)
        h = self.norm(h)  # origin
        return self.head(h.mean(dim=2))


def build():
    torch.manual_seed(0)
    model = Net()
    batches = [(torch.randn(4, 2, n), torch.randint(3, (4,))) for n in (8, 6, 7, 1, 8)]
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
