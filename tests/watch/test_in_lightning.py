"""Watches through `NumericsGuard` in a real Trainer, and the Hydra preset."""

import warnings

import hydra
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

import amp_guard
from amp_guard import GuardWarning, NumericsError, NumericsGuard, Watch

pytestmark = [
    pytest.mark.usefixtures("in_tmp_path"),
    pytest.mark.filterwarnings("ignore:::pytorch_lightning"),
]


class Line(pl.LightningModule):
    """The loss is `w * x`, so its gradient is `x`. `w` starts at 1."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.fc.weight)

    def training_step(self, batch, index):
        return self.fc(batch).float().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1 / 64)


def fit(model, guard, inputs, scale=None, **options):
    if scale:
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[guard], **quiet, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor(inputs)[:, None].float()))
    return [(hit.condition, hit.step, hit.name, hit.value) for hit in guard.hits]


@pytest.mark.parametrize("scale", [None, 256.0])
def test_warn_sees_gradients_unscaled_and_unclipped(scale):
    watches = [Watch("too_large", max_gt=10), Watch("too_large", "outputs", "fc", max_gt=10)]
    hits = fit(Line(), NumericsGuard(watch=watches), [1, 16, 1], scale, gradient_clip_val=2)
    assert sorted(hits) == [("too_large", 1, "fc", 15.75), ("too_large", 1, "fc.weight", 16)]


@pytest.mark.parametrize("scale", [None, 256.0])
def test_raise_stops_before_the_update(scale):
    model, guard = Line(), NumericsGuard(watch=[Watch("too_large", action="raise", max_gt=10)])
    with pytest.raises(NumericsError, match="has max 16 > 10") as caught:
        fit(model, guard, [1, 16, 1], scale)
    assert (caught.value.incident.cause, caught.value.incident.step) == ("watchpoint", 1)
    assert model.fc.weight.item() == 63 / 64


@pytest.mark.parametrize("scale", [None, 256.0])
def test_skip_drops_only_that_update(scale):
    model = Line()
    guard = NumericsGuard(watch=[Watch("too_large", action="skip", max_gt=10), "not_changed"])
    assert fit(model, guard, [1, 16, 1], scale) == [("too_large", 1, "fc.weight", 16)]
    assert model.fc.weight.item() == 62 / 64


def test_steps_that_the_scaler_skips_are_passed_over():
    guard = NumericsGuard(watch=["overflow", "not_changed", "change_too_large"])
    hits = fit(Line(), guard, [16, 16, 16], scale=2.0**13)
    assert hits == [("change_too_large", 2, "fc.weight", pytest.approx(0.25))]


@pytest.fixture
def preset():
    with hydra.initialize(config_path="../../configs", version_base=None):
        return hydra.compose(overrides=["+guard=watch"]).guard


def preset_hits(preset, spoil):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh())
    model.append(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.no_grad():
        spoil(model)
    with amp_guard.check(config=preset) as guard:
        for _ in range(21):
            x = torch.randn(16, 4)
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
    return {(hit.condition, hit.name) for hit in guard.hits}


def test_the_preset_is_quiet_on_a_healthy_run(preset):
    assert isinstance(hydra.utils.instantiate(preset), NumericsGuard)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GuardWarning)
        assert preset_hits(preset, lambda model: None) == set()
    assert caught == []


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (
            lambda model: model[0].bias.fill_(-100),
            {("all_zero", "1"), ("too_small", "0.weight"), ("not_changed", "0.weight")},
        ),
        (lambda model: model[2].bias.fill_(100), {("range", "3")}),
        (lambda model: model[2].bias.fill_(-100), {("range", "3")}),
        (lambda model: model[4].bias.fill_(1000), {("threshold", "4.bias")}),
    ],
    ids=["dead", "saturated at 1", "saturated at -1", "exploding"],
)
def test_the_preset_finds_what_it_is_for(preset, spoil, expected):
    assert preset_hits(preset, spoil) >= expected


@pytest.mark.parametrize(("last", "hits"), [(10.8, 1), (3.0, 0)])
def test_the_preset_sees_a_language_model_forget_everything(preset, last, hits):
    def loss_spikes(**options):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        with amp_guard.check(**options) as guard:
            for loss in [2.4, 2.5, 2.6] * 10 + [last]:
                output = model(torch.ones(1)).sum()
                (output - output.detach() + loss).backward()
                optimizer.step()
                optimizer.zero_grad()
        return [hit for hit in guard.hits if (hit.condition, hit.target) == ("spike", "loss")]

    assert len(loss_spikes(config=preset)) == hits
    assert loss_spikes(watch=["spike"]) == []
