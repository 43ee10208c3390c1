"""Starts real processes on gloo."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BLAME = {"forward": ["forward", "log", "", "log"], "backward": ["backward", "sqrt", "root", "pole"]}


def fault_plan(runs):
    """For `stacks_worker.py`: each run healthy, and with each fault raised and skipped."""
    plan = {name: ("run", run) for name, run in runs.items()}
    for name, run in runs.items():
        for fault in BLAME:
            faulty = run | {"fault": fault}
            plan[f"{name} {fault}"] = "run", faulty
            plan[f"{name} {fault} skipped"] = "run", faulty | {"options": {"skip_bad_steps": 1}}
    return plan


def launch(arguments, folder):
    path = os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            errors = job.communicate(timeout=240)[1]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            pytest.fail(f"the job hung:\n{job.communicate()[1][-3000:]}")
    return job.returncode, errors


def run_job(plan, ranks, folder, worker="worker.py"):
    (folder / "plan.json").write_text(json.dumps(plan))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    code, errors = launch(
        [*torchrun, f"--nproc-per-node={ranks}", HERE / worker, "plan.json", folder], folder
    )
    assert code == 0, errors[-6000:]
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in plan}
