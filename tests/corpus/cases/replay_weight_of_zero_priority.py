"""A prioritised replay buffer works out its importance weights in NumPy. One transition has a
priority of zero, which is raised to a negative power. The weights reach torch with the batch."""

import numpy as np
import torch
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "input",
    "ops": ["from_numpy", "_to_copy", "mul"],
    "module": None,
    "cause": "bad_input",
}
BAD_STEP = 3


class Replay:
    def __init__(self, rng):
        self.states = rng.normal(size=(24, 4)).astype(np.float32)
        self.returns = rng.normal(size=24).astype(np.float32)
        self.priority = np.ones(24)
        self.priority[13] = 0

    def sample(self, step):
        rows = np.arange(4 * step, 4 * step + 4)
        with np.errstate(all="ignore"):
            weights = (len(self.priority) * self.priority[rows]) ** -0.4  # origin
            weights /= weights.max()
        weights = torch.from_numpy(weights).float()  # origin
        return torch.from_numpy(self.states[rows]), torch.from_numpy(self.returns[rows]), weights

    def update(self, step, errors):
        self.priority[4 * step : 4 * step + 4] = np.abs(errors)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    replay = Replay(np.random.default_rng(0))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for step in range(6):
            states, returns, weights = replay.sample(step)
            errors = model(states).squeeze(1) - returns
            replay.update(step, errors.detach().numpy())
            loss = (weights * errors.square()).mean()  # origin
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
