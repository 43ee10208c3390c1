"""A matrix-preconditioned optimizer refreshes its inverse root every fourth step. The statistics
have low rank, rounding makes some eigenvalues negative, and they are floored at zero."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "optimizer",
    "ops": ["rsqrt"],
    "module": None,
    "cause": "divide_by_zero",
}
BAD_STEP = 3
PHASE_WITHOUT_TRACING = "optimizer"


class Whitened(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, width = self.state[weight], weight.shape[1]
                if not state:
                    state.update(seen=0, gram=torch.zeros(width, width), root=torch.eye(width))
                state["seen"] += 1
                state["gram"].addmm_(weight.grad.T, weight.grad)
                if state["seen"] % 4 == 0:
                    values, basis = torch.linalg.eigh(state["gram"])
                    stretch = values.clamp(min=0).rsqrt()  # origin
                    state["root"] = basis @ torch.diag(stretch) @ basis.T
                weight.sub_(weight.grad @ state["root"], alpha=group["lr"])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    batches = [(torch.randn(4, 24), torch.randn(4, 4)) for _ in range(6)]
    optimizer = Whitened(model.parameters(), lr=0.01)

    def train():
        losses = []
        for x, y in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
