import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from tests.alerts.loops import Loop, adam, mlp, sgd

KIND = "lost_updates"
STEPS = 30
BF16, FP16 = torch.bfloat16, torch.float16


class Signs(torch.optim.Optimizer):
    """Not one of torch's. It keeps the remainders, or rounds at random, if asked to."""

    def __init__(self, parameters, rate, cure=None):
        super().__init__(parameters, {"lr": rate})
        self.cure, self.masters = cure, {}

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["exp_avg_sq"] = p.grad.square()
            exact = p.float() - self.param_groups[0]["lr"] * p.grad.float().sign()
            if self.cure == "kahan":
                exact += state.get("remainder", 0)
                state["remainder"] = exact - exact.to(p.dtype)
            elif self.cure == "master":
                exact = self.masters[p] = self.masters.get(p, p.float()) + (exact - p)
            elif self.cure == "stochastic":
                noise = torch.randint(2**16, p.shape, dtype=torch.int32)
                exact = ((exact.view(torch.int32) + noise) & -(2**16)).view(torch.float32)
            p.copy_(exact)


def by_hand(loop):
    for parameter in loop.parameters:
        parameter.data.add_(parameter.grad, alpha=-0.004)


def pushes_the_gains(loop):
    return loop.loss + 0.3 * loop.model[1].weight.float().sum()


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (BF16, adam(1e-3)),
        (BF16, adam(1e-3, foreach=True)),
        (BF16, lambda p: torch.optim.AdamW(p, 1e-3, fused=True)),
        (BF16, lambda p: torch.optim.RMSprop(p, 1.5e-4)),
        (BF16, lambda p: torch.optim.Adagrad(p, 1e-3)),
        (BF16, sgd(3e-3)),
        (FP16, adam(1e-4, eps=1e-3)),
    ],
)
def test_norm_gains_that_cannot_move(dtype, optimizer):
    loop = Loop(mlp(dtype), optimizer, loss=pushes_the_gains)
    alert = loop.alert(STEPS, KIND)
    assert (alert.module, alert.harmed_names[0]) == ("1", "1.weight")
    assert (loop.model[1].weight == 1).float().mean() > 0.8


def test_with_a_guard_for_each_step():
    Loop(mlp(BF16), adam(1e-3)).alert(STEPS, KIND, per_step=True)


def test_an_update_by_hand():
    loop = Loop(mlp(BF16), loss=pushes_the_gains, update=by_hand)
    assert loop.alert(STEPS, KIND).frame.function == "by_hand"


def test_a_model_without_norms():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).bfloat16()
    assert "0.weight" in Loop(model, adam(5e-5)).alert(STEPS, KIND).harmed_names


def test_gains_are_named_before_they_have_been_pushed_far():
    alert = Loop(mlp(BF16), adam(5e-5)).alert(STEPS, KIND)
    assert alert.harmed_names[0] == "1.weight"
    assert "0.weight" in alert.harmed_names


def test_a_table_whose_small_values_still_move():
    def loss(loop):
        return loop.loss + loop.model.table.float().sum()

    model = mlp()
    model.table = nn.Parameter(torch.randn(8, 8, dtype=BF16))
    loop, first = Loop(model, adam(1e-3), loss=loss), model.table.clone()
    loop.parameters.reverse()  # The inputs take the first one's dtype.
    assert loop.alert(45, KIND).harmed_names == ["table"]
    assert 0.5 < (model.table == first).float().mean() < 0.7


@pytest.mark.parametrize("cure", [None, "kahan", "master", "stochastic"])
def test_another_optimizer_only_if_it_loses_them(cure):
    loop = Loop(mlp(BF16), lambda p: Signs(p, 1.8e-3, cure), loss=pushes_the_gains)
    assert [alert.cause for alert in loop.alerts(100)] == [KIND] * (cure is None)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=1000),
        lambda optimizer: lr_scheduler.ConstantLR(optimizer, 0.03, total_iters=1000),
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.7),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0),
    ],
    ids=["warm_up", "flat_warm_up", "decay", "zero"],
)
def test_a_rate_that_is_low_on_purpose(schedule):
    loop = Loop(mlp(BF16), adam(0.02), after=lambda loop: scheduler.step())
    scheduler = schedule(loop.optimizer)
    assert loop.alerts(STEPS) == []


def test_a_warm_up_by_hand():
    def warm_up(loop):
        loop.optimizer.param_groups[0]["lr"] += 2e-5

    assert Loop(mlp(BF16), adam(1e-4), after=warm_up).alerts(STEPS) == []


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": adam(0.02)},
        {"optimizer": adam(0.0)},
        {"optimizer": adam(1e-3), "loss": lambda loop: 0 * loop.loss},
        {"optimizer": adam(0.02), "edit": lambda loop: loop.model[1].weight.grad.zero_()},
        {"optimizer": adam(0.02), "after": lambda loop: loop.model[1].weight.data.fill_(1)},
    ],
    ids=["large_rate", "no_rate", "no_gradient", "idle_part", "put_back"],
)
def test_narrow_weights_that_move_or_rightly_rest(options):
    assert Loop(mlp(BF16), **options).alerts(STEPS) == []


def pairs(average, model):
    return zip(average.parameters(), model.parameters(), strict=True)


def foreach_lerp(average, model, rate):
    weights = [p.to(next(average.parameters()).dtype) for p in model.parameters()]
    torch._foreach_lerp_(list(average.parameters()), weights, rate)


def data_in_place(average, model, rate):
    for slow, fast in pairs(average, model):
        slow.data.mul_(1 - rate).add_(fast.data, alpha=rate)


def target_network(average, model, rate):
    for slow, fast in pairs(average, model):
        slow.data.copy_(rate * fast.data + (1 - rate) * slow.data)


def data_assigned(average, model, rate):
    for slow, fast in pairs(average, model):
        slow.data = (slow.data * (1 - rate) + fast.data * rate).to(slow.dtype)


def subtracted(average, model, rate):
    for slow, fast in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        slow -= rate * (slow - fast)


def loaded(average, model, rate):
    slow, fast = average.state_dict(), model.state_dict()
    for key in fast:
        slow[key] = fast[key] * rate + slow[key] * (1 - rate)
    average.load_state_dict(slow)


def rebound(average, model, rate):
    shadow = vars(average).setdefault("shadow", [p.clone() for p in average.parameters()])
    for number, fast in enumerate(model.parameters()):
        shadow[number] = torch.lerp(shadow[number], fast.to(shadow[number].dtype), rate)


def averaging(way, dtype, rate, every=1):
    @torch.no_grad()
    def after(loop):
        if loop.number % every == 0:
            way(average, loop.model, rate)

    loop = Loop(None, adam(0.02), after=after)
    average = copy.deepcopy(loop.model).to(dtype)
    return loop


WAYS = [foreach_lerp, data_in_place, target_network, data_assigned, subtracted, loaded, rebound]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_average(way):
    assert averaging(way, BF16, 1e-4).alert(STEPS, KIND).frame.function == way.__name__
    assert averaging(way, BF16, 0.2).alerts(STEPS) == []


def test_an_average_in_float16_on_every_third_step_under_a_guard_for_each():
    averaging(foreach_lerp, FP16, 1e-5, every=3).alert(100, KIND, per_step=True)


@pytest.mark.parametrize("function", ["avg_fn", "multi_avg_fn"])
def test_averaged_model(function):
    loop = Loop(mlp(BF16), adam(0.02), after=lambda loop: average.update_parameters(loop.model))
    decay = getattr(swa_utils, f"get_ema_{function}")(0.9999)
    average = swa_utils.AveragedModel(loop.model, **{function: decay})
    assert "update_parameters" in loop.alert(STEPS, KIND).frame.source


def copied_now_and_then(average, model, rate):
    for slow, fast in pairs(average, model):
        slow.copy_(fast)


def copied_from_a_wide_one(average, model, rate):
    wide = vars(average).setdefault("wide", [p.float() for p in average.parameters()])
    for master, (slow, fast) in zip(wide, pairs(average, model), strict=True):
        slow.copy_(master.lerp_(fast, rate))


def blends_with_fixed_weights(average, model, rate):
    vars(average)["blend"] = [a.lerp(b.to(a.dtype), rate) for a, b in pairs(average, model)]


def rounds_at_random(average, model, rate):
    for slow, fast in pairs(average, model):
        exact = slow.float().lerp(fast, rate)
        noise = torch.randint(2**16, exact.shape, dtype=torch.int32)
        exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
        slow.copy_(exact)


def measures_the_drift(average, model, rate):
    vars(average)["drift"] = [fast.to(slow.dtype) - slow for slow, fast in pairs(average, model)]


@pytest.mark.parametrize(
    ("way", "dtype", "rate"),
    [
        (foreach_lerp, torch.float32, 1e-4),
        (foreach_lerp, BF16, 0.0),
        (data_in_place, BF16, 0.0),
        (copied_now_and_then, BF16, None),
        (copied_from_a_wide_one, BF16, 1e-4),
        (measures_the_drift, BF16, None),
        (blends_with_fixed_weights, BF16, 1e-4),
        (rounds_at_random, BF16, 1e-4),
    ],
)
def test_look_alikes_of_a_stuck_average(way, dtype, rate):
    assert averaging(way, dtype, rate).alerts(STEPS) == []
