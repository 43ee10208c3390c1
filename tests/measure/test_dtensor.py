"""DTensors on a 2 x 2 mesh of CPU ranks."""

import subprocess
import sys

import pytest
import torch

_RANKS = """
import dataclasses, datetime, math, os, sys, traceback, pytest, torch
import numpy as np
import torch._dynamo  # or each rank would import it
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from amp_guard import all_finite, has_inf, has_nan, measure, tensor_stats

def check(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(15.0).reshape(3, 5) - 4
    whole[2, 4] = math.nan
    layouts = [Shard(0), Shard(1)], [Replicate(), Shard(0)], [Replicate()] * 2, [Shard(0)] * 2
    shared = [distribute_tensor(whole, mesh, layout) for layout in layouts]
    shared.append(DTensor.from_local(whole / 2, mesh, [Partial(), Replicate()]))
    expected = dataclasses.astuple(tensor_stats(whole))
    for stats in tensor_stats([*shared, whole]):
        assert dataclasses.astuple(stats) == pytest.approx(expected)
    for tensor in shared:
        assert (all_finite(tensor), has_nan(tensor), has_inf(tensor)) == (False, True, False)

    addends = DTensor.from_local(torch.tensor([3e38]), mesh, [Partial(), Replicate()])
    assert has_inf(addends)
    assert measure.scan_peaks([addends]).finite
    assert math.isnan(measure.peak(shared[0])) == (rank == 3)
    assert measure.scan_stats([shared[3]]).stats(0).numel == (0 if rank == 3 else 5)
    plan = measure.ScanPlan()
    for scale in 1, 2:
        mixed = [scale * tensor for tensor in (*shared, whole[0])]
        expected = measure.scan_norms([t.to_local() for t in mixed[:-1]] + mixed[-1:])
        np.testing.assert_array_equal(plan.norms(mixed).rows, expected.rows)
    one = distribute_tensor(torch.tensor([-3.0]), mesh, [Shard(0), Replicate()])
    assert measure.scan_value(one).value == (-3 if rank < 2 else 0)

    with measure.defer_on_cpu():
        scans = [plan.peaks(shared[:1]), measure.scan_value(one)]
        total = measure.summarize(scans, {}, {}, False, "cpu")
        assert (total[0] != 0) == (rank == 3)
        dist.all_reduce(total)
        assert measure.scan_of(total).rows.ravel()[0] != 0

torch.set_num_threads(1)
tensor_stats(torch.ones(1)), all_finite([torch.ones(1)])  # load the kernels once for all
children = []
for rank in range(4):
    if (child := os.fork()) == 0:
        try:
            patience = datetime.timedelta(seconds=60)
            dist.init_process_group("gloo", sys.argv[1], patience, world_size=4, rank=rank)
            check(rank)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and a loopback named lo")
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_public_functions_see_the_whole_and_scans_the_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", _RANKS, f"file://{tmp_path}/rendezvous"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
