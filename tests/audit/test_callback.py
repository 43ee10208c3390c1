import pickle

import pytest
import torch
from torch.nn import functional as F

from tests.audit.models import Attention, batch, stack

pl = pytest.importorskip("pytorch_lightning")

from amp_guard._keep_float32_callback import KeepFloat32  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


class Late(pl.LightningModule):
    """Builds its network as late as Lightning allows."""

    def __init__(self):
        super().__init__()
        self.net, self.losses = None, []

    def configure_model(self):
        self.net = self.net or stack(Attention(500.0))

    def training_step(self, data):
        loss = F.cross_entropy(self.net(data[0]), data[1])
        self.losses.append(loss.item())
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def losses(callbacks, stage="fit"):
    trainer = pl.Trainer(
        accelerator="cpu",
        plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))],
        callbacks=callbacks,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, loader = Late(), torch.utils.data.DataLoader([batch()] * 3, batch_size=None)
    getattr(trainer, stage)(module, *[loader] * (2 if stage == "fit" else 1))
    assert "forward" not in vars(module.net[1])
    return torch.tensor(module.losses)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_the_callback_cures_a_run_and_cleans_up(stage):
    assert losses([], stage).isnan().all()
    assert losses([pickle.loads(pickle.dumps(KeepFloat32("net.1")))], stage).isfinite().all()


def test_a_wrong_name_stops_the_run_before_its_first_step():
    with pytest.raises(ValueError, match=r"'1' matches no module of Late.*'net.1'"):
        losses([KeepFloat32([1])])


def test_a_hydra_override_applies_the_fix():
    hydra = pytest.importorskip("hydra")
    with hydra.initialize(version_base=None):
        config = hydra.compose(overrides=["+keep_float32=default", "keep_float32.names=[net.1]"])
    assert losses([hydra.utils.instantiate(config.keep_float32)]).isfinite().all()
