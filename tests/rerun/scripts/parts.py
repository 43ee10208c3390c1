"""Data and a model whose fault depends on the sample, the weights, a buffer and the dropout."""

import torch
import torch.nn.functional as F
from torch import nn

SILENT = 21


class Clips(torch.utils.data.Dataset):
    """Loading draws random numbers, as augmentation does. One clip is all zeros."""

    def __init__(self, size=48):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 6, generator=generator)
        self.x[SILENT : SILENT + 1] = 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] * (1 + torch.rand(()))
        return {"x": x, "labels": x.sum(0, keepdim=True), "path": f"clip_{index:03}.wav"}


class Model(nn.Module):
    def __init__(self, floor=0.0, width=8):
        super().__init__()
        self.floor = floor
        self.first = nn.Linear(6, width, bias=False)
        self.drop = nn.Dropout(0.2)
        self.norm = nn.BatchNorm1d(width)
        self.last = nn.Linear(width, 1)

    def forward(self, x, labels, path=None):
        hidden = self.drop(self.first(x))
        energy = hidden.float().square().sum(1, keepdim=True) + self.floor
        hidden = hidden * energy.log()  # log
        return {"loss": F.mse_loss(self.last(self.norm(hidden)).float(), labels)}
