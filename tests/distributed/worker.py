"""One rank of a real job. It runs the named scenarios in turn, and writes what each came to."""

import contextlib
import gc
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import amp_guard
from amp_guard.vocabulary.notices import forget_warnings
from tests.support import BACKWARD, FORWARD, batches, line_of, net

FAULTS = {"forward": FORWARD, "backward": BACKWARD}


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own refuses CPU tensors. Like it, this talks to the other ranks in both passes."""

    def forward(self, x):
        return x - all_reduce(x.mean(0)) / dist.get_world_size()


def wrap(kind, model):
    if kind == "ddp":
        return DistributedDataParallel(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.first, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, data, accumulate=1, scaled=False, adam=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **(adam or {}))
    scaler = torch.amp.GradScaler("cpu", init_scale=float(scaled or 1), enabled=bool(scaled))
    for number, (x, y) in enumerate(data, 1):
        syncs = number % accumulate == 0 or not hasattr(model, "no_sync")
        with contextlib.nullcontext() if syncs else model.no_sync():
            scaler.scale(F.mse_loss(model(x), y)).backward()
        if number % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole]).tolist()


def own_batches(fault=None, count=6):
    """The last rank's third batch is the bad one."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    return batches(count, {2: FAULTS[fault]} if fault and is_last else {}, seed=dist.get_rank())


def outcome(guard, work):
    raised = False
    try:
        with guard:
            work()
    except amp_guard.NumericsError:
        raised = True
    return {
        "raised": raised,
        "incidents": [
            [i.step, i.rank, i.phase, i.op, i.module, i.file and line_of(i), i.skipped]
            for i in guard.incidents
        ],
        "dumps": [i.dump for i in guard.incidents],
        "metrics": guard.metrics(),
    }


def fault(kind, fault, sync_norm=False, accumulate=1, scaled=False, **options):
    model, data = wrap(kind, net()), own_batches(fault)
    if sync_norm:
        model.module.norm = CpuSyncBatchNorm(8, affine=False, track_running_stats=False)
    result = outcome(amp_guard.check(**options), lambda: train(model, data, accumulate, scaled))
    if not result["raised"]:
        plain = wrap(kind, net())
        start = 2 - 2 % accumulate
        train(
            plain, data[:start] + data[start + accumulate :] if fault else data, accumulate, scaled
        )
        result["weights"], result["expected"] = weights(model), weights(plain)
    return result


def collectives(kind):
    model, data = wrap(kind, net()), own_batches(count=5)
    guard = amp_guard.check()
    names = ("all_reduce", "all_gather_object", "broadcast_object_list")
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, n, wraps=getattr(dist, n))) for n in names
        ]
        outcome(guard, lambda: train(model, data))
    plain, norms = wrap(kind, net()), []
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for x, y in data:
        optimizer.zero_grad()
        F.mse_loss(plain(x), y).backward()
        norms.append(nn.utils.get_total_norm([p.grad for p in plain.parameters()]))
        optimizer.step()
    norm = norms[-1].full_tensor() if kind == "fsdp" else norms[-1]
    return {
        "calls": [spy.call_count for spy in spies],
        "bytes": max(call.args[0].nbytes for call in spies[0].call_args_list),
        "norms": [guard.metrics()["grad_norm"], norm.item()],
    }


def bad_update(kind):
    model, data = wrap(kind, net()), own_batches()
    # Some rows get no gradient at all, and without an epsilon Adam makes 0 / 0 of that.
    data = [(x * torch.tensor([1.0, 1, 1, 0]), y) for x, y in data]
    return outcome(amp_guard.check(), lambda: train(model, data, adam={"eps": 0}))


def watch(action):
    model, data = wrap("ddp", net()), own_batches()
    if dist.get_rank() == 1:
        data[2][1].mul_(1000)
    watches = [amp_guard.Watch("too_large", target="loss", action=action, max_gt=1e5)]
    result = outcome(amp_guard.check(watch=watches), lambda: train(model, data))
    return result | {"weights": weights(model)}


def validation():
    model, data = wrap("ddp", net()), own_batches("forward")

    def work():
        train(model, own_batches(count=2))
        with torch.no_grad():
            for x, _ in data:
                model.eval()(x)

    return outcome(amp_guard.check(level=1), work)


def outlived_validation():
    """Only the last rank validates, and its bad output is read as the ranks agree on a step."""
    inner = net()
    model = wrap("ddp", inner)

    def work():
        train(model, own_batches(count=2))
        if dist.get_rank() == dist.get_world_size() - 1:
            with torch.no_grad():
                for x, _ in own_batches("forward", count=3):
                    inner.eval()(x)
        train(model.train(), own_batches(count=2))

    return outcome(amp_guard.check(skip_bad_steps=1), work) | {"weights": weights(model)}


def uneven():
    model = wrap("ddp", net())

    def work():
        with model.join():
            train(model, own_batches(count=3 + 2 * dist.get_rank()))

    return outcome(amp_guard.check(), work)


def one_rank(sync_ranks):
    model = wrap("ddp", net()) if sync_ranks else net()
    guard = amp_guard.check(enabled=dist.get_rank() == 1, sync_ranks=sync_ranks)
    with mock.patch.dict(os.environ, AMP_GUARD_RANK_TIMEOUT="0.5"):
        try:
            data = own_batches(count=1) if sync_ranks else own_batches("backward")
            return outcome(guard, lambda: train(model, data))
        except RuntimeError as error:
            return {"error": str(error)}


def apart(kind):
    """Updates that only some ranks make. Returns the weights with the guard and without it."""

    def work():
        model, probe = wrap("ddp", net()) if kind == "probe" else net(), net(1)
        for _ in range(2):
            train(model, own_batches(count=2 if kind == "probe" else 2 + dist.get_rank()))
            if kind == "probe" and dist.get_rank() == 0:
                train(probe, own_batches(count=2))
            for parameter in model.parameters() if kind == "local_sgd" else ():
                dist.all_reduce(parameter.data)
                parameter.data /= 2
        found.append(weights(model) + weights(probe))

    found = []
    work()
    return outcome(amp_guard.check(), work) | {"weights": found}


def exchanged(way, depth):
    """The last rank makes or loads a NaN, and hands it to the first, which computes on with it."""
    model, last = DistributedDataParallel(nn.Linear(4, 4)), dist.get_world_size() - 1
    optimizer, is_last = torch.optim.SGD(model.parameters(), lr=0.01), dist.get_rank() == last
    data = torch.ones(4, 4, 4)
    data[2, 0, 0] = 1 if not is_last else torch.nan if way == "broadcast_data" else -1

    def work():
        for x in data:
            x = x if way == "broadcast_data" else x.log()  # log
            if way == "send":
                dist.send(x, 0) if is_last else dist.recv(x, last)
            elif way != "all_gather":
                dist.broadcast(x, last)
            out = model(x)
            others = torch.cat(all_gather(out)) if way == "all_gather" else out
            (out @ others.T).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return outcome(amp_guard.check(depth=depth, max_dumps=0), work)


def power_sgd():
    model = DistributedDataParallel(net())
    model.register_comm_hook(
        PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0), powerSGD_hook
    )
    guard = amp_guard.check(skip_bad_steps=3, max_dumps=0)
    result = outcome(guard, lambda: train(model, own_batches("forward")))
    return result | {"notes": guard.incidents[0].notes}


def sharded_state():
    model = DistributedDataParallel(nn.Linear(16, 16))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)

    def work():
        for gain in (1, 1, 1e25, 1):
            optimizer.zero_grad()
            (model(torch.ones(16)).sum() * gain).backward()
            optimizer.step()

    guard = amp_guard.check(max_dumps=0)
    return outcome(guard, work) | {"harmed": guard.incidents[0].harmed_names}


def from_meta():
    def work():
        with torch.device("meta"):
            model = net()
        wrap("fsdp", model).to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.1)
        train(model, own_batches())

    return outcome(amp_guard.check(), work)


def main(scenarios, plan, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = {}
    for name, (scenario, arguments) in json.loads(Path(plan).read_text()).items():
        forget_warnings()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", amp_guard.GuardWarning)
            results[name] = scenarios[scenario](**arguments)
        ours = (w for w in said if w.category is amp_guard.GuardWarning)
        results[name]["notices"] = [str(w.message) for w in ours]
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
        # The guard's searches and DeepSpeed's collections need not look through the libraries.
        gc.collect()
        gc.freeze()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
