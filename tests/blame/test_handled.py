"""What the loop handles is its own business, and what it does not is judged at one moment."""

import math
import warnings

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


@pytest.mark.parametrize("read", [by_math, by_numpy, torch.Tensor.tolist])
def test_an_output_that_python_reads_is_told_once_and_ends_nothing(read, depth, caplog):
    model = net()
    with amp_guard.check(depth=depth) as guard, torch.no_grad():
        for x, _ in batches(30, {3: FORWARD, 5: FORWARD, 29: FORWARD}):
            read(model(x))
    (alert,) = guard.alerts
    assert (guard.incidents, alert.cause, line_of(alert)) == ([], "read_by_python", "log")
    assert ["# log" in message for message in caplog.messages] == [True]


def test_an_output_that_python_never_reads_is_judged_six_to_twelve_calls_later():
    model, done = net(), 0
    with caught() as info, torch.no_grad():
        for x, _ in batches(30, {3: FORWARD}):
            (model(x).mean() < 1).item()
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


def is_unusable(number):
    return not math.isfinite(number)


SKIPS = {
    "torch": lambda loss, _: loss.isnan(),
    "math": lambda loss, _: by_math(loss),
    "another function": lambda loss, _: is_unusable(loss.item()),
    "a limit": lambda loss, _: not loss < 1e9,
    "the gradients": lambda _, model: model.last.bias.grad.isnan().any(),
}


@pytest.mark.parametrize("test", SKIPS)
def test_a_loss_that_the_loop_throws_away_is_no_harm(test, depth):
    loop(plain := net(), SKIPS[test])
    with amp_guard.check(depth=depth) as guard:
        loop(model := net(), SKIPS[test])
    assert (guard.incidents, guard.alerts) == ([], [])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("test", SKIPS)
def test_a_loss_that_is_tested_and_applied_all_the_same_is_harm(test):
    with caught() as info:
        loop(model := net(), lambda *given: SKIPS[test](*given) and False)
    assert (info.value.incident.step, info.value.incident.harm) == (2, "loss")
    assert amp_guard.all_finite(model.state_dict())


def test_a_loss_that_is_applied_out_of_sight_and_then_cleared_is_harm():
    model = net()
    with caught() as info:
        for x, y in batches(5, {2: FORWARD}):
            F.mse_loss(model(x), y).backward()
            model.last.bias.detach().numpy()[:] -= 0.01 * model.last.bias.grad.numpy()
            model.zero_grad()
    assert info.value.incident.harm == "loss"


def test_a_logged_loss_whose_update_lies_outside_the_block_is_told_and_then_stopped():
    model, guard, done = net(), amp_guard.check(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with pytest.raises(amp_guard.NumericsError):
        for x, y in batches(5, {2: FORWARD}):
            optimizer.zero_grad()
            with guard:
                (loss := F.mse_loss(model(x), y)).backward()
                loss.item()
            optimizer.step()
            done += 1
    assert (done, [line_of(alert) for alert in guard.alerts]) == (3, ["log"])


def test_such_a_step_is_dropped_if_steps_may_be():
    model, guard = net(), amp_guard.check(skip_bad_steps=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(5, {2: FORWARD}):
        optimizer.zero_grad()
        with guard:
            (loss := F.mse_loss(model(x), y)).backward()
            loss.item()
        optimizer.step()
    assert len(guard.incidents) == 1 and amp_guard.all_finite(model.state_dict())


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


def are_usable(parameters):
    return all(p.grad.abs().max().item() < 1e30 for p in parameters)


class Careful(torch.optim.Adam):
    def step(self, closure=None):
        return super().step() if are_usable(self.param_groups[0]["params"]) else None


class Careless(torch.optim.Adam):
    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return super().step()


class SpoilsOnlyItsState(torch.optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad


@pytest.mark.parametrize("fault", [FORWARD, BACKWARD])
def test_an_optimizer_that_passes_over_bad_gradients_is_left_to_it(fault):
    train(plain := net(), batches(bad={2: fault}), Careful(plain.parameters()))
    with amp_guard.check() as guard:
        train(model := net(), batches(bad={2: fault}), Careful(model.parameters()))
    assert (guard.incidents, guard.alerts) == ([], [])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_an_optimizer_that_passes_over_every_step_is_told():
    with amp_guard.check() as guard:
        train(model := net(), batches(1, {0: FORWARD}) * 22, Careful(model.parameters()))
    assert [(alert.cause, alert.op) for alert in guard.alerts] == [("no_progress", "log")]


@pytest.mark.parametrize("kind", [Careless, SpoilsOnlyItsState])
@pytest.mark.parametrize(("step", "fault", "line"), [(0, FORWARD, "log"), (2, BACKWARD, "pole")])
def test_an_optimizer_that_applies_bad_gradients_has_its_step_undone(kind, step, fault, line):
    data = batches(bad={step: fault})
    train(plain := net(), data[:step], expected := kind(plain.parameters()))
    with caught() as info:
        train(model := net(), data, optimizer := kind(model.parameters()))
    assert (info.value.incident.step, line_of(info.value.incident)) == (step, line)
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == expected.state_dict()["param_groups"]


def test_a_level_that_only_warns_leaves_that_step_as_it_ran():
    with amp_guard.check(level=1) as guard:
        train(model := net(), batches(3, {2: BACKWARD}), Careless(model.parameters()))
    assert line_of(guard.incidents[0]) == "pole"
    assert not amp_guard.all_finite(list(model.parameters()))


def test_with_no_room_for_a_copy_the_update_is_stopped():
    model = net()
    optimizer = Careful(model.parameters())
    optimizer.workspace = torch.zeros(1).expand(2**58)  # No address space can hold its copy.
    with caught() as info:
        train(model, batches(bad={2: BACKWARD}), optimizer)
    assert (info.value.incident.step, line_of(info.value.incident)) == (2, "pole")


@pytest.mark.parametrize("test", ["torch", "another function"])
def test_a_last_batch_that_the_loop_drops_is_no_harm(test):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check() as guard:
        for x, y in batches(3, {2: FORWARD}):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            if not SKIPS[test](loss, model):
                optimizer.step()
    assert (guard.incidents, guard.alerts) == ([], [])


def clipped_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize(
    "is_good",
    [
        lambda model: clipped_norm(model).isfinite(),
        lambda model: math.isfinite(clipped_norm(model).item()),
        lambda model: clipped_norm(model) < 1e9,
        lambda model: all(p.grad.isfinite().all() for p in model.parameters()),
        lambda model: torch.stack([p.grad.norm() for p in model.parameters()]).isfinite().all(),
    ],
)
@pytest.mark.parametrize("fault", [BACKWARD, FORWARD], ids=["backward", "forward"])
def test_a_block_may_end_on_gradients_that_the_loop_has_refused(is_good, fault):
    model, guard = net(), amp_guard.check()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(4, {1: fault, 3: fault}):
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


CLEANINGS = {
    "nan_to_num": lambda p: torch.nan_to_num(p.grad, nan=0, posinf=1e5, neginf=-1e5, out=p.grad),
    "where": lambda p: setattr(p, "grad", torch.where(p.grad.isfinite(), p.grad, 0)),
    "mask": lambda p: p.grad.masked_fill_(~p.grad.isfinite(), 0),
}


def train_and_edit(model, data, edit, scaler=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for x, y in data:
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        for parameter in model.parameters():
            edit(parameter)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("clean", CLEANINGS)
def test_a_loss_whose_gradients_the_loop_cleans_is_no_harm(clean, depth):
    train_and_edit(plain := net(), batches(bad={2: FORWARD}), CLEANINGS[clean])
    with amp_guard.check(depth=depth) as guard:
        train_and_edit(model := net(), batches(bad={2: FORWARD}), CLEANINGS[clean])
    assert (guard.incidents, guard.alerts) == ([], [])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("edit", [lambda p: p.grad.mul_(0.5), lambda p: p.grad.clamp_(-1, 1)])
def test_an_edit_that_does_not_clean_them_excuses_nothing(edit, scaled):
    scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=scaled)
    with caught() as info:
        train_and_edit(net(), batches(bad={2: FORWARD}), edit, scaler)
    assert (info.value.incident.step, info.value.incident.op) == (2, "log")


def test_a_loop_that_cleans_every_step_of_a_bad_loss_is_told():
    data = batches(60, dict.fromkeys(range(60), FORWARD))
    with amp_guard.check() as guard:
        train_and_edit(net(), data, lambda p: p.grad.nan_to_num_(0, 0, 0))
    assert [(alert.cause, alert.op) for alert in guard.alerts] == [("no_progress", "log")]


def clean_in_place(parameter):
    parameter.grad.nan_to_num_(0, 0, 0)


def train_with_a_cleaning_hook(where, data):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for parameter in model.parameters():
        if where == "parameter":
            parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        elif where == "accumulated":
            parameter.register_post_accumulate_grad_hook(clean_in_place)
    for x, y in data:
        optimizer.zero_grad()
        out = model(x)
        if where == "output":
            out.register_hook(torch.nan_to_num)
        F.mse_loss(out, y).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("where", ["output", "parameter", "accumulated"])
def test_a_hook_may_clean_them_too_but_not_on_every_step(where):
    data = batches(60)
    data[2][1][0] = torch.nan
    with amp_guard.check() as guard:
        guarded = train_with_a_cleaning_hook(where, data[:4])
        assert (guard.incidents, guard.alerts) == ([], [])
    torch.testing.assert_close(guarded, train_with_a_cleaning_hook(where, data[:4]), rtol=0, atol=0)
    with amp_guard.check() as guard:
        train_with_a_cleaning_hook(where, [(x, y * torch.nan) for x, y in data])
    assert [alert.cause for alert in guard.alerts] == ["no_progress"]


def test_a_hook_that_only_looks_excuses_nothing():
    model = net()
    model.last.weight.register_hook(lambda gradient: None)
    with caught() as info:
        train(model, batches(bad={2: FORWARD}))
    assert (info.value.incident.step, info.value.incident.harm) == (2, "loss")


def test_a_micro_batch_that_the_loop_takes_back_is_no_harm():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check() as guard:
        for x, y in batches(4, {1: FORWARD}):
            kept = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
            (loss := F.mse_loss(model(x), y)).backward()
            for parameter, gradient in zip(model.parameters(), kept, strict=True):
                parameter.grad = parameter.grad if loss.isfinite() else gradient
        optimizer.step()
    assert guard.incidents == []
    assert amp_guard.all_finite(model.state_dict())


def test_a_skipped_batch_that_spoils_a_buffer_is_named_and_not_the_next():
    model, rows = net(norm=True), torch.rand(48, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows[22] = FORWARD
    with caught() as info:
        for x in torch.utils.data.DataLoader(rows, 4):
            if (loss := model(x).square().mean()).isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    incident = info.value.incident
    assert (incident.batch_index, [each.index for each in incident.samples]) == (5, [22])


def actor_and_critic(data, update_actor, clears=True):
    """The healthy critic is updated first."""
    models = (actor := net()), nn.Linear(4, 2)
    of_actor, of_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in models)
    for x, y in data:
        of_critic.zero_grad()
        if clears:
            of_actor.zero_grad()
        for model in models:
            F.mse_loss(model(x), y).backward()
        of_critic.step()
        if update_actor(actor):
            of_actor.step()
    return [model.state_dict() for model in models]


def has_finite_gradients(model):
    return all(math.isfinite(p.grad.sum().item()) for p in model.parameters())


@pytest.mark.parametrize("fault", [FORWARD, BACKWARD])
@pytest.mark.parametrize("bad", [[0], [2, 3, 5]])
def test_one_model_may_be_updated_before_the_loop_skips_another(bad, fault, depth):
    data = batches(bad=dict.fromkeys(bad, fault))
    plain = actor_and_critic(data, has_finite_gradients)
    with amp_guard.check(depth=depth) as guard:
        guarded = actor_and_critic(data, has_finite_gradients)
    assert (guard.incidents, guard.alerts) == ([], [])
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)


@pytest.mark.parametrize(("fault", "op"), [(FORWARD, "log"), (BACKWARD, "sqrt")])
def test_the_other_model_is_stopped_if_the_loop_does_update_it(fault, op, depth):
    seen = []
    with caught(depth=depth) as info:
        actor_and_critic(batches(bad={2: fault}), lambda actor: seen.append(actor) or True)
    incident = info.value.incident
    assert (incident.step, incident.op, [each.row for each in incident.samples]) == (4, op, [0])
    assert amp_guard.all_finite(seen[0].state_dict())


def test_each_update_is_counted_as_a_step_all_the_same():
    answers = iter([True, False, False, True, True])
    data = batches(5, {1: FORWARD, 2: FORWARD, 4: FORWARD})
    with caught() as info:
        actor_and_critic(data, lambda actor: next(answers))
    assert info.value.incident.step == 2 + 1 + 1 + 2


@pytest.mark.parametrize("options", [{"spikes": True}, {"record": "record"}, {"log_layers": 1}])
def test_listeners_get_past_such_a_step(options):
    with warnings.catch_warnings(action="error"), amp_guard.check(**options) as guard:
        actor_and_critic(batches(bad={2: FORWARD}), has_finite_gradients)
    assert (guard.incidents, guard.alerts) == ([], [])


def test_a_model_that_is_skipped_on_every_step_is_told():
    with amp_guard.check() as guard:
        actor_and_critic(batches(60, dict.fromkeys(range(60), FORWARD)), has_finite_gradients)
    assert [(alert.cause, alert.op) for alert in guard.alerts] == [("no_progress", "log")]


def test_or_if_the_loop_keeps_adding_to_its_bad_gradients():
    with caught() as info:
        actor_and_critic(batches(bad={2: FORWARD}), has_finite_gradients, clears=False)
    assert info.value.incident.op == "log"
