import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_guard
from amp_guard import measure
from tests.support import BACKWARD, FORWARD, assert_same, batches, caught, line_of, net, train

CLIP_NORM, CLIP_VALUE = nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_


def scaler(scale=2.0**8, **options):
    return torch.amp.GradScaler("cpu", init_scale=scale, **options)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, CLIP_NORM, CLIP_VALUE])
def test_routine_overflows_are_counted_and_change_nothing(depth, fused, clip):
    def run(guard):
        model = net(norm=True, dropout=0.3)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaling = scaler(2.0**20)
        with guard:
            losses = train(model, batches(24), optimizer, scaling, torch.float16, 2, clip)
        state = model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()
        return losses, state, scaling.get_scale()

    guard = amp_guard.check(depth=depth)
    guarded, plain = run(guard), run(amp_guard.check(enabled=False))
    assert_same(guarded, plain)
    assert guard.incidents == []
    skips = guard.metrics()["skipped_steps"]
    assert 0 < skips < 12
    assert plain[2] == 2.0 ** (20 - skips)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, CLIP_NORM])
def test_the_gradient_norm_is_unscaled_and_unclipped(fused, clip):
    model, data = net(), batches(1)
    twin = copy.deepcopy(model)
    F.mse_loss(twin(data[0][0]), data[0][1]).backward()
    expected = nn.utils.get_total_norm([p.grad for p in twin.parameters()]).item()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with amp_guard.check() as guard:
        train(model, data, optimizer, scaler(), clip=clip)
    assert expected > 1
    assert guard.metrics()["grad_norm"] == pytest.approx(expected, rel=1e-5)
    assert guard.metrics()["loss_scale"] == 256


@pytest.mark.parametrize("clip", [None, CLIP_NORM, CLIP_VALUE])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_backward_fault_is_caught_before_the_update(depth, clip, accumulate):
    model = net(dropout=0.2)
    with caught(depth=depth) as info:
        train(model, batches(bad={3: BACKWARD}), accumulate=accumulate, clip=clip)
    found = info.value.incident
    assert (found.step, found.phase, found.op) == (3 // accumulate, "backward", "sqrt")
    assert (found.module, line_of(found)) == ("root", "pole")
    assert found.harmed_names == ["first.weight.grad"]
    assert found.forward_stack[-1].function == "Root.forward"
    assert amp_guard.all_finite(model.state_dict())


def test_clipping_by_value_cannot_hide_an_infinity(depth):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with caught(depth=depth) as info:
        weight.sqrt().sum().backward()  # here
        CLIP_VALUE([weight], 1.0)
        optimizer.step()
    assert line_of(info.value.incident) == "here"
    assert "clipping by value then hid" in str(info.value)


def test_gradients_that_the_loop_cleans_itself_are_no_harm(depth):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check(depth=depth) as guard:
        for x, y in batches(bad={2: BACKWARD}):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            for parameter in model.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
    assert guard.incidents == []


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_that_the_loop_abandons_is_not_blamed_later(depth, set_to_none):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with caught(depth=depth) as info:
        for number, (x, y) in enumerate(batches(bad={1: BACKWARD})):
            optimizer.zero_grad(set_to_none)
            loss = F.mse_loss(model(x), y)
            if number == 2:
                loss = loss + (model.first.weight * 0).sqrt().sum()  # later
            loss.backward()
            if number != 1:
                optimizer.step()
    assert line_of(info.value.incident) == "later"


def test_a_bad_loss_is_harm_although_the_scaler_would_skip_it(depth):
    with caught(depth=depth) as info:
        train(net(), batches(bad={2: FORWARD}), scaler=scaler(), dtype=torch.float16)
    found = info.value.incident
    assert (found.step, found.op, found.cause, found.harm) == (2, "log", "divide_by_zero", "loss")
    assert found.loss_scale == 256
    assert [record.step for record in found.history] == [0, 1, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_min_scale_sets_when_overflow_is_harm(fused):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with caught(min_scale=64) as info:
        train(model, batches(bad=dict.fromkeys(range(6), BACKWARD)), optimizer, scaler())
    assert (info.value.incident.step, info.value.incident.harm) == (2, "scale")


def test_stepping_past_the_scaler_applies_the_overflow():
    model, scaling = net(), scaler(2.0**30)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ((x, y),) = batches(1)
    with caught() as info:
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), y)
        scaling.scale(loss).backward()
        scaling.unscale_(optimizer)
        optimizer.step()
    assert (info.value.incident.harm, info.value.incident.cause) == ("gradient", "overflow")


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizer_state_that_overflows_is_named(depth, kind):
    model = nn.Sequential(nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters(), **kind)
    with caught(depth=depth) as info:
        for size in (1.0, 1e25):
            optimizer.zero_grad()
            model(torch.full((1, 2), size)).sum().backward()
            optimizer.step()  # step
    found = info.value.incident
    assert (found.step, found.phase, found.cause) == (1, "optimizer", "overflow")
    assert (found.harmed_names, line_of(found)) == (["0.weight.exp_avg_sq"], "step")
    assert "addcmul" in found.op or found.op == "_fused_adam_"


@pytest.mark.parametrize("bad_step", [0, 2])
def test_two_optimizers_on_one_backward(bad_step):
    model = net()
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.last, model.first)]
    with caught() as info:
        for x, y in batches(bad={bad_step: BACKWARD}):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert (info.value.incident.step, info.value.incident.op) == (2 * bad_step, "sqrt")


def test_an_update_by_hand_is_a_step(depth):
    model = net()
    with caught(depth=depth) as info:
        for x, y in batches(bad={3: BACKWARD}):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
    assert (info.value.incident.step, info.value.incident.op) == (3, "sqrt")
    assert amp_guard.all_finite(model.state_dict())


def test_a_block_with_no_update_judges_its_gradients(depth):
    with caught(depth=depth) as info:
        x = torch.zeros(3, requires_grad=True)
        x.sqrt().sum().backward()  # here
    assert (info.value.incident.op, line_of(info.value.incident)) == ("sqrt", "here")


def test_a_block_with_no_update_leaves_scaled_gradients_to_the_scaler():
    model, ((x, y),) = net(), batches(1)
    with amp_guard.check() as guard:
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler(2.0**30).scale(loss).backward()
    assert not amp_guard.all_finite([p.grad for p in model.parameters()])
    assert guard.incidents == []


def test_catching_the_error_does_not_let_the_update_through():
    model, ((x, y),) = net(), batches(1, {0: FORWARD})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check():
        F.mse_loss(model(x), y).backward()
        for _ in range(2):
            with pytest.raises(amp_guard.NumericsError):
                optimizer.step()
    assert amp_guard.all_finite(model.state_dict())


def test_a_weight_that_the_loop_spoils_is_blamed_on_that_line(depth):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with caught(depth=depth) as info:
        for number, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            with torch.no_grad():
                model.last.bias /= float(number != 2)  # here
    assert (info.value.incident.op, line_of(info.value.incident)) == ("div_", "here")


@pytest.mark.parametrize("fused", [False, True])
def test_a_nan_learning_rate_is_not_taken_for_deliberate(depth, fused):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with caught(depth=depth) as info:
        train(model, batches(2), optimizer)
        optimizer.param_groups[0]["lr"] = float("nan")
        train(model, batches(1), optimizer)
    assert (info.value.incident.step, info.value.incident.phase) == (2, "optimizer")
    assert "learning rate" in info.value.incident.advice[0]


def test_a_weight_that_the_loop_sets_to_minus_infinity_is_deliberate(depth):
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check(depth=depth) as guard:
        for number, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            if number == 2:
                model[0].bias.data[0] = -torch.inf
            optimizer.step()
    assert guard.incidents == []


def test_the_last_covered_update_is_judged_at_the_next_step():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e38, weight_decay=1e38)
    with measure.defer_on_cpu(), caught(steps=[0, 1]) as info:
        for taken, batch in enumerate(batches()):  # noqa: B007
            train(model, [batch], optimizer)
    assert (info.value.incident.step, taken) == (0, 1)


def test_resuming_with_bad_optimizer_state(depth):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, batches(1), optimizer)
    optimizer.state[model.last.bias]["exp_avg_sq"][0] = torch.nan
    with caught(depth=depth) as info:
        train(model, batches(), optimizer)
    found = info.value.incident
    assert (found.step, found.phase, found.cause) == (0, "state", "bad_state")
    assert found.explanation == ["last.bias.exp_avg_sq was not finite when this step began"]


def test_spoilt_running_statistics_are_state_and_do_not_take_the_blame_in_training(depth):
    model = net(norm=True)
    model.norm.running_mean.fill_(torch.nan)
    with caught(depth=depth) as info:
        train(model, batches(bad={2: FORWARD}))
    assert line_of(info.value.incident) == "log"
    model = net(norm=True).eval()
    model.norm.running_mean.fill_(torch.nan)
    with caught(depth=depth) as info:
        train(model, batches())
    assert info.value.incident.phase == "state"
    assert "norm.running_mean" in info.value.incident.explanation[0]


@pytest.mark.parametrize("way", ["data", "copy_", "average"])
def test_a_weight_spoilt_after_the_last_update(depth, way):
    model, data = net(), batches(1)
    average = copy.deepcopy(model).requires_grad_(False)
    with caught(depth=depth) as info:
        train(model, data)
        weight = model.last.weight
        if way == "data":
            weight.data = weight.data.sqrt()  # here
        elif way == "copy_":
            weight.detach().copy_(weight.detach().sqrt())  # here
        else:
            average.last.weight.lerp_(weight.detach(), 0.1).sqrt_()  # here
    assert (info.value.incident.harm, line_of(info.value.incident)) == ("state", "here")


def test_a_diverging_run_is_called_that():
    model = nn.Sequential(nn.Linear(4, 2))
    with caught() as info:
        train(model, batches(60), torch.optim.SGD(model.parameters(), lr=30))
    assert "lower the learning rate" in info.value.incident.advice[0]
