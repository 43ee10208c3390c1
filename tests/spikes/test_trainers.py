"""Real Lightning and Hugging Face trainers."""

import pytest
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import amp_guard
from tests.spikes.runs import FAULT, ROWS, adam, data, perceptron, with_bad_rows


def found(info):
    incident = info.value.incident
    rows = sorted(sample.row for sample in incident.samples)
    return incident.step, incident.harm, incident.cause, rows


def test_lightning_finds_a_bad_batch_just_after_a_resume():
    support = pytest.importorskip("tests.lightning_support")

    class Lit(support.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = perceptron()

        def training_step(self, batch, index):
            return F.mse_loss(self.net(batch[0]).float(), batch[1])

        def configure_optimizers(self):
            return adam(self.parameters())

    def trainer(epochs):
        guard = amp_guard.NumericsGuard(spikes=True, max_dumps=0)
        return support.trainer(guard, precision="bf16-mixed", max_epochs=epochs)

    first = trainer(1)
    first.fit(Lit(), support.loader(data(FAULT)))
    first.save_checkpoint("last.ckpt")
    later = support.loader(with_bad_rows(data(FAULT, seed=1), at=2))
    with pytest.raises(amp_guard.NumericsError) as info:
        trainer(2).fit(Lit(), later, ckpt_path="last.ckpt")
    assert found(info) == (FAULT + 2, "spike", "bad_input", ROWS)


def test_the_hugging_face_trainer_finds_a_bad_micro_batch(monkeypatch):
    support = pytest.importorskip("tests.transformers_support")

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = perceptron()

        def forward(self, x, labels):
            return {"loss": F.mse_loss(self.net(x), labels)}

    monkeypatch.setattr(support, "WithLoss", WithLoss)
    batches = with_bad_rows(data(2 * FAULT + 4), at=2 * FAULT + 1)
    callback = amp_guard.NumericsGuardCallback(spikes=True, max_dumps=0)
    rows = [row for batch in batches for row in zip(*batch, strict=True)]
    options = {"per_device_train_batch_size": 16, "learning_rate": 0.02, "max_grad_norm": 0}
    trainer = support.trainer(rows, callback, **options)
    trainer.data_collator = default_collate
    with pytest.raises(amp_guard.NumericsError) as info:
        trainer.train()
    assert found(info) == (FAULT, "spike", "bad_input", ROWS)
    indices = sorted(sample.index for sample in info.value.incident.samples)
    assert indices == [16 * (2 * FAULT + 1) + row for row in ROWS]
