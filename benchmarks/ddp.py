"""The reference step under DDP on two gloo ranks, with the guard over without.

torchrun --standalone --nproc-per-node 2 -m benchmarks.ddp
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.step import gpt2, table
from benchmarks.timing import compare

# A block of several steps, as in a real loop: its end costs one more collective.
STEPS = 2


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    trainee = gpt2()
    trainee.model = DistributedDataParallel(trainee.model)
    candidates = {
        f"{STEPS} steps, unguarded": trainee.guarded({"enabled": False}, STEPS),
        f"{STEPS} steps, check()": trainee.guarded({}, STEPS),
    }
    timings = compare(candidates, rounds=21, synchronize=dist.barrier)
    if dist.get_rank() == 0:
        print(table(timings))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
