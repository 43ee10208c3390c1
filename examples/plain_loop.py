"""A plain loop that survives one corrupt batch, and says where the NaN came in."""

import torch
import torch.nn.functional as F
from torch import nn

import amp_guard


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu")
    batches = torch.randn(60, 16, 8)
    batches[30, 5, 2] = torch.nan

    with amp_guard.check(skip_bad_steps=3) as guard:
        for x in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    print(f"final loss {loss.item():.3f}, {guard.metrics()}")


if __name__ == "__main__":
    main()
