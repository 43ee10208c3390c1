"""A dataset in which each sample says which it is, and a loop over it."""

import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

from tests.support import FORWARD


class Clips(Dataset):
    """`bad` maps an index to the value that fills its features. See `support.Net`."""

    def __init__(self, bad=None, count=48):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(count, 4, generator=generator)
        self.y = torch.randn(count, 2, generator=generator)
        for index, value in ({29: FORWARD} if bad is None else bad).items():
            self.x[index] = value

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        path = f"clip_{index:05}.wav"
        return {"x": self.x[index], "y": self.y[index], "path": path, "number": int(index)}


def fit(model, loader, epochs=1, accumulate=1, prepare=lambda batch: batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(epochs):
        for number, batch in enumerate(loader, 1):
            batch = prepare(batch)
            F.mse_loss(model(batch["x"]), batch["y"]).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
