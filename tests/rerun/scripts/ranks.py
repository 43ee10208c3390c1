"""Two ranks fail under DDP and under FSDP2, and run each step again from their dumps."""

import gc

import torch
import torch.distributed as dist
from parts import Clips, Model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import amp_guard


def build(kind, seed):
    torch.manual_seed(seed)
    model = Model()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def fail(kind, seed, **options):
    gc.collect()
    model, optimizer = build(kind, seed)
    sampler = DistributedSampler(Clips(), seed=seed)
    try:
        with amp_guard.check(dump_dir=kind, **options):
            for batch in DataLoader(Clips(), 2, sampler=sampler):
                model(batch["x"] * (1 + torch.rand(())), batch["labels"])["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
    except amp_guard.NumericsError as error:
        return amp_guard.load_dump(error.incident.dump), model, optimizer


def shards(model, optimizer):
    state = [value for each in optimizer.state.values() for value in each.values()]
    return [getattr(tensor, "_local_tensor", tensor) for tensor in [*model.parameters(), *state]]


def work(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    for kind in ("ddp", "fsdp"):
        first, *trained = fail(kind, 4)
        assert first.incident.step > 0
        fresh = build(kind, 5)
        first.restore(*fresh)
        torch.testing.assert_close(shards(*fresh), shards(*trained), rtol=0, atol=0)
        second, *_ = fail(kind, 6, from_dump=f"{kind}/step-{first.incident.step}-rank-0")
        assert second.incident.headline == first.incident.headline
        torch.testing.assert_close(second.tensors.get("input 0"), first.tensors.get("input 0"))
    dist.destroy_process_group()


torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
