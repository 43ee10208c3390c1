"""Validation casts the live averaged model to float16 and back. One running variance is above
65504, so it returns as inf and stays so. The trained model and its loss never show it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"module": None, "name": "running_var"}


def build(fixed=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.5), nn.Linear(8, 3))
    average = copy.deepcopy(model).eval().requires_grad_(False)
    batches = [
        ((9 if fixed else 900) * torch.randn(32, 8), torch.randint(3, (32,))) for _ in range(7)
    ]
    held_out = batches.pop()[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for step, (x, y) in enumerate(batches):
            if step == 3:
                average.half()  # origin
                with torch.no_grad():
                    average(held_out.half())
                average.float()
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            for slow, fast in zip(
                average.state_dict().values(), model.state_dict().values(), strict=True
            ):
                if slow.is_floating_point():
                    slow.mul_(0.5).add_(fast, alpha=0.5)
            losses.append(loss.item())
        return losses

    return model, train
