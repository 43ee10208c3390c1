"""Two real ranks: they agree on a watch's action, and a DTensor is judged as a whole."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import amp_guard
from amp_guard import NumericsError, Watch
from amp_guard.watch import Watcher
from tests.watch.line import Line, train
from tests.watch.ranks import run_on_two_ranks


def agreement():
    rank, results = dist.get_rank(), {}
    for action in "skip", "raise":
        model = Line()
        watch = Watch("too_large", "loss", action=action, max_gt=10)
        try:
            with amp_guard.check(watch=[watch]):
                train(nn.parallel.DistributedDataParallel(model), [1, 16 if rank else 1, 1])
            raised = None
        except NumericsError as error:
            raised = [error.incident.cause, error.incident.step, error.incident.rank]
        results[action] = [model.fc.weight.item(), raised]
    return results


def shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    whole = torch.tensor([-4.0, 0.0, 0.0, 3.0, 5.0])
    tensors = {
        "sharded": distribute_tensor(whole, mesh, [Shard(0)]),
        "replicated": distribute_tensor(whole.clone(), mesh, [Replicate()]),
        "lopsided": distribute_tensor(torch.tensor([7.0]), mesh, [Shard(0)]),
        "partial": DTensor.from_local(whole.clone(), mesh, [Partial()]),
    }
    bounds = {"range_start_inclusive": 0, "range_end_inclusive": 3}
    watcher = Watcher(
        [
            Watch("threshold", sd_gt=-1),
            Watch("range", match="*ed", range_percentage_gt=1, **bounds),
            Watch("change_too_large", match="sharded"),
        ]
    )
    names, values = list(tensors), list(tensors.values())
    watcher.observe("grads", 0, names, values)
    watcher.before_update(0, names, values)
    tensors["sharded"].to_local().mul_(1 + dist.get_rank())
    watcher.after_update(0, names, values)
    calls = []

    def gather(mine):
        calls.append(mine)
        dist.all_gather_object(everyones := [None, None], mine)
        return everyones

    hits = watcher.evaluate(gather=gather)
    found = {f"{hit.condition} {hit.name}": hit.not_evaluated or hit.value for hit in hits}
    return {**found, "collectives": len(calls)}


def main():
    return {"agreement": agreement(), "shards": shards()}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(main, tmp_path_factory.mktemp("ranks"))


def test_ranks_agree_on_a_hit_that_only_one_of_them_has(ranks):
    expected = {"skip": [62 / 64, None], "raise": [63 / 64, ["watchpoint", 1, 1]]}
    assert [rank["agreement"] for rank in ranks] == [expected, expected]


def test_shards_are_merged_and_replicas_count_once(ranks):
    first, second = (rank["shards"] for rank in ranks)
    assert first == second
    assert first == {
        "threshold sharded": pytest.approx(math.sqrt(46.8 / 4)),
        "threshold replicated": pytest.approx(math.sqrt(46.8 / 4)),
        "threshold lopsided": 0,
        "threshold partial": "its sum across ranks is still pending",
        "range sharded": 60,
        "range replicated": 60,
        "change_too_large sharded": pytest.approx(8 / 12),  # only 3 and 5 were doubled
        "collectives": 1,
    }
