"""A LightningModule around the shared net, and a quiet Trainer."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from tests.support import net


class Steps:
    def __init__(self, fused=False, **options):
        super().__init__()
        self.net = net(**options)
        self.fused = fused

    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("seen", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, index):
        return F.mse_loss(self.net(batch[0]), batch[1])  # validation loss

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, fused=self.fused)


class Lit(Steps, pl.LightningModule):
    pass


def loader(data):
    return DataLoader(data, batch_size=None)


def trainer(*callbacks, precision="32-true", package=pl, **options):
    if precision == "16-mixed":
        # On a CPU, Lightning would turn this precision into bfloat16.
        scaler = torch.amp.GradScaler("cpu", init_scale=options.pop("scale", 256.0))
        plugin = package.plugins.MixedPrecision if package is not pl else MixedPrecision
        options["plugins"] = [plugin("16-mixed", "cpu", scaler)]
    else:
        options["precision"] = precision
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {**dict.fromkeys(quiet, False), "max_epochs": 1, "accelerator": "cpu", **options}
    options.setdefault("callbacks", list(callbacks))
    return package.Trainer(**options)
