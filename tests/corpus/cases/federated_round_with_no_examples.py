"""A server averages its clients' weights in NumPy, by their counts of examples. After the third
round every client reports zero, and the NaN average is loaded into the model."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "state",
    "ops": ["copy_", "from_numpy"],
    "module": None,
    "cause": "bad_state",
}
BAD_STEP = 3
PHASE_WITHOUT_TRACING = "state"


def aggregate(results):
    total = sum(count for _, count in results)
    sums = {key: sum(sent[key] * count for sent, count in results) for key in results[0][0]}
    with np.errstate(all="ignore"):
        return {key: value / total for key, value in sums.items()}  # origin


def receive(model, arrays):
    model.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})  # origin


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    peer = {key: value.numpy().copy() for key, value in model.state_dict().items()}
    rounds = [(torch.randn(8, 8), torch.randint(3, (8,)), n) for n in (8, 8, 0, 8, 8)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def train():
        losses = []
        for x, y, reported in rounds:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            mine = {key: value.numpy() for key, value in model.state_dict().items()}
            receive(model, aggregate([(mine, reported), (peer, reported)]))
        return losses

    return model, train
