"""A Lightning job on two ranks, whose second has one bad batch."""

import sys

import amp_guard
from tests.lightning_support import Lit, loader, trainer
from tests.support import BACKWARD, batches


class Sharded(Lit):
    def train_dataloader(self):
        bad = {2: BACKWARD} if self.global_rank == 1 else {}
        return loader(batches(bad=bad, seed=self.global_rank))

    def val_dataloader(self):
        return loader(batches(2))


if __name__ == "__main__":
    guard = amp_guard.NumericsGuard()
    options = {"strategy": sys.argv[1], "devices": 2, "use_distributed_sampler": False}
    trainer(guard, precision="bf16-mixed", **options).fit(Sharded(norm=True))
