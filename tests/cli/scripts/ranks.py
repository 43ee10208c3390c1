"""DDP over gloo, in which only rank 1 gets the loud batch."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from toy import make_model, train


def work(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    train(torch.nn.parallel.DistributedDataParallel(make_model()), loud=rank == 1)
    dist.destroy_process_group()
    Path(f"finished-{rank}").touch()


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(work, (Path("store").absolute().as_uri(),), nprocs=2)
    else:
        work(int(os.environ["RANK"]), "env://")
