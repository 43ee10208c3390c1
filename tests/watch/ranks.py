"""Runs a test module's function on two gloo ranks, and returns what each returned."""

import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path


def run_on_two_ranks(function, folder):
    root = Path(__file__).parents[2]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(root)}
    command = [sys.executable, __file__, function.__code__.co_filename, function.__name__]
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as job:
        try:
            assert job.wait(timeout=200) == 0
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def _run_rank(function, rank):
    import torch.distributed as dist

    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    Path(f"{rank}.json").write_text(json.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # The imports take longer than the test, so they are made once and the ranks are forked.
    import torch._dynamo
    import torch.distributed.tensor

    torch.set_num_threads(1)
    function = runpy.run_path(sys.argv[1])[sys.argv[2]]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(function, rank)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
