"""A critic fades in a residual branch that starts at zero, as is usual, and is wrapped in spectral
norm like the rest. On its first call torch's own hook divides that weight by its norm."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": "branch",
    "cause": "invalid",
}
BAD_STEP = 3


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.utils.spectral_norm(nn.Linear(8, 8))
        branch = nn.Linear(8, 8)
        nn.init.zeros_(branch.weight)
        self.branch = nn.utils.spectral_norm(branch)
        self.head = nn.utils.spectral_norm(nn.Linear(8, 1))

    def forward(self, x, fade):
        h = F.leaky_relu(self.stem(x), 0.2)
        if fade > 0:
            h = h + fade * self.branch(h)  # origin
        return self.head(h)


def build():
    torch.manual_seed(0)
    model = Critic()
    batches = [(1 + torch.randn(8, 8), torch.randn(8, 8)) for _ in range(5)]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.0, 0.9))

    def train():
        losses = []
        for step, (real, fake) in enumerate(batches):
            fade = max(0, step - 2) / 10
            loss = F.softplus(-model(real, fade)).mean() + F.softplus(model(fake, fade)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
