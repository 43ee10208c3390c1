"""Wrote the pickles beside it, with release 0.1.0 on the path. Never run it with a later one."""

import copy
import dataclasses
import math
import pickle
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

import amp_guard
from amp_guard import Watch


def without_folders(value):
    """A copy in which every file has only its name."""
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {name: without_folders(item) for name, item in vars(value).items()}
    if fields.get("file"):
        fields["file"] = Path(fields["file"]).name
    return dataclasses.replace(value, **fields)


def model():
    """On inputs of 1,000, the first layer's outputs are 400,000 and the second's are 1,562.5."""
    layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    nn.init.constant_(layers[0].weight, 100.0)
    nn.init.constant_(layers[1].weight, 2.0**-10)
    return layers


def failed_run():
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    guard = amp_guard.check(watch=[Watch("too_large", match="1.weight", max_gt=10)])
    try:
        with guard:
            for size in 1.0, 1.0, 1000.0:
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = net(torch.full((2, 4), size)).float().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    except amp_guard.NumericsError as error:
        incident = without_folders(error.incident)
        incident.dump = "amp_guard_dumps/step-2-rank-0"
        message = str(error).replace(f"{Path(__file__).parent}/", "")
        return amp_guard.NumericsError(message, incident), guard.hits[0]


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch, index):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def used_callback(config):
    callback = amp_guard.NumericsGuard(config)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[callback])
    data = [torch.full((4,), size) for size in (1.0, math.nan, 1.0)]
    trainer.fit(Lit(), torch.utils.data.DataLoader(data))
    return callback


def main():
    torch.manual_seed(0)
    watches = [Watch("too_large", match="*.weight", max_gt=10), Watch("spike", action="skip")]
    config = amp_guard.GuardConfig(
        level="warn",
        skipped_ops=["log*"],
        steps=(0, 1000),
        skip_bad_steps=2,
        watch=watches,
        max_dumps=0,
    )
    error, hit = failed_run()
    kept, audited = model(), model()
    samples = {
        "numerics_guard": used_callback(config),
        "keep_float32_callback": amp_guard.KeepFloat32(["net.1"]),
        "config": config,
        "incident": copy.deepcopy(error.incident),
        "error": error,
        "hit": hit,
        "tensor_stats": amp_guard.tensor_stats(torch.tensor([3, -4, 0, math.nan, math.inf])),
        "kept_model": (kept, amp_guard.keep_float32(kept, ["0", "1"])),
        "audit": amp_guard.audit(
            audited,
            lambda: audited(torch.full((2, 4), 1000.0)).float().mean(),
            optimizer=torch.optim.SGD(audited.parameters(), lr=1e-6),
        ),
    }
    for name, sample in samples.items():
        Path(sys.argv[1], f"{name}.pkl").write_bytes(pickle.dumps(sample, protocol=4))


if __name__ == "__main__":
    main()
