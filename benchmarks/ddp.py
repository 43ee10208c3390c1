"""The reference step under DDP on two gloo ranks, with the guard over without.

torchrun --standalone --nproc-per-node 2 -m benchmarks.ddp [--dtype bfloat16] [--rounds N]
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.step import (
    DTYPES,
    add_dtype,
    add_lengths,
    compare_steps,
    gpt2,
    keep_freed_memory,
    table,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_dtype(parser)
    add_lengths(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    dist.init_process_group("gloo")
    trainee = gpt2(DTYPES[args.dtype])
    trainee.model = DistributedDataParallel(trainee.model)
    candidates = {"unguarded": trainee.unguarded(), "default": trainee.guarded()}
    timings = compare_steps(
        candidates, rounds=args.rounds, steps=args.steps, synchronize=dist.barrier
    )
    if dist.get_rank() == 0:
        print(table(timings, args.rounds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
