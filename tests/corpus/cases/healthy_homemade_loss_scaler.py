"""A float16 model with float32 master weights and a loss scaler of the loop's own. The scale starts
far too high, so the first steps overflow, are thrown away, and lower it."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).half()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    batches = [(torch.randn(16, 8).half(), torch.randint(3, (16,))) for _ in range(14)]
    optimizer = torch.optim.Adam(masters, lr=1e-3)

    def train():
        losses, scale = [], 2.0**24
        for x, y in batches:
            model.zero_grad()
            loss = F.cross_entropy(model(x).float(), y)
            (loss * scale).backward()
            losses.append(loss.item())
            if not all(p.grad.isfinite().all() for p in model.parameters()):
                scale /= 2
                continue
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad.float() / scale
            optimizer.step()
            for master, p in zip(masters, model.parameters(), strict=True):
                p.data.copy_(master)
        return losses

    return model, train
