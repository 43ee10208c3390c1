"""What the loop handles is its own business, and what it does not is judged at one moment."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_guard
from tests.support import BACKWARD, FORWARD, batches, caught, line_of, net, train


def by_math(out):
    return math.isnan(out.sum().item())


def by_numpy(out):
    return np.isnan(out.numpy()).any()


TESTS = {
    "isfinite": lambda out: not out.isfinite().all(),
    "of_a_sum": lambda out: torch.isnan(out.float().sum()),
    "unequal": lambda out: (out != out).any(),
    "math": by_math,
    "numpy": by_numpy,
}


@pytest.mark.parametrize("test", TESTS)
def test_an_output_that_the_loop_tests_is_no_harm(test, depth):
    model, refused = net(), 0
    with amp_guard.check(depth=depth) as guard, torch.no_grad():
        for x, _ in batches(30, {3: FORWARD, 5: FORWARD, 29: FORWARD}):
            refused += bool(TESTS[test](model(x)))
    assert (refused, guard.incidents) == (3, [])


def test_a_test_of_what_a_second_model_made_of_it_counts():
    first, second = net(), nn.Linear(2, 2)
    with amp_guard.check() as guard, torch.no_grad():
        for x, _ in batches(12, dict.fromkeys(range(12), FORWARD)):
            first(x[1:])
            assert not second(first(x)).isfinite().all()
    assert guard.incidents == []


def test_an_output_that_is_masked_out_of_a_finite_loss_is_no_harm():
    teacher, student = net().requires_grad_(False), nn.Linear(4, 2)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.01)
    with amp_guard.check() as guard:
        for x, _ in batches(4, {2: FORWARD}):
            with torch.no_grad():
                target = teacher(x)
            F.mse_loss(student(x)[1:], target[1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert guard.incidents == []


@pytest.mark.parametrize("look", [torch.Tensor.tolist, lambda out: out.mean() < 1])
def test_an_output_that_is_only_logged_is_judged_six_to_twelve_calls_later(look):
    model, done = net(), 0
    with caught() as info, torch.no_grad():
        for x, _ in batches(30, {3: FORWARD}):
            look(model(x))
            done += 1
    assert (done, line_of(info.value.incident)) == (12, "log")


def loop(model, is_bad):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(5, {2: FORWARD}):
        loss = F.mse_loss(model(x), y)
        (loss / 2).backward()
        if not is_bad(loss, model):
            optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("is_bad", [lambda loss, _: loss.isnan(), lambda loss, _: by_math(loss)])
def test_a_loss_that_the_loop_tests_and_throws_away_is_no_harm(is_bad, depth):
    with amp_guard.check(depth=depth) as guard:
        loop(net(), is_bad)
    assert guard.incidents == []


def test_a_loss_that_is_tested_and_applied_all_the_same_is_harm():
    with caught() as info:
        loop(model := net(), lambda loss, _: loss.isnan() and False)
    assert (info.value.incident.step, info.value.incident.harm) == (2, "loss")
    assert amp_guard.all_finite(model.state_dict())


def test_a_test_of_the_gradients_alone_does_not_excuse_the_loss():
    with caught() as info:
        loop(net(), lambda _, model: model.last.bias.grad.isnan().any())
    assert line_of(info.value.incident) == "log"


def test_a_bad_loss_is_judged_at_the_update():
    model, ((x, y),), reached = net(), batches(1, {0: FORWARD}), []
    with caught():
        F.mse_loss(model(x), y).backward()
        reached.append("update")
        torch.optim.SGD(model.parameters()).step()
        reached.append("beyond")
    assert reached == ["update"]


def search(function, start):
    point = nn.Parameter(torch.tensor([start]))
    optimizer = torch.optim.LBFGS([point], max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := function(point).sum()).backward()
        closure.bad += not math.isfinite(loss.item())
        return loss

    closure.bad = 0
    return point, closure, lambda: [optimizer.step(closure) for _ in range(3)]


def test_a_line_search_that_cannot_back_off_is_stopped_on_finite_weights():
    point, _, run = search(lambda p: 100 * p.sqrt(), 0.5)  # root
    with caught() as info:
        run()
    assert (line_of(info.value.incident), bool(point.isfinite())) == ("root", True)


class OnlyLooks(torch.optim.SGD):
    def step(self, closure=None):
        self.saw = any(p.grad.isnan().any() for p in self.param_groups[0]["params"])
        return super().step(closure)


def test_an_optimizer_that_tests_gradients_and_applies_them_has_its_weights_put_back():
    model = net()
    with caught() as info:
        train(model, batches(bad={2: BACKWARD}), OnlyLooks(model.parameters(), lr=0.01))
    assert (info.value.incident.step, line_of(info.value.incident)) == (2, "pole")
    assert amp_guard.all_finite(model.state_dict())


def test_a_last_batch_that_the_loop_drops_is_no_harm():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check() as guard:
        for x, y in batches(3, {2: FORWARD}):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            if loss.isfinite():
                optimizer.step()
    assert guard.incidents == []


def clipped_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize(
    "is_good",
    [
        lambda model: clipped_norm(model).isfinite(),
        lambda model: math.isfinite(clipped_norm(model).item()),
        lambda model: all(p.grad.isfinite().all() for p in model.parameters()),
        lambda model: torch.stack([p.grad.norm() for p in model.parameters()]).isfinite().all(),
    ],
)
def test_a_block_may_end_on_gradients_that_the_loop_has_refused(is_good):
    model, guard = net(), amp_guard.check()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(4, {1: BACKWARD, 3: BACKWARD}):
        with guard:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            if is_good(model):
                optimizer.step()
    assert guard.incidents == []
    assert not is_good(model)
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_test_of_the_loss_does_not_excuse_the_gradients_that_a_block_leaves():
    model, ((x, y),) = net(), batches(1, {0: BACKWARD})
    with pytest.raises(amp_guard.NumericsError) as raised, amp_guard.check():
        (loss := F.mse_loss(model(x), y)).backward()
        assert loss.detach().isfinite()
    assert raised.value.incident.phase == "backward"


def test_a_loop_that_drops_step_after_step_is_told():
    model, ((x, y),) = net(), batches(1, {0: FORWARD})
    with amp_guard.check() as guard:
        for _ in range(52):
            model.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            assert loss.isnan()
    assert [(alert.cause, alert.op) for alert in guard.alerts] == [("no_progress", "log")]


@pytest.mark.parametrize(
    "sample",
    [
        lambda out: torch.distributions.Categorical(logits=out).sample(),
        lambda out: out.softmax(1).multinomial(1),
    ],
)
def test_an_output_whose_error_the_loop_catches_is_no_harm(sample):
    model, refused = net(), 0
    with amp_guard.check() as guard, torch.no_grad():
        for x, _ in batches(4, {1: FORWARD}):
            try:
                sample(model(x))
            except (ValueError, RuntimeError):
                refused += 1
    assert (refused, guard.incidents) == (1, [])
