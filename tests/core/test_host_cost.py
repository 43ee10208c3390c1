"""The Python calls that the guard adds to a healthy step.

On a GPU they are most of its cost, and unlike a time, their number is the same on every machine.
Before raising a cap, see what the new calls do to `python -m benchmarks.host`.
"""

import contextlib
import gc
import sys
from collections import Counter
from functools import partial
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import amp_guard
from amp_guard import measure

# A model's first 64 calls are watched for the state that a replay needs.
WARM_UP, STEPS = 64, 64
PATHS = {"cpu": contextlib.nullcontext, "deferred": measure.defer_on_cpu}


def mlp(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.Tanh())))


def training(layers, kind=torch.optim.Adam, wrap=lambda model: model):
    model, x = wrap(mlp(layers)), torch.ones(4, 8)
    optimizer = kind(model.parameters())

    def step():
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_with_a_scaler_and_clipping(layers):
    model, x = mlp(layers), torch.ones(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=16)

    def step():
        scaler.scale(F.mse_loss(model(x), x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def training_with_a_moving_average(layers):
    model, average, x = mlp(layers), mlp(layers).requires_grad_(False), torch.ones(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    pairs = list(zip(average.parameters(), model.parameters(), strict=True))

    def step():
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, weight in pairs:
                mean.lerp_(weight, 0.1)

    return step


def inference(layers):
    model, x = mlp(layers).eval(), torch.ones(4, 8)

    def step():
        with torch.no_grad():
            model(x)

    return step


def calls_in(step):
    """How often each Python function is entered. A generator counts each time that it resumes."""
    calls = Counter()

    def count(frame, event, argument):
        if event == "call":
            calls[frame.f_code.co_qualname] += 1

    # A collection would run the callbacks of other tests' garbage.
    collecting, profiler = gc.isenabled(), sys.getprofile()
    gc.disable()
    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(profiler)
        if collecting:
            gc.enable()
    return calls


def added_calls(workload, path, layers):
    """For each of many steps, the guarded one's calls less the unguarded one's."""
    runs = []
    for block in (contextlib.nullcontext, amp_guard.check):
        step = workload(layers)
        with PATHS[path](), block():
            for _ in range(WARM_UP):
                step()
            runs.append([calls_in(step) for _ in range(STEPS)])
    for plain, guarded in zip(*runs, strict=True):
        guarded.subtract(plain)
    return runs[1]


def typical(steps):
    return sorted(steps, key=Counter.total)[len(steps) // 2]


# About 10% above what each takes, where results come at once and where they are read back later.
CAPS = {
    training: {"cpu": 153, "deferred": 228},
    training_with_a_scaler_and_clipping: {"cpu": 241, "deferred": 327},
    inference: {"cpu": 35, "deferred": 92},
}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch adds calls under a mode")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("workload", CAPS)
def test_a_healthy_step_adds_few_calls(workload, path):
    steps = added_calls(workload, path, layers=2)
    # The mean, so that what is done only now and then counts too.
    mean = fmean(map(Counter.total, steps))
    assert 0 < mean <= CAPS[workload][path], typical(steps).most_common(20)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("workload", CAPS)
def test_a_deeper_model_adds_only_one_question_for_each_module(workload, path):
    shallow, deep = (typical(added_calls(workload, path, layers)) for layers in (2, 20))
    # The wrapper of `Module.__call__` takes the place of torch's own, but has to ask this first.
    asked = deep.pop("is_dynamo_compiling", 0) - shallow.pop("is_dynamo_compiling", 0)
    assert asked <= len(mlp(20)) - len(mlp(2))
    for name in "have_memory", "Table.point_at":  # These follow where the allocator puts gradients.
        deep[name] = shallow[name] = 0
    assert deep.total() <= shallow.total(), (deep - shallow).most_common(20)


def calls_for_each_parameter(workload):
    """Less those of the modules, of which there are as many."""
    shallow, deep = (typical(added_calls(workload, "deferred", layers)) for layers in (2, 12))
    return (deep.total() - shallow.total()) / 20 - 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch adds calls under a mode")
def test_a_moving_average_adds_few_calls_for_each_parameter():
    assert 0 < calls_for_each_parameter(training_with_a_moving_average) <= 31


def test_an_optimizer_whose_state_is_scanned_adds_one_call_for_each_parameter():
    assert calls_for_each_parameter(partial(training, kind=torch.optim.Adagrad)) <= 1.2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older DTensor's own calls vary by run")
def test_fsdp2_adds_no_question_for_each_parameter():
    def sharded(layers):
        return training(layers, wrap=fully_shard)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shallow, deep = (typical(added_calls(sharded, "deferred", layers)) for layers in (2, 7))
    finally:
        dist.destroy_process_group()
    # Each op on a DTensor passes the wrapper that finds compiled functions.
    grown = {name.rpartition(".")[2] for name, calls in (deep - shallow).items() if calls > 1}
    assert grown <= {"switch", "_call_module", "is_dynamo_compiling"}
