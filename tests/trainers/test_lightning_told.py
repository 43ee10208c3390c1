"""What Lightning's loggers, epoch means and command line make of the callback."""

import csv
import pickle
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import amp_guard
from amp_guard import NumericsGuard, measure
from tests.lightning_support import Lit, loader, trainer
from tests.support import BACKWARD, FORWARD, assert_same, batches
from tests.trainers.outcomes import failure, place

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Logging(Lit):
    def __init__(self):
        super().__init__()
        self.errors = torch.nn.ModuleDict(
            {name: torchmetrics.MeanSquaredError() for name in ("fit", "val")}
        )
        self.all_outputs = torchmetrics.CatMetric(nan_strategy="disable")

    def step(self, batch, name):
        output = self.net(batch[0])
        loss = F.mse_loss(output, batch[1])
        self.errors[name].update(output, batch[1])
        self.log(f"{name}_error", self.errors[name], on_step=False, on_epoch=True)
        self.log(f"{name}_loss", loss, on_step=name == "fit", on_epoch=True)
        self.log(f"{name}_worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def training_step(self, batch, index):
        loss = self.step(batch, "fit")
        self.log("last", loss)
        self.all_outputs.update(loss.detach())
        return loss

    def validation_step(self, batch, index):
        return self.step(batch, "val")

    def on_train_batch_end(self, outputs, batch, index):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True)


def fit_and_log(data, validation, *callbacks, **options):
    stoppers = [EarlyStopping(name, patience=9) for name in ("fit_loss_epoch", "val_loss")]
    run, model = trainer(*stoppers, *callbacks, max_epochs=2, **options), Logging()
    run.fit(model, loader(data), loader(validation))
    assert run.current_epoch == 2
    return run.callback_metrics, model.all_outputs.compute(), model.state_dict()


@pytest.mark.parametrize(
    ("bad", "fault", "accumulate"),
    [(0, FORWARD, 1), (2, BACKWARD, 1), (5, FORWARD, 1), (2, FORWARD, 2), (5, FORWARD, 2)],
)
def test_a_dropped_step_stays_out_of_the_epoch_s_values(bad, fault, accumulate):
    data, start = batches(6, {bad: fault}), bad - bad % accumulate
    options = {"accumulate_grad_batches": accumulate}
    got = fit_and_log(data, batches(2), NumericsGuard(skip_bad_steps=1), **options)
    assert_same(got, fit_and_log(data[:start] + data[start + accumulate :], batches(2), **options))


@pytest.mark.parametrize("level", [0, 1])
def test_the_run_outlives_bad_validation_batches_and_leaves_them_out(level):
    validation = batches(11, dict.fromkeys((0, 3, 4, 6, 8, 10), FORWARD))
    guard = NumericsGuard(skip_bad_steps=2, level=level)
    got = fit_and_log(batches(2), validation, guard)
    assert_same(got, fit_and_log(batches(2), [validation[n] for n in (1, 2, 5, 7, 9)]))
    assert list(map(place, guard.incidents[:3])) == [
        ("validate", 0, 0, 0),
        ("validate", 2, 0, 0),
        ("validate", 2, 0, 3),
    ]
    assert all(found.skipped for found in guard.incidents)
    assert guard.metrics()["dropped_steps"] == 0


def test_too_many_bad_validation_batches_in_a_row_end_the_run():
    fit = trainer(NumericsGuard(skip_bad_steps=2), num_sanity_val_steps=0).fit
    validation = batches(5, dict.fromkeys((1, 2, 3), FORWARD))
    assert place(failure(fit, Lit(), loader(batches(2)), loader(validation))) == (
        "validate",
        2,
        0,
        3,
    )


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_stage_says_so(stage):
    run = getattr(trainer(NumericsGuard()), stage)
    assert place(failure(run, Lit(), loader(batches(3, {2: FORWARD})))) == (stage, 0, None, 2)


def test_a_resumed_fit_has_the_trainer_s_epoch():
    first = trainer(max_epochs=2)
    first.fit(Lit(), loader(batches(3)), loader(batches(1)))
    first.save_checkpoint("last.ckpt")
    fit = trainer(NumericsGuard(), max_epochs=3, val_check_interval=1).fit
    data = loader(batches(3, {2: FORWARD})), loader(batches(1))
    assert place(failure(fit, Lit(), *data, ckpt_path="last.ckpt")) == ("train", 8, 2, 2)


def test_damage_that_is_read_a_step_late_has_its_own_batch():
    class NoEpsilon(Lit):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), eps=0)

    data = [(x * torch.tensor([1.0, 1, 1, 0]), y) for x, y in batches()]
    with measure.defer_on_cpu():
        found = failure(trainer(NumericsGuard()).fit, NoEpsilon(), loader(data))
    assert place(found) == ("train", 0, 0, 0)


def test_the_summary_s_example_input_is_not_checked():
    class WithExample(Lit):
        def forward(self, x):
            return self.net(x)

    model, guard = WithExample(), NumericsGuard()
    model.example_input_array = torch.full((8, 4), torch.nan)
    trainer(guard, enable_model_summary=True).fit(model, loader(batches(2)))
    assert guard.incidents == []
    assert guard.metrics()["grad_norm"] > 0


@pytest.mark.parametrize("skips", [0, 1])
def test_the_loggers_have_the_incident_on_disk_at_once(skips):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers, read = [CSVLogger("csv"), TensorBoardLogger("tensorboard")], []

    def look(incident):
        rows = csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines())
        events = EventAccumulator(loggers[1].log_dir).Reload()
        [text] = events.Tensors("amp_guard/message/text_summary")
        read.append(
            (
                [(row["step"], float(row["amp_guard/incidents"])) for row in rows],
                [(each.step, each.value) for each in events.Scalars("amp_guard/incidents")],
                incident.headline in Path(loggers[0].log_dir, "amp_guard.log").read_text(),
                incident.headline in text.tensor_proto.string_val[0].decode(),
            )
        )

    run = trainer(NumericsGuard(skip_bad_steps=skips, on_incident=look), logger=loggers)
    data = loader(batches(4, {2: FORWARD}))
    run.fit(Lit(), data) if skips else failure(run.fit, Lit(), data)
    assert read == [([("2", 1)], [(2, 1)], True, True)]


def test_a_broken_logger_hides_nothing_and_silences_no_other(own_failures):
    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    run = trainer(NumericsGuard(), logger=[Broken("broken"), good := CSVLogger("good")])
    with pytest.warns(amp_guard.GuardWarning, match="disk full"):
        found = failure(run.fit, Lit(), loader(batches(1, {0: FORWARD})))
    assert found.headline in Path(good.log_dir, "amp_guard.log").read_text()
    own_failures.clear()


@pytest.mark.parametrize("scheme", ["file", "memory"])
@pytest.mark.parametrize("logger", [False, CSVLogger, TensorBoardLogger])
def test_dumps_go_beside_logs_that_are_at_a_url(scheme, logger, sandbox):
    root = f"{scheme}://{sandbox}/logs"
    run = trainer(NumericsGuard(), default_root_dir=root, logger=logger and logger(root))
    found = failure(run.fit, Lit(), loader(batches(1, {0: FORWARD})))
    files, folder = fsspec.url_to_fs(f"{run.log_dir}/amp_guard_dumps")
    assert files.exists(f"{folder}/step-0-rank-0/incident.json")
    assert amp_guard.load_dump(found.dump).incident.op == "log"
    assert not list(sandbox.glob("*:*"))


def remember(incident):
    Path("heard").write_text(incident.headline)


def test_the_hook_is_pickled_with_the_callback():
    guard = pickle.loads(pickle.dumps(NumericsGuard(on_incident=remember)))
    found = failure(trainer(guard).fit, Lit(), loader(batches(1, {0: FORWARD})))
    assert Path("heard").read_text() == found.headline


def from_cli(init_args, *args):
    import yaml
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    callback = {"class_path": "amp_guard.NumericsGuard", "init_args": init_args}
    Path("config.yaml").write_text(yaml.dump({"trainer": {"callbacks": [callback]}}))
    args = ["--config", "config.yaml", "--trainer.logger=false", *args]
    cli = LightningCLI(BoringModel, args=args, run=False)
    assert isinstance(cli.trainer, pl.Trainer)
    cli.parser.dump(cli.config)  # As it does to save config.yaml.
    return cli.trainer.callbacks[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"level": "warn", "steps": [2, 9], "skipped_ops": "log", "dump_dir": "memory://dumps"},
        {"skipped_modules": [0, "head"], "watch": ["spike", {"condition": "all_zero"}]},
        {"config": {"level": 1, "max_dumps": 2}, "max_dumps": 3},
    ],
    ids=str,
)
def test_lightning_cli_takes_the_options(options):
    assert from_cli(options).config == NumericsGuard(**options).config


def test_lightning_cli_takes_a_hook_and_flags_and_refuses_a_misspelling():
    guard = from_cli({"on_incident": "builtins.print"}, "--trainer.callbacks.skip_bad_steps=3")
    assert (guard._guard.on_incident, guard.config.skip_bad_steps) == (print, 3)
    with pytest.raises(SystemExit):
        from_cli({"levle": 1})
