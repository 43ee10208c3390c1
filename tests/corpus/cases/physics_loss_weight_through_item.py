"""A physics-informed net rebalances its boundary term by a ratio of gradient sizes, kept as a
Python float. On one step the boundary points already meet their bound, so the divisor is zero."""

import torch
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "divide_by_zero",
}
BAD_STEP = 3


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    batches = [(torch.rand(16, 1), torch.rand(4, 1), 2.0) for _ in range(6)]
    batches[BAD_STEP] = (*batches[BAD_STEP][:2], -2.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        losses, balance = [], 1.0
        for inside, edge, floor in batches:
            optimizer.zero_grad()
            inside = inside.clone().requires_grad_()
            u = model(inside)
            (slope,) = torch.autograd.grad(u.sum(), inside, create_graph=True)
            residual = (slope + u).square().mean()
            boundary = torch.relu(floor - model(edge)).square().mean()
            (pull,) = torch.autograd.grad(residual, model[2].weight, retain_graph=True)
            (push,) = torch.autograd.grad(boundary, model[2].weight, retain_graph=True)
            wanted = (pull.abs().max() / push.abs().mean()).item()  # origin
            balance = 0.9 * balance + 0.1 * wanted
            loss = residual + balance * boundary
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
