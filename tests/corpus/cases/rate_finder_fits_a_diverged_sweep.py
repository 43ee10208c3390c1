"""Before its second stage a run tries three learning rates on copies of the weights and fits a
parabola to the losses in NumPy. The largest rate overflows, the fit is NaN, and that becomes the
optimizer's rate. The step's own loss and gradients are fine."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

EXPECT = {
    "verdict": "fault",
    "phase": "optimizer",
    "ops": ["exp", "add_", "_foreach_add_"],
    "module": None,
    "cause": "bad_state",
}
BAD_STEP = 3
PREVENTABLE = True


def count_loss(log_rate, counts):
    return (log_rate.exp() - counts * log_rate).mean()  # origin


@torch.no_grad()
def find_rate(model, x, counts):
    curve = []
    for rate in (1e-6, 1.0, 1e6):
        moved = {name: p - rate * p.grad for name, p in model.named_parameters()}
        curve.append(count_loss(functional_call(model, moved, x), counts).item())
    low, middle, high = np.array(curve)
    with np.errstate(all="ignore"):
        return float(10 ** (3 * (low - high) / (low - 2 * middle + high)))  # origin


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    batches = [(torch.rand(16, 4), 10 + torch.rand(16, 1)) for _ in range(6)]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for step, (x, counts) in enumerate(batches):
            optimizer.zero_grad()
            loss = F.poisson_nll_loss(model(x), counts)
            loss.backward()
            if step == BAD_STEP:
                optimizer.param_groups[0]["lr"] = find_rate(model, x, counts)
            optimizer.step()  # origin
            losses.append(loss.item())
        return losses

    return model, train
