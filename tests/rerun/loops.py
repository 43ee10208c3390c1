"""Loops that fail on one clip, and helpers that run them with and without `from_dump`."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader

import amp_guard
from tests.rerun.scripts.parts import Clips, Model
from tests.support import assert_same, caught

SEED, OTHER_SEED, MENDED = 4, 5, 1e-3


def train(floor=0.0, *, model=None, batches=None, every=1, before=None, **options):
    model = model or Model(floor, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(Clips(), 4, shuffle=True)
    if before is not None:
        before(model, loader)
    for number, batch in enumerate(batches(loader) if batches else loader, 1):
        noise = 1 + torch.rand(())
        model(batch["x"] * noise, batch["labels"])["loss"].backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def failed(run, seed=SEED, **options):
    """The dump of the fault that `run` comes to."""
    gc.collect()
    torch.manual_seed(seed)
    with caught(**options) as info:
        run()
    dump = amp_guard.load_dump(info.value.incident.dump)
    del info
    gc.collect()
    return dump


def assert_fails_alike(run, dump, **options):
    again = failed(run, OTHER_SEED, from_dump=dump.path, **options)
    assert again.incident.headline == dump.incident.headline
    assert again.incident.line == dump.incident.line
    assert_same(again.tensors["input 0"], dump.tensors["input 0"])
    return again


def stopped(run, dump, **options):
    """The exit status."""
    torch.manual_seed(OTHER_SEED)
    with pytest.raises(SystemExit) as info, amp_guard.check(from_dump=dump.path, **options):
        run()
    code = info.value.code
    del info
    gc.collect()
    return code


def refused(run, dump, words):
    with pytest.raises(ValueError, match=words), amp_guard.check(from_dump=dump.path):
        run()
    gc.collect()
