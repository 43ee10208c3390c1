"""A Gaussian process sees repeated inputs, so its first factorisation fails. It adds more and more
to the diagonal until one succeeds."""

import torch
from torch import nn

EXPECT = {"verdict": "healthy"}


class Process(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_length = nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        kernel = torch.exp(-(((x[:, None] - x) / self.log_length.exp()) ** 2))
        for jitter in 0.0, 1e-9, 1e-3:
            factor, _ = torch.linalg.cholesky_ex(kernel + jitter * torch.eye(len(x)))
            half_logdet = factor.diagonal().log().sum()
            if half_logdet.isfinite():
                break
        return half_logdet + 0.5 * y @ torch.cholesky_solve(y[:, None], factor)[:, 0]


def build():
    model = Process()
    x = torch.linspace(0, 3, 8).repeat(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def train():
        losses = []
        for _ in range(6):
            optimizer.zero_grad()
            loss = model(x, x.sin())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
