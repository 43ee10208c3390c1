"""A run diverges slowly, and a watchpoint says so long before the first NaN.

    python examples/early_warning.py

The model learns to embed two views of a sample close together, but its embeddings are not
normalised. So the loss also falls when they merely grow, and they grow until float16 runs out.
"""

import torch
from torch import nn

import amp_guard


class Matcher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.encoder(first) @ self.encoder(second).T


def train(model: Matcher, steps: int = 1000) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = torch.randn(8, 16)
        with torch.autocast("cpu", torch.float16):
            scores = model(batch, batch + 0.1 * torch.randn_like(batch)).float()
        loss = scores.mean() - scores.diagonal().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    model = Matcher()
    # Float16 ends at 65,504, so this leaves a factor of 65.
    watch = amp_guard.Watch("threshold", target="outputs", max_gt=1000, min_lt=-1000)
    guard = amp_guard.check(model, watch=[watch], max_dumps=0)
    try:
        with guard:
            train(model)
    except amp_guard.NumericsError as error:
        warned, failed = guard.hits[0].step, error.incident.step
        print(error.incident.headline)
        print(f"First warning at step {warned}, first NaN at step {failed}.")


if __name__ == "__main__":
    main()
