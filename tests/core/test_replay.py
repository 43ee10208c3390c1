import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_guard
from tests.corpus.grading import fail, load
from tests.support import BACKWARD, FORWARD, assert_same, batches, caught, line_of, net, train


class Counting(nn.Module):
    """Every kind of side effect that a forward pass can have."""

    def __init__(self):
        super().__init__()
        self.net = net(norm=True, dropout=0.5)
        self.calls, self.log, self.total = 0, [], torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.log.append(random.random() + np.random.rand())
        self.total += 1
        return self.net(x)


@pytest.mark.parametrize("fault", [FORWARD, BACKWARD])
def test_a_replay_leaves_no_trace(fault):
    def run(**options):
        random.seed(0)
        np.random.seed(0)
        model, running = Counting(), torch.zeros(())
        with amp_guard.check(level=1, **options) as guard:
            for x, y in batches(3, {2: fault}):
                loss = F.mse_loss(model(x) + torch.randn(2), y)
                running += 1
                loss.backward()
        gradients = [p.grad for p in model.parameters()]
        generators = torch.get_rng_state(), random.random(), np.random.rand()
        effects = model.calls, model.log, model.total, running
        return guard, (model.state_dict(), gradients, generators, effects)

    guard, guarded = run()
    assert [found.found_by for found in guard.incidents] == ["replay"]
    assert_same(guarded, run(enabled=False)[1])


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_that_depends_on_dropout_is_reproduced(seed):
    class Unlucky(nn.Linear):
        def forward(self, x):
            return 1 / F.dropout(super().forward(x), 0.05)  # here

    torch.manual_seed(seed)
    with caught() as info:
        train(Unlucky(4, 2), batches(60), torch.optim.SGD([nn.Parameter(torch.zeros(1))]))
    assert (line_of(info.value.incident), info.value.incident.notes) == ("here", [])


def test_the_replay_starts_from_the_buffers_of_before_the_step():
    class Countdown(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("left", torch.tensor(3.0))

        def forward(self, x):
            self.left -= 1
            return super().forward(x) / self.left  # here

    with caught() as info:
        train(Countdown(), batches())
    assert (info.value.incident.step, line_of(info.value.incident)) == (2, "here")


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("fault", "line"), [(FORWARD, "log"), (BACKWARD, "pole")])
def test_checkpointing_outside_any_module(depth, reentrant, fault, line):
    model, ((x, y),) = net(dropout=0.1), batches(1, {0: fault})
    with caught(depth=depth) as info:
        F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y).backward()
    assert line_of(info.value.incident) == line


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.by, None  # here


class ReverseWithSetup(Reverse):
    @staticmethod
    def forward(x, by):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.by = inputs[1]


@pytest.mark.parametrize("function", [Reverse, ReverseWithSetup])
def test_a_custom_function_in_loss_code(depth, function):
    with caught(depth=depth) as info:
        function.apply(net()(torch.randn(2, 4)), 0.0).sum().backward()
    assert (info.value.incident.phase, line_of(info.value.incident)) == ("backward", "here")


class Flaky(nn.Linear):
    """Fails at the calls in `when`, by a count that no replay can put back."""

    def __init__(self, when):
        super().__init__(4, 2)
        self.divisors = (float(call not in when) for call in range(1000))

    def forward(self, x):
        return super().forward(x) / next(self.divisors)  # here


def test_what_a_replay_cannot_reproduce_is_said_and_then_caught_live():
    model = nn.Sequential(Flaky(when={2, 6}))
    with amp_guard.check(skip_bad_steps=1) as guard:
        train(model, batches(10))
        assert torch._C._len_torch_dispatch_stack() == 0
    missed, live = guard.incidents
    assert (missed.op, missed.cause, missed.harmed_names) == (None, "unknown", ["loss"])
    assert "not reproduced" in missed.notes[0]
    assert (live.op, live.found_by, line_of(live)) == ("div", "trace", "here")


def test_live_tracing_ends():
    with amp_guard.check(skip_bad_steps=1):
        model = Flaky(when={0})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(model, batches(20), optimizer)
        assert torch._C._len_torch_dispatch_stack() == 1
        train(model, batches(1), optimizer)
        assert torch._C._len_torch_dispatch_stack() == 0


def test_module_depth_names_the_module_without_a_replay():
    with caught(depth="module") as info:
        train(
            nn.Sequential(nn.Linear(4, 4), Flaky(when={1}), nn.Tanh(), nn.LayerNorm(2)), batches()
        )
    assert (info.value.incident.op, info.value.incident.module) == (None, "1")


def test_a_model_that_writes_its_input_is_replayed_from_the_second_step_on():
    class Shifting(nn.Linear):
        def forward(self, x):
            return super().forward(x.add_(10).log())  # here

    at_once, later = batches(bad={0: FORWARD}), batches(bad={1: FORWARD})
    with caught() as info:
        train(Shifting(4, 2), at_once)
    assert "changed in place" in info.value.incident.notes[0]
    with caught() as info:
        train(Shifting(4, 2), later)
    assert line_of(info.value.incident) == "here"


def test_bad_samples_are_listed():
    data = batches(1)
    data[0][0][[2, 5], 1] = torch.nan
    with caught() as info:
        train(net(), data)
    assert "argument 0 (`x`) of Net" in info.value.incident.explanation[0]
    assert [sample.row for sample in info.value.incident.samples] == [2, 5]


@pytest.mark.parametrize("name", ["attention_scores_overflow", "t5_ffn_output_overflow"])
def test_the_printed_call_cures_the_overflow(name):
    case = load(name)
    _, incident = fail(case)
    model, run = case.build()
    eval(incident.advice[1].strip(), {"amp_guard": amp_guard, "model": model})
    with amp_guard.check() as guard:
        assert np.isfinite(run()).all()
    assert guard.incidents == []


@pytest.mark.parametrize(
    ("broken", "advice", "cured"),
    [
        (lambda x: x.sqrt(), "torch.sqrt(x + 1e-4)", lambda x: torch.sqrt(x + 1e-4)),
        (lambda x: x.log(), "x.clamp_min(1e-4)", lambda x: x.clamp_min(1e-4).log()),
        (lambda x: (x + 1e-8).log(), "use 1e-4", lambda x: (x + 1e-4).log()),
        (
            lambda x: (1 - (x + 1).clamp(max=1 - 1e-4)).log(),
            "use 1 - 0.001",
            lambda x: (1 - (x + 1).clamp(max=1 - 0.001)).log(),
        ),
        (
            lambda x: (x + 1).acos(),
            "x.clamp(-1 + 0.001, 1 - 0.001)",
            lambda x: (x + 1).clamp(-1 + 0.001, 1 - 0.001).acos(),
        ),
        (
            lambda x: (x - 9).log1p(),
            "x.clamp(-1 + 0.001)",
            lambda x: (x - 9).clamp(-1 + 0.001).log1p(),
        ),
        (
            lambda x: x * x.masked_fill(x == 0, -torch.inf),
            "x.masked_fill(x.isinf(), 0)",
            lambda x: x * (y := x.masked_fill(x == 0, -torch.inf)).masked_fill(y.isinf(), 0),
        ),
        (
            lambda x: F.kl_div(x, x.detach() - 1, reduction="sum"),
            "log_target=True",
            lambda x: F.kl_div(x, x.detach() - 1, reduction="sum", log_target=True),
        ),
        (lambda x: x[:0].mean(), "max(x.numel(), 1)", lambda x: x[:0].sum() / max(0, 1)),
        (lambda x: (x + 300).square(), ".float()", lambda x: (x + 300).float().square()),
    ],
)
def test_following_the_advice_cures_the_fault(broken, advice, cured):
    x = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    with caught() as info:
        broken(x).sum().backward()
    assert advice in " ".join(info.value.incident.advice)
    x.grad = None
    with amp_guard.check():
        cured(x).sum().backward()
    assert amp_guard.all_finite(x.grad)


def test_float32_is_not_advised_where_it_would_overflow_too():
    with caught() as info:
        torch.full((2,), 100.0, dtype=torch.float16, requires_grad=True).exp().sum().backward()
    assert "float32 would not hold this either" in info.value.incident.advice[0]


@pytest.mark.parametrize("way", ["attribute", "hook"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_tensor_that_leaves_the_model_by_a_side_door(depth, way, dtype):
    class Router(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            self.other = scores.mean()
            self.balance = scores[x[:, 0] > -5].mean()  # here
            return scores

    model, kept, data = nn.Sequential(nn.Linear(4, 4), Router(4, 2)), {}, batches()
    model[1].register_forward_hook(lambda module, *_: kept.update(balance=module.balance * 2))
    model[0].register_forward_hook(lambda _, args, out: out * 0.01 + args[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data[2][0].fill_(-9)
    with caught(depth=depth) as info:
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
                out = model(x)
            extra = model[1].balance if way == "attribute" else kept["balance"]
            (F.mse_loss(out.float(), y) + model[1].other + 0.1 * extra).backward()
            optimizer.step()
    found = info.value.incident
    assert (found.step, found.module, line_of(found), found.notes) == (2, "1", "here", [])


def test_a_model_that_trains_itself_in_forward(depth):
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()
            self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

        def forward(self, batch):
            return train(self.net, [batch], self.optimizer)

    model, data = Learner(), batches(bad={2: FORWARD})
    with caught(depth=depth) as info:
        for batch in data:
            model(batch)
    found = info.value.incident
    assert (found.step, found.harm, line_of(found)) == (2, "loss", "log")
    assert amp_guard.all_finite(model.state_dict())


@pytest.mark.parametrize("inside", [False, True])
def test_an_error_that_a_nan_causes_gains_a_note(depth, inside):
    model, ((x, _),) = net(), batches(1, {0: FORWARD})

    def sample(logits):
        return torch.distributions.Categorical(logits=logits, validate_args=True).sample()

    if inside:
        model.register_forward_hook(lambda *call: sample(call[-1]))
    guard = amp_guard.check(depth=depth)
    with pytest.raises(ValueError, match="invalid values") as info, guard:
        sample(model(x))
    assert "aten.log made 1 inf" in info.value.__notes__[0]
    assert [line_of(found) for found in guard.incidents] == ["log"]


def test_an_error_gains_none_where_the_step_holds_no_bad_value():
    with pytest.raises(RuntimeError) as info, amp_guard.check():
        net()(batches(1, {0: FORWARD})[0][0]).nan_to_num().view(7, 7)
    assert not hasattr(info.value, "__notes__")
