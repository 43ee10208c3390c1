"""Steps that gather from another rank. Sample 13 is in row 2 of rank 1's batch."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from amp_guard import GuardWarning
from tests.batches.clips import Clips
from tests.support import FORWARD, caught, net
from tests.watch.ranks import run_on_two_ranks


def gather(tensor):
    dist.all_gather(parts := [torch.zeros_like(tensor) for _ in range(2)], tensor.detach())
    return parts


def gather_objects(value):
    dist.all_gather_object(parts := [None, None], value)
    return parts


def logs_its_loss(model, x):
    gather_objects({"loss": (loss := model(x).mean()).detach()})
    return loss


def contrastive(model, x):
    parts = gather(own := model(x))
    parts[dist.get_rank()] = own
    return (own @ torch.cat(parts).T).logsumexp(1).mean()


def swaps_batches(model, x):
    return model(gather(x)[1 - dist.get_rank()]).mean()


def swaps_objects(model, x):
    return model(gather_objects(x)[1 - dist.get_rank()]).mean()


EXPECTED = {
    logs_its_loss: [1, "log", [13], []],
    contrastive: [1, "log", [13], []],
    swaps_batches: [0, "log", [], []],
    swaps_objects: [0, "log", [], []],
}


def fail(loss, depth):
    model, data = torch.nn.parallel.DistributedDataParallel(net()), Clips({13: FORWARD})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with warnings.catch_warnings(record=True) as said, caught(depth=depth, max_dumps=0) as error:
        for batch in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
            loss(model, batch["x"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    found, notices = error.value.incident, [w for w in said if w.category is GuardWarning]
    return found.rank, found.op, [each.index for each in found.samples], list(map(str, notices))


def main():
    return {loss.__name__: [fail(loss, "step"), fail(loss, "op")] for loss in EXPECTED}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(main, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("loss", EXPECTED)
def test_the_op_is_named_and_only_rows_of_the_ranks_own(ranks, loss):
    assert [rank[loss.__name__] for rank in ranks] == [[EXPECTED[loss]] * 2] * 2
