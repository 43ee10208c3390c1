"""Lightning on `sys.argv[1]` processes, the last of which gets the loud batch."""

import sys

import pytorch_lightning as pl
import torch
from toy import make_batches, make_model


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def train_dataloader(self):
        return iter(make_batches(loud=self.global_rank == self.trainer.world_size - 1))

    def training_step(self, batch):
        # On a CPU, Lightning would turn "16-mixed" into bfloat16.
        with torch.autocast("cpu", dtype=torch.float16):
            return self.net(batch).float().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.Trainer(accelerator="cpu", devices=int(sys.argv[1]), max_epochs=1, barebones=True).fit(
        Module()
    )
