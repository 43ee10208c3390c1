"""Tensors with no memory of their own, as quantizing libraries make them, in each role.

An op that bypasses such a tensor's `__torch_dispatch__` reads a null pointer.
"""

import contextlib
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import amp_guard
from tests.spikes.runs import FAULT, Run, adam, data, multiply_rate, perceptron, with_bad_rows
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("sandbox")


class Wrapped(torch.Tensor):
    """Its copies and views are wrapped too; all other results are plain."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        if func._schema.is_mutable:
            return args[0]
        keeps = func.is_view or func is torch.ops.aten.clone.default
        return tree_map_only(torch.Tensor, cls, result) if keeps else result

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapped(tensors["inner"])

    def __repr__(self):
        return "Wrapped"


class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Wrapped(x * 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Wrapping(nn.Module):
    def forward(self, x):
        return Wrap.apply(x) + 0


def as_batches(batches):
    return Run([[Wrapped(x), Wrapped(y)] for x, y in batches], optimizer=adam)


def as_activations(batches):
    return Run(batches, perceptron(Wrapping()), adam)


def as_frozen_weight(batches):
    model = perceptron()
    model[0].weight = nn.Parameter(Wrapped(model[0].weight.detach()), requires_grad=False)
    return Run(batches, model, adam)


def as_buffer(batches):
    model = perceptron()
    model[0].register_buffer("gain", Wrapped(torch.ones(16)))
    model[0].forward = lambda x: F.linear(x, model[0].weight, model[0].bias) * model[0].gain
    return Run(batches, model, adam)


def as_optimizer_state(batches):
    def wrap(run):
        for state in run.optimizer.state.values():
            state.update({key: Wrapped(state[key]) for key in ("exp_avg", "exp_avg_sq")})

    return Run(batches, optimizer=adam).at(1, wrap)


ROLES = pytest.mark.parametrize(
    "role", [as_batches, as_activations, as_frozen_weight, as_buffer, as_optimizer_state]
)


@contextlib.contextmanager
def notices_allowed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", amp_guard.GuardWarning)
        yield


@ROLES
@pytest.mark.parametrize(
    "options",
    [{"depth": "op"}, {"recover": 2}, {"audit_steps": [3], "log_layers": True}],
    ids=lambda options: next(iter(options)),
)
def test_a_healthy_run_is_unchanged(role, options):
    expected, run = role(data(20)).train(), role(data(20))
    with notices_allowed():
        assert run.incidents(**options) == []
    assert_same(run.model[-1].state_dict(), expected.model[-1].state_dict())


@ROLES
def test_a_nan_is_named_and_dumped(role, depth):
    batches = data(6)
    batches[4][0][2] = math.nan
    with notices_allowed():
        [incident] = role(batches).incidents(depth=depth, max_dumps=1)
    assert (incident.step, incident.phase) == (4, "input")
    assert amp_guard.load_dump(incident.dump).incident.step == 4


@ROLES
def test_finite_harm_is_repaired(role):
    run = role(with_bad_rows(data(100))).at(FAULT + 10, multiply_rate(1000))
    run.at(FAULT + 11, multiply_rate(0.001))
    run.at(FAULT + 20, lambda run: run.model[-1].weight.data.mul_(2.0**20))
    with notices_allowed():
        incidents = run.incidents(recover=3)
    # A step cannot be dropped if its buffers could not be copied.
    early = "rollback" if role is as_buffer else "skip"
    assert [each.remedy for each in incidents] == [early, early, "rollback"]
