"""Lightning with Hydra. The guard comes from the command line, and one batch has no labels.

python examples/lightning_hydra.py +guard=default
python examples/lightning_hydra.py +guard=default guard.skip_bad_steps=2
"""

import hydra
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader

IGNORED = -100


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        x, labels = batch
        return F.cross_entropy(self.net(x), labels, ignore_index=IGNORED)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


@hydra.main("../configs/examples", "lightning_hydra", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.manual_seed(0)
    batches = [(torch.randn(16, 8), torch.randint(4, (16,))) for _ in range(20)]
    batches[cfg.corrupt_batch][1].fill_(IGNORED)
    callbacks = [hydra.utils.instantiate(cfg.guard)] if "guard" in cfg else []
    trainer = pl.Trainer(callbacks=callbacks, **cfg.trainer)
    trainer.fit(Classifier(), DataLoader(batches, batch_size=None))
    print(f"finished {trainer.global_step} steps")


if __name__ == "__main__":
    main()
