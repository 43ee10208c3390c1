"""Runs a test module's function on two gloo ranks, and returns what each returned."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def run_on_two_ranks(function, folder):
    root = Path(__file__).parents[2]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(root)}
    command = [sys.executable, __file__, function.__code__.co_filename, function.__name__]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=folder, env=env) for rank in range(2)]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


if __name__ == "__main__":
    import torch.distributed as dist

    file, name, rank = sys.argv[1:]
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
    Path(f"{rank}.json").write_text(json.dumps(runpy.run_path(file)[name]()))
    dist.barrier()
    dist.destroy_process_group()
