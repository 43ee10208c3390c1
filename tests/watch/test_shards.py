"""Two real ranks: a watch on a DTensor judges the whole, and every rank gets the same hits."""

import math

import pytest
import torch
import torch.distributed as dist

from tests.watch.ranks import run_on_two_ranks


def main():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    from amp_guard.vocabulary.watchpoints import Watch
    from amp_guard.watch import Watcher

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


def test_shards_are_merged_and_replicas_count_once(tmp_path):
    first, second = run_on_two_ranks(main, tmp_path)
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
