"""The user's code keeps its state through a healthy replay, whatever leads the step to it."""

import contextlib
import contextvars
import functools
import gc
import random
import signal
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import amp_guard

CALLS = 0


def closure():
    count, seen, rng = 0, [], np.random.default_rng(0)

    def use():
        nonlocal count
        count += 1
        seen.append(rng.random())

    return use, lambda: (count, seen)


def global_counter():
    global CALLS
    CALLS = 0

    def use():
        global CALLS
        CALLS += 1

    return use, lambda: CALLS


class Meter:
    def __init__(self):
        self.count, self.seen = 0, []

    def __call__(self):
        self.count += 1
        self.seen.append(self.count)


def callable_object():
    meter = Meter()
    return meter, lambda: vars(meter)


def builtin_method():
    generator = random.Random(0)
    return generator.random, generator.getstate


def seed_sequences():
    seeds, rng = np.random.SeedSequence(0), np.random.default_rng(0)

    def read():
        return [each.n_children_spawned for each in (seeds, rng.bit_generator.seed_seq)]

    return lambda: seeds.spawn(1) + rng.spawn(1), read


def thread_and_context():
    local, variable = threading.local(), contextvars.ContextVar("count", default=0)
    local.count = 0

    def use():
        local.count += 1
        variable.set(variable.get() + 1)

    return use, lambda: (local.count, variable.get())


STATES = [
    closure,
    global_counter,
    callable_object,
    builtin_method,
    seed_sequences,
    thread_and_context,
]


class Calling(nn.Linear):
    def forward(self, x, use=None):
        if use is not None:
            use()
        return super().forward(x)


def as_argument(use):
    return lambda model, x: model(x, use)


def in_a_hook_on_an_output(use):
    def forward(model, x):
        out = model(x)
        out.register_hook(lambda gradient: use() and None)
        return out

    return forward


def in_a_custom_function(use):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            use()
            return gradient

    return lambda model, x: Probe.apply(model(x))


def behind_a_library(use):
    """No search of the model's objects gets past the cache."""
    hidden = functools.lru_cache(maxsize=0)(lambda: use())
    return lambda model, x: model(x, hidden)


def many_references_away(use):
    for _ in range(8):
        use = functools.partial(lambda inner: inner(), use)
    return as_argument(use)


ROUTES = [
    as_argument,
    in_a_hook_on_an_output,
    in_a_custom_function,
    behind_a_library,
    many_references_away,
]


def train(forward, block):
    torch.manual_seed(0)
    model = Calling(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with block as guard:
        for _ in range(3):
            forward(model, torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return guard


def states_without_and_with_an_audit(state, route):
    for block in contextlib.nullcontext(), amp_guard.check(audit_steps=1):
        use, read = state()
        train(route(use), block)
        yield read()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("state", STATES)
def test_state_is_put_back(state, route):
    plain, audited = states_without_and_with_an_audit(state, route)
    assert audited == plain


def test_so_it_is_after_the_heap_has_been_frozen():
    def frozen(use):
        forward = behind_a_library(use)
        gc.freeze()
        return forward

    try:
        plain, audited = states_without_and_with_an_audit(callable_object, frozen)
    finally:
        gc.unfreeze()
    assert audited == plain


def test_a_list_that_collects_gradients_gets_one_for_each_step():
    gradients = []

    def forward(model, x):
        out = model(x)
        out.register_hook(gradients.append)
        return out

    train(forward, amp_guard.check(audit_steps=1))
    assert len(gradients) == 3


def test_a_hook_that_draws_its_own_noise_is_not_taken_for_a_wrong_gradient():
    rng = np.random.default_rng(0)

    def forward(model, x):
        out = model(x)
        out.register_hook(lambda gradient: gradient * rng.random())
        return out

    with warnings.catch_warnings(action="ignore", category=amp_guard.GuardWarning):
        assert train(forward, amp_guard.check(audit_steps=1)).alerts == []


def test_what_a_signal_handler_does_during_a_replay_is_kept(sandbox):
    received = []

    def handler(*args):
        received.append(args[0])
        (sandbox / "checkpoint").write_text("saved")

    def interrupt():
        is_replay = torch._C._len_torch_dispatch_stack() > 0
        if is_replay and not (sandbox / "checkpoint").exists():
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        train(as_argument(interrupt), amp_guard.check(audit_steps=1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert received == [signal.SIGUSR1]
    assert (sandbox / "checkpoint").read_text() == "saved"
