"""What Lightning saves as an error ends `fit`: good weights, and never damaged ones."""

import contextlib
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import amp_guard
from amp_guard import NumericsError, NumericsGuard
from amp_guard.measure import defer_on_cpu
from tests.lightning_support import Lit, loader, trainer
from tests.support import FORWARD, batches
from tests.watch.ranks import run_on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Overflowing(Lit):
    """Its third update ruins the weights."""

    def on_train_batch_start(self, batch, index):
        if index == 2:
            self.optimizers().param_groups[0].update(lr=1e30, weight_decay=1e30)


class Interrupted(Overflowing):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 2:
            raise OSError("the disk is full")


class Diverging(Lit):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=20)


class Classifier(Lit):
    def training_step(self, batch, index):
        return F.binary_cross_entropy(self.net(batch[0]).sigmoid(), batch[1].sigmoid())


class Masked(Lit):
    def __init__(self):
        super().__init__(norm=True)
        self.transitions = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))


class NotesFiles(pl.Callback):
    """Reads the checkpoints before those that are saved on the error."""

    def on_exception(self, trainer, module, error):
        self.files = files()


def files():
    return {path.name: path.read_bytes() for path in Path("saved").iterdir()}


def fit_until(error, module, data, *, by_callback=True, save_last=True, every=2, **options):
    """Return the files from just before the error."""
    saver = ModelCheckpoint(
        "saved", "best", every_n_train_steps=every, save_last=save_last, save_on_exception=True
    )
    noted, guards = NotesFiles(), [NumericsGuard(**options)] if by_callback else []
    run = trainer(saver, OnExceptionCheckpoint("saved"), noted, *guards, enable_checkpointing=True)
    block = contextlib.nullcontext() if by_callback else amp_guard.check(**options)
    with pytest.raises(error), block:
        run.fit(module, loader(data))
    assert not any("on_exception" in vars(each) for each in run.checkpoint_callbacks)
    assert noted.files.keys() >= {"best.ckpt", "last.ckpt"}
    return noted.files


@pytest.mark.parametrize("by_callback", [True, False])
@pytest.mark.parametrize("save_last", [True, "link"])
def test_weights_that_an_update_has_ruined_replace_no_checkpoint(by_callback, save_last, caplog):
    with defer_on_cpu():
        before = fit_until(
            NumericsError, Overflowing(), batches(), by_callback=by_callback, save_last=save_last
        )
    assert files() == before
    assert "ModelCheckpoint saves nothing on this error" in caplog.text


def test_the_user_s_own_error_may_come_before_the_verdict_on_the_update():
    with defer_on_cpu():
        before = fit_until(OSError, Interrupted(), batches())
    assert files() == before


def test_weights_that_have_diverged_replace_no_checkpoint():
    before = fit_until(NumericsError, module := Diverging(), batches(40), every=7)
    assert all(weight.isfinite().all() for weight in module.parameters())
    assert files() == before


def test_buffers_that_the_user_s_own_error_has_left_with_nan_replace_no_checkpoint():
    before = fit_until(RuntimeError, Classifier(norm=True), batches(bad={3: FORWARD}))
    assert files() == before


@pytest.mark.parametrize("by_callback", [True, False])
def test_good_weights_are_saved_on_a_bad_batch(by_callback):
    fit_until(NumericsError, Masked(), batches(bad={3: FORWARD}), by_callback=by_callback)
    for name in "last.ckpt", "on_exception.ckpt":
        saved = torch.load(Path("saved", name))
        assert saved["global_step"] == 3
        del saved["state_dict"]["transitions"]
        assert all(value.isfinite().all() for value in saved["state_dict"].values())


def test_a_run_that_outlives_its_incident_leaves_the_callback_as_it_was():
    saver = ModelCheckpoint("saved", save_on_exception=True)
    with amp_guard.check(skip_bad_steps=1, max_dumps=0) as guard:
        trainer(saver, enable_checkpointing=True).fit(Lit(), loader(batches(bad={3: FORWARD})))
    assert len(guard.incidents) == 1
    assert "on_exception" not in vars(saver)


class OverflowingOnOneRank(Lit):
    """Only rank 1's third update is bad."""

    def on_train_batch_start(self, batch, index):
        if index == 2 and self.global_rank == 1:
            self.optimizers().param_groups[0].update(lr=1e30, weight_decay=1e30)


def steps_saved_by_ranks():
    rank = dist.get_rank()
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0")
    cases = {
        "batch": (Masked, {3: FORWARD} if rank else {}),
        "update": (Overflowing, {}),
        "one update": (OverflowingOnOneRank, {}),
    }
    saved = {}
    for reading in contextlib.nullcontext, defer_on_cpu:
        for name, (module, bad) in cases.items():
            folder = Path(reading.__name__, name)
            saver = ModelCheckpoint(
                folder, every_n_train_steps=2, save_last=True, save_on_exception=True
            )
            options = {"strategy": "ddp_find_unused_parameters_true", "devices": 2}
            options |= {"use_distributed_sampler": False, "enable_checkpointing": True}
            run = trainer(saver, NumericsGuard(max_dumps=0), **options)
            with pytest.raises(NumericsError), reading():
                run.fit(module(), loader(batches(bad=bad)))
            dist.barrier()
            saved.setdefault(name, []).append(torch.load(folder / "last.ckpt")["global_step"])
    return saved


def test_ranks_save_together_or_not_at_all(tmp_path):
    expected = {"batch": [3, 3], "update": [2, 2], "one update": [2, 2]}
    assert run_on_two_ranks(steps_saved_by_ranks, tmp_path) == [expected] * 2
