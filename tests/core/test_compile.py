import warnings

import pytest
import torch
import torch.nn.functional as F

import amp_guard
from tests.support import BACKWARD, FORWARD, assert_same, batches, caught, line_of, net, train


class Backend:
    """Counts the graphs that are compiled, and the runs of compiled code."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def wrapped(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def in_parts(model, backend):
    model.root.compile(backend=backend, fullgraph=True)
    return model


def forward_only(model, backend):
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    return model


WAYS = pytest.mark.parametrize("compiled", [wrapped, in_place, in_parts, forward_only])


@WAYS
@pytest.mark.parametrize("guard_each_step", [False, True])
def test_a_compiled_model_stays_compiled(compiled, guard_each_step):
    backend, data = Backend(), batches(12)
    model = compiled(net(norm=True), backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with warnings.catch_warnings(record=True) as said:
        losses = train(model, data[:1], optimizer)
        warnings.simplefilter("always")
        said.clear()
        for chunk in [[batch] for batch in data[1:11]] if guard_each_step else [data[1:11]]:
            with amp_guard.check():
                losses += train(model, chunk, optimizer)
        losses += train(model, data[11:], optimizer)
    assert backend.graphs <= 2
    assert (backend.runs, [str(w.message) for w in said]) == (12, [])
    assert_same(losses, train(net(norm=True), data))


@WAYS
@pytest.mark.parametrize(("fault", "line"), [(FORWARD, "log"), (BACKWARD, "pole")])
def test_the_replay_runs_eagerly_and_compiled_code_comes_back(compiled, fault, line):
    backend = Backend()
    model = compiled(net(), backend)
    with amp_guard.check(skip_bad_steps=1) as guard:
        train(model, batches(bad={2: fault}))
    assert [(line_of(found), found.module) for found in guard.incidents] == [
        (line, "root" if line == "pole" else "")
    ]
    assert (backend.graphs, backend.runs) == (1, 6)


def test_op_depth_runs_eagerly_and_only_while_it_is_on():
    backend = Backend()
    model = wrapped(net(), backend)
    with caught(depth="op") as info:
        train(model, batches(bad={2: BACKWARD}))
    assert (info.value.incident.module, backend.runs) == ("root", 0)
    model.zero_grad()
    train(model, batches(2))
    assert backend.runs == 2


def test_module_depth_says_that_it_cannot_see_inside():
    backend = Backend()
    notice = pytest.warns(amp_guard.GuardWarning, match="inside compiled code")
    with notice, amp_guard.check(depth="module"):
        train(wrapped(net(), backend), batches(3))
    assert (backend.graphs, backend.runs) == (1, 3)


def test_a_graph_break_gets_no_company():
    def graphs(guard):
        backend, model = Backend(), net()
        model.root.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        with guard:
            train(torch.compile(model, backend=backend), batches(4))
        return backend.graphs, backend.runs

    assert graphs(amp_guard.check()) == graphs(amp_guard.check(enabled=False))


@pytest.mark.parametrize(("fault", "line"), [(FORWARD, "log"), (BACKWARD, "pole")])
def test_a_compiled_function_around_the_model(fault, line):
    backend, model = Backend(), net(norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.compile(backend=backend, fullgraph=True)
    def loss_of(x, y):
        return F.mse_loss(model(x), y)

    with amp_guard.check(skip_bad_steps=1) as guard:
        for x, y in batches(bad={2: fault}):
            optimizer.zero_grad()
            loss_of(x, y).backward()
            optimizer.step()
    assert [(found.step, found.skipped, line_of(found)) for found in guard.incidents] == [
        (2, True, line)
    ]
    assert (backend.graphs, backend.runs) == (1, 6)
    assert amp_guard.all_finite(model.state_dict())


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_optimizer_step_is_still_guarded(whole_step):
    def run(data, guard):
        backend, model = Backend(), net(norm=True)
        optimizer = torch.optim.Adam(model.parameters())
        update = torch.compile(lambda: optimizer.step(), backend=backend, disable=whole_step)

        @torch.compile(backend=backend, disable=not whole_step)
        def step(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            update()

        with guard:
            for x, y in data:
                step(x, y)
        return model.state_dict(), backend.graphs

    data, guard = batches(bad={3: BACKWARD}), amp_guard.check(skip_bad_steps=1)
    never = data[:3] + data[4:]
    plain = run(never, amp_guard.check(enabled=False))
    assert_same(run(never, amp_guard.check()), plain)
    assert_same(run(data, guard)[0], plain[0])
    assert [(i.step, line_of(i), i.skipped) for i in guard.incidents] == [(3, "pole", True)]


def test_aot_autograd_keeps_its_results():
    def run(guard):
        torch.compiler.reset()
        model = torch.compile(net(norm=True, dropout=0.2), backend="aot_eager", fullgraph=True)
        with guard:
            return train(model, batches(4), dtype=torch.bfloat16), model.state_dict()

    assert_same(run(amp_guard.check()), run(amp_guard.check(enabled=False)))
