"""PPO standardises the advantages of each minibatch. A rollout of 13 in minibatches of 4 leaves a
last one of a single step, whose standard deviation is NaN."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["std"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)

    def train():
        rng, rollout, losses = np.random.default_rng(0), [], []
        for _ in range(13):
            state = rng.normal(size=4).astype(np.float32)
            with torch.no_grad():
                policy = Categorical(logits=model(torch.as_tensor(state)))
                action = policy.sample()
            rollout.append((state, action.item(), policy.log_prob(action).item(), rng.normal()))
        columns = [np.array(column) for column in zip(*rollout, strict=True)]
        for start in range(0, 13, 4):
            states, actions, old, gains = (torch.as_tensor(c[start : start + 4]) for c in columns)
            gains = (gains - gains.mean()) / (gains.std() + 1e-8)  # origin
            ratio = (Categorical(logits=model(states)).log_prob(actions) - old).exp()
            loss = -torch.min(gains * ratio, gains * ratio.clamp(0.8, 1.2)).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
