"""Bad data that is used again, state that is carried, and the list of bad samples."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import amp_guard
from tests.processes import python
from tests.recovery.runs import batches, guard, net, remedies, train, with_nan
from tests.support import assert_same


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    (model(x)[:, 0] - y).square().mean().backward()
    optimizer.step()


def rollouts(bad, *, normalised=True, loader=False):
    model = net(norm=False)
    optimizer = torch.optim.Adam(model.parameters())
    with guard() as guarded:
        for number in range(8):
            seen, rewards = torch.randn(32, 4), torch.randn(32)
            rewards[7] = math.nan if number in bad else 0.0
            targets = rewards - rewards.mean() if normalised else rewards
            data = TensorDataset(seen, targets)
            for _ in range(5):
                parts = (data[rows] for rows in torch.randperm(32).split(8))
                for x, y in DataLoader(data, 8, shuffle=True) if loader else parts:
                    step(model, optimizer, x, y)
    return guarded


@pytest.mark.filterwarnings("ignore:.*were all skipped")
@pytest.mark.parametrize("loader", [False, True])
class TestRollouts:
    @pytest.mark.parametrize(("normalised", "dropped"), [(True, 20), (False, 5)])
    def test_one_bad_rollout_is_one_repair(self, loader, normalised, dropped):
        incidents = rollouts([2], normalised=normalised, loader=loader).incidents
        assert [each.remedy for each in incidents] == ["skip"] * dropped
        assert "the same data as repair 1 of" in " ".join(incidents[-1].state)

    def test_the_run_stops_if_all_are_bad(self, loader):
        with pytest.raises(amp_guard.NumericsError) as caught:
            rollouts(range(2, 8), loader=loader)
        assert caught.value.incident.step == 5 * 20


@pytest.mark.parametrize("start", [0, 10])
def test_data_that_stay_bad_are_no_rollout(start):
    model, data = net(norm=False), torch.randn(40, 8, 4)
    data[start:] = math.nan
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(amp_guard.NumericsError) as caught, guard():
        for at in range(40):
            step(model, optimizer, data[at], 0)
    assert caught.value.incident.step == start + 3


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(4, 4), None

    def forward(self, x):
        output = self.cell(x, self.hidden)
        self.hidden = output.detach()
        return output


@pytest.mark.parametrize("style", ["rebound", "in place", "attribute"])
def test_carried_state_is_reset(style):
    torch.manual_seed(0)
    model, hidden = Stateful(), torch.zeros(32, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with guard() as guarded:
        for x, _ in with_nan(batches(20), 10):
            optimizer.zero_grad()
            output = model(x) if style == "attribute" else model.cell(x, hidden.clone())
            loss = (output - 1).square().mean()
            loss.backward()
            if style == "in place":
                hidden.copy_(output.detach())
            else:
                hidden = output.detach()
            optimizer.step()
    assert remedies(guarded) == [(10, "skip"), (11, "reset")]
    assert loss.isfinite()


def listed(folder="dumps"):
    return list(map(json.loads, Path(folder, "bad_samples.jsonl").read_text().splitlines()))


def train_on_parts(**options):
    parts = [[{"x": torch.randn(4), "path": f"{p}{n}.wav"} for n in range(50)] for p in "ab"]
    for part, index in (0, 12), (1, 30), (1, 44):
        parts[part][index]["x"][0] = math.nan
    model, data = net(norm=False), Subset(ConcatDataset(parts), range(0, 100, 2))
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(data, 2)
    with guard(**{"max_dumps": 1, "dump_dir": "dumps"} | options) as guarded:
        for batch in (each for _ in range(2) for each in loader):
            step(model, optimizer, batch["x"], 0)
    return guarded


def test_each_bad_sample_is_listed_once_and_logged_each_time(caplog):
    sample = train_on_parts().incidents[1].samples[0]
    assert (sample.index, sample.source_index) == (40, 30)
    assert [(e["step"], e["epoch"], e["dataset"], e["index"], e["fields"]) for e in listed()] == [
        (3, 0, "dataset.dataset.datasets[0]", 12, {"path": "a12.wav"}),
        (20, 0, "dataset.dataset.datasets[1]", 30, {"path": "b30.wav"}),
        (23, 0, "dataset.dataset.datasets[1]", 44, {"path": "b44.wav"}),
    ]
    assert [caplog.text.count(name) for name in ("a12.wav", "b30.wav", "b44.wav")] == [2, 2, 2]


def test_the_list_obeys_the_limits_on_data():
    train_on_parts(max_dump_mb=0)
    assert [each["fields"] for each in listed()] == [{}] * 3
    train_on_parts(max_dumps=0, dump_dir="none")
    assert not Path("none").exists()


@pytest.mark.parametrize(
    ("options", "is_written"),
    [
        ({"max_dumps": 1, "max_dump_mb": 1e-6}, True),
        ({"max_dumps": 5, "max_dump_mb": 0}, False),
        ({"max_dumps": 5, "save_state": False}, False),
    ],
)
def test_the_good_weights_go_into_the_last_dump(options, is_written):
    model = net()

    def damage(step):
        if step >= 20:
            model[3].weight.data[0, 0] = math.inf

    with pytest.raises(amp_guard.NumericsError) as caught, guard(**options):
        train(model, batches(40), torch.optim.Adam(model.parameters()), before=damage)
    file = Path(caught.value.incident.dump, "last_good.safetensors")
    assert file.exists() == ("last_good" in str(caught.value)) == is_written
    if is_written:
        (fresh := net(seed=1)).load_state_dict(load_file(file))
        assert_same(fresh.state_dict(), model.state_dict())
        assert model[3].weight.isfinite().all()


SCRIPT = """
import sys, torch, amp_guard
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
data = torch.randn(16, 4, 4)
data[5 : int(sys.argv[1]), 0] = torch.nan
try:
    for x in data:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
except amp_guard.NumericsError:
    pass
"""


@pytest.mark.parametrize(("end", "status"), [("6", 0), ("16", 1)])
def test_a_job_has_status_zero_only_if_all_was_repaired(end, status):
    Path("train.py").write_text(SCRIPT)
    done = python("-m", "amp_guard", "run", "--set", "recover=2", "train.py", end)
    assert done.returncode == status


class Checkpointed(nn.Sequential):
    reentrant = None

    def forward(self, x):
        for part in self:
            x = (
                part(x)
                if self.reentrant is None
                else checkpoint(part, x, use_reentrant=self.reentrant)
            )
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_keep_float32_holds_while_a_checkpoint_recomputes(reentrant):
    def gradients(reentrant):
        inner = Checkpointed(net(norm=False)[:3], nn.Linear(16, 1))
        model, inner.reentrant = nn.Sequential(nn.Linear(4, 4), inner).half(), reentrant
        with amp_guard.keep_float32(model, "1"):
            model(torch.randn(8, 4).half()).sum().backward()
        assert not any("forward" in vars(each) for each in model.modules())
        return [each.grad for each in model.parameters()]

    assert_same(gradients(reentrant), gradients(None))


def test_an_overflow_at_the_end_of_a_divergence_is_put_down_to_the_rate():
    torch.manual_seed(0)
    layers = [nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)]
    model = nn.Sequential(nn.Embedding(20, 16), *layers, nn.Linear(16, 20))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    with pytest.raises(amp_guard.NumericsError) as caught, amp_guard.check(max_dumps=0):
        for number in range(400):
            optimizer.param_groups[0]["lr"] = (number + 1) / 100
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(
                    model(torch.randint(20, (32,))), torch.randint(20, (32,))
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    [advice] = caught.value.incident.advice
    assert advice.startswith("lower the learning rate")


def test_a_divergence_in_the_first_steps_is_put_down_to_the_rate():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), 3.0)
    with pytest.raises(amp_guard.NumericsError, match="lower the learning rate"), guard():
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.rand(16, 8)).cosh().sum().backward()
            optimizer.step()


def test_an_error_from_a_nan_that_the_loop_filled_in_says_why_recover_could_not_act():
    model, rows = nn.Linear(4, 4), torch.rand(8, 4)
    with pytest.raises(RuntimeError, match="between 0 and 1") as raised, guard():
        rows[1, 1] = torch.nan
        nn.functional.binary_cross_entropy(model(rows).sigmoid(), torch.ones(8, 4))
    assert "recover could not act" in raised.value.__notes__[0]
