"""One process beside two ranks that have the same global batch."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import amp_guard
from tests.diffing.runs import batch, place, record
from tests.watch.ranks import run_on_two_ranks


def net():
    torch.manual_seed(0)
    # Neither five rows nor one can be shared evenly.
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1), nn.Linear(1, 2))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main():
    rank, ddp = dist.get_rank(), nn.parallel.DistributedDataParallel
    halves, turns = slice(4 * rank, 4 * rank + 4), slice(rank, None, 2)
    styles = {
        "ddp": (ddp, halves),
        "ddp again": (ddp, halves),
        "interleaved": (ddp, turns),
        "fsdp": (sharded, turns),
        "same rows": (ddp, slice(4)),
        "not reduced": (lambda model: model, halves),
    }
    for folder, (wrap, rows) in styles.items():
        model = wrap(net())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        with amp_guard.check(record=folder):
            for step in range(4):
                optimizer.zero_grad()
                F.mse_loss(model(x := batch(step)[rows]), x[:, :2]).backward()
                optimizer.step()
    return True


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("ranks"), net()
    assert run_on_two_ranks(main, root) == [True, True]
    record(root / "alone", 4, (model, torch.optim.Adam(model.parameters(), 0.01)))
    return root


@pytest.mark.parametrize("other", ["alone", "ddp"])
@pytest.mark.parametrize("name", ["interleaved", "fsdp"])
def test_the_same_global_batch_is_rounding(runs, name, other):
    found = amp_guard.diff(runs / other, runs / name)
    assert (found.verdict, found.steps, found.not_compared) == ("rounding", 4, []), str(found)
    assert found.stage not in ("weights", "optimizer", "batch")


def test_the_same_ranks_twice_are_identical(runs):
    assert amp_guard.diff(runs / "ddp", runs / "ddp again").verdict == "identical"


@pytest.mark.parametrize(("name", "stage"), [("same rows", "batch"), ("not reduced", "gradients")])
def test_a_fault_of_the_ranks_is_placed(runs, name, stage):
    assert place(amp_guard.diff(runs / "alone", runs / name))[:3] == ("differs", 0, stage)


def test_ranks_that_have_drifted_apart_can_be_aligned(runs):
    found = amp_guard.diff(runs / "same rows", runs / "not reduced")
    assert (found.starts, *place(found)[:3]) == ((0, 0), "differs", 0, "batch")


def test_a_missing_rank_is_named(runs):
    shutil.copytree(runs / "ddp" / "rank-0-of-2", "half/rank-0-of-2")
    with pytest.raises(ValueError, match="lacks the record of rank 1 of 2"):
        amp_guard.diff(runs / "alone", "half")
