"""A world model centres its targets by a moving average of past observations. At step 2 a range
sensor reports inf, which the loss clamps away but the average takes in. Step 3's batch is sound."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "state",
    "ops": ["lerp_", "mean", "sub"],
    "module": None,
    "cause": "bad_state",
}
BAD_STEP = 3
PHASE_WITHOUT_TRACING = "state"


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 4))
    batches = [(torch.rand(4, 4), torch.rand(4, 4)) for _ in range(6)]
    batches[2][1][1, 3] = torch.inf
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        losses, centre = [], torch.zeros(4)
        for now, later in batches:
            loss = F.mse_loss(model(now), later.clamp(max=10) - centre)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            centre.lerp_(later.mean(dim=0), 0.1)  # origin
        return losses

    return model, train
