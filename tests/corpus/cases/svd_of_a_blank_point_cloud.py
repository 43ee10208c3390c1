"""A registration net finds a rotation by SVD. One cloud is all padding, so its singular values are
all zero: the rotation and the loss are finite, but backward divides by their differences."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "backward",
    "ops": ["_linalg_svd", "linalg_svd", "svd"],
    "module": "align",
    "cause": "invalid",
}
BAD_STEP = 3


class Procrustes(nn.Module):
    def forward(self, source, target):
        u, _, vh = torch.linalg.svd(source.mT @ target)  # origin
        return u @ vh


class Registration(nn.Module):
    def __init__(self):
        super().__init__()
        self.weigh = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
        self.align = Procrustes()

    def forward(self, source, target):
        return self.align(self.weigh(source) * source, target)


def build():
    torch.manual_seed(0)
    model = Registration()
    turn = torch.tensor([[0.6, 0.8, 0.0], [-0.8, 0.6, 0.0], [0.0, 0.0, 1.0]])
    clouds = [torch.randn(3, 32, 3) * torch.tensor([4.0, 2.0, 1.0]) for _ in range(4)]
    batches = [(cloud, cloud @ turn + 0.3 * torch.randn_like(cloud)) for cloud in clouds]
    batches[BAD_STEP][0][1] = 0
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for source, target in batches:
            loss = F.mse_loss(model(source, target), turn.expand(3, 3, 3))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
