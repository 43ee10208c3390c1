import sys

import lightning.pytorch as pl
import torch
from parts import Clips, Model
from torch.utils.data import DataLoader

import amp_guard


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(float(sys.argv[2]))

    def training_step(self, batch, index):
        return self.model(**batch)["loss"]

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(int(sys.argv[1]))
saving = pl.callbacks.ModelCheckpoint(
    "checkpoints", every_n_train_steps=1, save_last=True, save_on_exception=True
)
trainer = pl.Trainer(
    callbacks=[amp_guard.NumericsGuard(**dict(pair.split("=") for pair in sys.argv[3:])), saving],
    accumulate_grad_batches=2,
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Lit(), DataLoader(Clips(), 4, shuffle=True), DataLoader(Clips(8), 4))
trainer.save_checkpoint("final.pt")
