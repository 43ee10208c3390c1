"""What a failure leaves behind: a run that can be resumed, or one that goes on."""

import copy
import io
import mmap

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from safetensors.torch import save_file
from torch import nn

import amp_guard
from amp_guard.measure import defer_on_cpu
from tests.lightning_support import Lit, loader, trainer
from tests.support import FORWARD, assert_same, batches, caught, net, train


def is_finite(state):
    return all(value.isfinite().all() for value in state.values())


def test_an_abort_leaves_the_buffers_as_they_were_before_the_step(depth):
    plain, model = net(norm=True), net(norm=True)
    train(plain, batches()[:3])
    with caught(depth=depth):
        train(model, batches(bad={3: FORWARD}))
    assert_same(model.state_dict(), plain.state_dict())


def test_lightning_s_rescue_checkpoint_is_finite(sandbox):
    saver = OnExceptionCheckpoint(sandbox)
    with pytest.raises(amp_guard.NumericsError):
        trainer(amp_guard.NumericsGuard(), saver, enable_checkpointing=True).fit(
            Lit(norm=True), loader(batches(bad={3: FORWARD}))
        )
    assert is_finite(torch.load(saver.ckpt_path)["state_dict"])


class Ruined(Lit):
    def training_step(self, batch, index):
        if index == 3:
            self.optimizers().param_groups[0]["lr"] = float("nan")
        return super().training_step(batch, index)


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_keeps_its_last_good_checkpoint(sandbox, weights_only):
    saver = ModelCheckpoint(sandbox, every_n_train_steps=2, save_weights_only=weights_only)
    run = trainer(saver, amp_guard.NumericsGuard(), enable_checkpointing=True)
    with defer_on_cpu(), pytest.raises(amp_guard.NumericsError):
        run.fit(Ruined(), loader(batches()))
    [file] = sandbox.glob("*.ckpt")
    assert is_finite(torch.load(file)["state_dict"])


SAVES = {
    "state_dict": lambda model, optimizer: model.state_dict(),
    "optimizer": lambda model, optimizer: optimizer.state_dict(),
    "deepcopy": lambda model, optimizer: copy.deepcopy(model),
    "tensors": lambda model, optimizer: torch.save(list(model.parameters()), io.BytesIO()),
    "safetensors": lambda model, optimizer: save_file(dict(model.named_parameters()), "weights"),
}


@pytest.mark.parametrize("how", SAVES)
def test_nothing_is_saved_between_a_damaging_update_and_its_verdict(how):
    model, saved = net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with defer_on_cpu(), caught():
        for step, batch in enumerate(batches()):
            optimizer.param_groups[0]["lr"] = float("nan") if step == 2 else 0.01
            train(model, [batch], optimizer)
            SAVES[how](model, optimizer)
            saved.append(step)
    assert saved == [0, 1]


@pytest.mark.parametrize("bad_at", [3, 5])
def test_a_bad_batch_is_still_skipped_after_the_loop_s_own_restore(bad_at):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with amp_guard.check(level=1, skip_bad_steps=3) as guard:
        for step, batch in enumerate(batches(bad={bad_at: FORWARD})):
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            if step == 2:
                optimizer.param_groups[0]["weight_decay"] = 1e30
            train(model, [batch], optimizer)
            if step == 2:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
    assert [(i.step, i.skipped) for i in guard.incidents] == [(2, False), (bad_at, True)]
    assert is_finite(model.state_dict())


@pytest.mark.parametrize(("alerts", "causes"), [("warn", ["no_progress"]), ("off", [])])
def test_a_watch_that_drops_every_step_says_so(alerts, causes):
    watch = [amp_guard.Watch("threshold", target="loss", max_gt=0, action="skip")]
    with (
        pytest.warns(amp_guard.GuardWarning, match="not being trained"),
        amp_guard.check(watch=watch, alerts=alerts) as guard,
    ):
        train(net(), batches(60))
    assert [alert.cause for alert in guard.alerts] == causes


class FitsOnlyCompiled(nn.Linear):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("out of memory")
        return super().forward((x + 10).log())


def test_a_replay_that_runs_out_of_memory_starts_no_tracing():
    model = torch.compile(FitsOnlyCompiled(4, 2), backend="eager")
    with defer_on_cpu(), amp_guard.check(skip_bad_steps=3) as guard:
        train(model, batches(bad={2: FORWARD}))
    assert guard.metrics()["dropped_steps"] == 1
    assert is_finite(model.state_dict())


def test_a_megatron_style_loop_is_told_what_is_not_checked():
    model = net()
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    with pytest.warns(amp_guard.GuardWarning, match="main_grad"), amp_guard.check():
        train(model, batches())


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        if self.mean is None:
            self.mean = x.detach().mean()
        return x - self.mean


@pytest.mark.parametrize("layer", [nn.LazyBatchNorm1d, Centre])
def test_a_step_that_made_a_buffer_is_not_passed_off_as_undone(layer):
    model = nn.Sequential(net(), layer())
    with caught(skip_bad_steps=1) as info:
        train(model, batches(bad={0: FORWARD}))
    assert "skipping cannot undo this" in info.value.incident.state


def in_a_large_storage(values):
    """The pages are never touched, so they take no memory."""
    storage = torch.frombuffer(mmap.mmap(-1, 300 * 2**20), dtype=torch.float32)
    return storage[: values.numel()].view_as(values).copy_(values)


def test_a_step_too_large_to_replay_is_still_dropped_whole():
    def run(data):
        model, teacher = net(norm=True), net(1).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in data:
            error = model(x)
            with torch.no_grad():
                soft = teacher(x)
            for _ in range(8):
                error = error - in_a_large_storage(y / 8)
            (error - soft).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    data = batches(4, bad={2: FORWARD})
    with amp_guard.check(skip_bad_steps=1) as guard:
        assert_same(run(data), run(data[:2] + data[3:]))
    assert [(i.step, i.skipped) for i in guard.incidents] == [(2, True)]
