import math

import pytest
import torch
from torch import nn

import amp_guard
from tests.alerts.loops import Loop, mlp, sgd, source
from tests.support import line_of

KIND = "no_progress"
STEPS = 26


def pole(loop):
    """The loss is finite, and every gradient is NaN."""
    return loop.loss + (loop.output - loop.output.detach()).abs().sqrt().sum()  # pole


def nan_loss(loop):
    return loop.loss + (-1 - loop.output.abs()).log().sum()  # nan


def sometimes(fault):
    return lambda loop: fault(loop) if loop.number % 3 else loop.loss


def if_gradients_are_finite(loop):
    if all(gradient.isfinite().all() for gradient in loop.gradients):
        loop.update()


def clears_bad_gradients(loop):
    if not all(gradient.isfinite().all() for gradient in loop.gradients):
        loop.optimizer.zero_grad()


def cleans(loop):
    for gradient in loop.gradients:
        gradient.nan_to_num_(0, 0, 0)


def assigns_clean(loop):
    for parameter in loop.parameters:
        parameter.grad = parameter.grad.where(parameter.grad.isfinite(), 0)


def before_backward(is_bad):
    def backward(loop):
        loop.skips = is_bad(loss := loop.forward())
        if not loop.skips:
            loss.backward()

    return backward


def replaces_a_bad_loss(loop):
    loss = loop.forward()
    (torch.zeros((), requires_grad=True) if loss.isnan() else loss).backward()


def unless_skipped(loop):
    if not loop.skips:
        loop.update()


SKIPS = {
    "gradients_tested": (pole, {"update": if_gradients_are_finite}),
    "gradients_cleared": (pole, {"edit": clears_bad_gradients}),
    "cleaned": (pole, {"edit": cleans}),
    "clean_ones_assigned": (pole, {"edit": assigns_clean}),
    "no_backward": (nan_loss, {"backward": before_backward(torch.isnan), "update": unless_skipped}),
    "tested_in_python": (
        nan_loss,
        {"backward": before_backward(lambda x: math.isnan(x.item())), "update": unless_skipped},
    ),
    "loss_cleaned": (nan_loss, {"backward": lambda x: x.forward().nan_to_num().backward()}),
    "loss_replaced": (nan_loss, {"backward": replaces_a_bad_loss}),
    "update_with_no_backward": (nan_loss, {"backward": before_backward(torch.isnan)}),
}


@pytest.mark.parametrize("name", SKIPS)
def test_the_op_is_named_only_if_every_step_is_thrown_away(name):
    fault, hooks = SKIPS[name]
    alert = Loop(loss=fault, **hooks).alert(40, KIND)
    assert (line_of(alert), alert.op) == (("pole", "sqrt") if fault is pole else ("nan", "log"))
    assert Loop(loss=sometimes(fault), **hooks).alerts(40) == []


@pytest.mark.parametrize("name", ["cleaned", "no_backward"])
def test_with_a_guard_for_each_step(name):
    fault, hooks = SKIPS[name]
    assert Loop(loss=fault, **hooks).alert(STEPS, KIND, per_step=True).op in ("sqrt", "log")


@pytest.mark.parametrize("name", ["cleaned", "gradients_tested", "no_backward"])
def test_a_stall_that_begins_later(name):
    fault, hooks = SKIPS[name]
    loop = Loop(loss=lambda loop: fault(loop) if loop.number >= 25 else loop.loss, **hooks)
    assert loop.alert(60, KIND).op in ("sqrt", "log")


def test_with_accumulation():
    def backward(loop):
        for loop.part in range(3):
            loop.backward()

    def loss(loop):
        return pole(loop) if loop.part == 1 else loop.loss

    loop = Loop(loss=loss, backward=backward, update=if_gradients_are_finite)
    assert loop.alert(STEPS, KIND).op == "sqrt"


def test_a_hook_that_cleans():
    loop = Loop(loss=pole)
    for parameter in loop.parameters:
        parameter.register_hook(torch.nan_to_num)
    assert line_of(loop.alert(STEPS, KIND)) == "pole"


def test_a_scale_that_never_falls():
    def update(loop):
        loop.scaler.step(loop.optimizer)
        loop.scaler.update(2.0**30)

    alert = Loop(scale=2**30, autocast=torch.float16, update=update).alert(STEPS, KIND)
    assert "the scaler skips every step" in alert.headline
    assert (alert.op, alert.phase) == ("_to_copy", "backward")


def test_a_scale_that_starts_far_too_high_may_come_down():
    loop = Loop(scale=2**50, autocast=torch.float16)
    assert loop.alerts(45) == []
    assert loop.optimizer.state


def test_so_may_the_loops_own_scale():
    def update(loop):
        if all(gradient.isfinite().all() for gradient in loop.gradients):
            return loop.update()
        loop.own /= 2

    loop = Loop(autocast=torch.float16, loss=lambda loop: loop.loss * loop.own, update=update)
    loop.own = 2.0**50
    assert loop.alerts(45) == []
    assert loop.optimizer.state


def test_a_guard_that_drops_every_step():
    loop = Loop(loss=pole)
    loop.rows = 1  # No replay looks for the rows at fault.
    alert = loop.alert(21, KIND, skip_bad_steps=100)
    assert ("the guard skips" in alert.headline, line_of(alert), alert.count) == (True, "pole", 1)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda loop: loop.optimizer.zero_grad(), "cleared between"),
        (lambda loop: loop.model.zero_grad(set_to_none=False), "cleared between"),
        (lambda loop: nn.utils.clip_grad_norm_(loop.parameters, 0), "a bound of 0"),
        (lambda loop: torch._foreach_mul_(loop.gradients, 0.0), "before the loop changed them"),
    ],
)
def test_wiped_gradients(edit, words):
    alert = Loop(edit=edit).alert(STEPS, KIND)
    assert words in " ".join(alert.explanation + alert.advice)


def test_torchs_norm_of_float16_gradients_overflows():
    def edit(loop):
        nn.utils.clip_grad_norm_(loop.parameters, 1.0)

    def loss(loop):
        return loop.loss + 3e4 * loop.parameters[0].float().sum()

    loop = Loop(mlp(torch.float16), sgd(0.1), loss=loss, edit=edit)
    assert "clip_grad_norm_" in source(loop.alert(STEPS, KIND))


def test_underflow_with_no_scaler_and_its_cure():
    def loss(loop):
        return loop.loss * 1e-9

    alert = Loop(autocast=torch.float16, loss=loss).alert(STEPS, KIND)
    assert (alert.op, alert.phase) == ("_to_copy", "backward")
    assert "self.output =" in source(alert)
    assert 0 < alert.true_peak < 2**-24
    for cure in {"autocast": torch.float16, "scale": 2**24}, {"autocast": torch.bfloat16}:
        assert Loop(loss=loss, **cure).alerts(STEPS) == []


def test_underflow_in_the_early_layers_only():
    model = mlp()
    nn.init.normal_(model[3].weight, std=1e-4)
    loop = Loop(model, sgd(0.1), autocast=torch.float16, loss=lambda loop: loop.loss * 1e-5)
    alert = loop.alert(STEPS, KIND)
    assert (alert.module, alert.harmed_names[0]) == ("3", "0.weight.grad")


def attacks(loop):
    for _ in range(25):
        loop.backward()
        loop.model.zero_grad()
    loop.backward()


def checks_every_call(loop):
    losses = [loop.forward() for _ in range(40)]
    assert all(loss.isfinite() for loss in losses)
    sum(losses).backward()


RESTING = {
    "loss_of_zero": {"loss": lambda loop: (loop.loss - 100).relu()},
    "loss_that_fell_to_nothing": {"loss": lambda x: x.loss * (1e-9 if x.number > 1 else 1)},
    "a_few_values_cleaned": {
        "loss": lambda x: x.loss + (x.parameters[0] - x.parameters[0].detach())[0, 0].sqrt(),
        "edit": cleans,
    },
    "some_gradients_wiped": {"edit": lambda loop: torch._foreach_zero_(loop.gradients[:2])},
    "idle_layers": {"loss": lambda loop: 0 * loop.loss + loop.parameters[-1].square().sum()},
}


@pytest.mark.parametrize("name", RESTING)
def test_weights_that_rightly_rest_get_no_alert_and_no_replay(name):
    loop, calls = Loop(autocast=torch.float16, **RESTING[name]), []
    loop.model.register_forward_pre_hook(lambda *args: calls.append(None))
    assert (loop.alerts(STEPS), len(calls)) == ([], STEPS)


@pytest.mark.parametrize("backward", [attacks, checks_every_call])
def test_many_sound_passes_in_one_step(backward):
    assert Loop(backward=backward).alerts(2) == []


def test_one_optimizer_is_held_while_another_trains():
    def update(loop):
        second.step()
        loop.model.zero_grad()
        loop.optimizer.step()

    loop = Loop(None, lambda p: torch.optim.SGD(p[:2], 0.1), update=update)
    second = torch.optim.SGD(loop.parameters[2:], 0.1)
    assert loop.alerts(STEPS) == []


def test_an_optimizer_that_keeps_the_gradients_elsewhere():
    class Elsewhere(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= self.defaults["lr"] * parameter.kept

    def edit(loop):
        for parameter in loop.parameters:
            parameter.kept, parameter.grad = parameter.grad, None

    assert Loop(None, lambda p: Elsewhere(p, {"lr": 0.1}), edit=edit).alerts(STEPS) == []
    Loop(None, lambda p: Elsewhere(p, {"lr": 0.0}), edit=edit).alert(STEPS, KIND)


def test_the_replay_leaves_the_run_as_it_was():
    plain, guarded = (Loop(loss=sometimes(pole), edit=cleans) for _ in range(2))
    for loop in plain, guarded:
        loop.hooks["loss"] = lambda loop: pole(loop) if 2 < loop.number < 28 else loop.loss
    plain.run(32)
    with amp_guard.check() as guard:
        guarded.run(32)
    assert (len(guard.alerts), guarded.losses) == (1, plain.losses)
