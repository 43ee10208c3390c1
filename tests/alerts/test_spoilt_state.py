import copy
import math

import pytest
import torch
from torch import nn

import amp_guard
from tests.alerts.loops import Loop, adam, source

KIND = "spoilt_state"


def normed(variance):
    model = nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2))
    model[1].running_var[0] = variance
    return model


def alerts_of(action):
    with amp_guard.check() as guard:
        action()
    return guard.alerts


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.to(torch.float16),
        lambda model: model.to("cpu", dtype=torch.float16),
        lambda model: model.to(torch.zeros(1, dtype=torch.float16)),
        lambda model: model.type(torch.float16),
        lambda model: normed(1).half().load_state_dict(model.state_dict()),
    ],
)
def test_a_buffer_that_overflows(cast):
    (alert,) = alerts_of(lambda: cast(normed(123456)))
    assert (alert.cause, alert.module, alert.harmed_names) == (KIND, "1", ["1.running_var"])
    assert (alert.true_peak, source(alert).startswith("lambda model")) == (123456, True)
    assert alerts_of(lambda: cast(normed(60000))) == []


@pytest.mark.parametrize(
    "value", [-1e9, -1e5, torch.finfo().min, 1e10, 999999.0, math.inf, -math.inf]
)
def test_masks_and_sentinels_may_become_infinite(value):
    model = normed(1)
    model.register_buffer("mask", torch.full((3, 3), value).triu())
    assert alerts_of(lambda: model.half()) == []


def test_other_moves_are_left_alone():
    for move in "cpu", "meta", torch.bfloat16, torch.float64:
        assert alerts_of(lambda move=move: normed(123456).to(move)) == []
    assert alerts_of(lambda: (nn.LazyBatchNorm1d().half(), normed(1).to("meta").half())) == []


def test_a_checkpoint_that_was_saved_in_float16():
    saved = normed(123456).half().state_dict()
    (alert,) = alerts_of(lambda: normed(1).load_state_dict(saved))
    assert alert.harmed_names == ["1.running_var"]


def test_a_cast_from_before_the_guard():
    alert = Loop(normed(123456).half().float()).alert(2, KIND)
    assert (alert.step, alert.harmed_names) == (0, ["1.running_var"])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_training_goes_on_after_a_cast_in_the_middle_of_the_run(is_loaded):
    def after(loop):
        if loop.number == 2 and is_loaded:
            loop.model.load_state_dict(saved)
        elif loop.number == 2:
            loop.model.half().float()

    saved, loop = normed(1e6 + 1).half().state_dict(), Loop(normed(1e6 + 1), after=after)
    assert loop.alert(6, KIND).harmed_names == ["1.running_var"]
    assert loop.model[1].running_var.isinf().any()


def resumed(gain, dtype, eps=1e-8):
    loop = Loop(None, adam(0.01, eps=eps), loss=lambda loop: gain * loop.loss)
    loop.run(5)
    saved = copy.deepcopy(loop.optimizer.state_dict())
    for state in saved["state"].values():
        state.update({key: state[key].to(dtype) for key in ("exp_avg", "exp_avg_sq")})
    return loop, saved


@pytest.mark.parametrize(("gain", "words"), [(1e-3, "flushed to zero"), (1e5, "infinite")])
def test_second_moments_that_were_loaded_before_the_guard(gain, words):
    loop, saved = resumed(gain, torch.float16)
    for state in saved["state"].values():
        state["exp_avg"].nan_to_num_()
    loop.optimizer.load_state_dict(saved)
    alert = loop.alert(1, KIND)
    assert words in alert.headline
    assert "0.weight.exp_avg_sq" in alert.harmed_names


def test_they_are_raised_before_the_first_update():
    loop, saved = resumed(1e-3, torch.float16)
    before = copy.deepcopy(loop.parameters)
    loop.optimizer.load_state_dict(saved)
    with pytest.raises(amp_guard.NumericsError, match="flushed to zero"):
        loop.alerts(1, alerts="raise")
    assert all(map(torch.equal, before, loop.parameters))


@pytest.mark.parametrize(
    ("dtype", "eps"), [(torch.float32, 1e-8), (torch.bfloat16, 1e-8), (torch.float16, 1e-3)]
)
def test_moments_that_do_no_harm(dtype, eps):
    loop, saved = resumed(1e-3, dtype, eps)
    assert alerts_of(lambda: (loop.optimizer.load_state_dict(saved), loop.run(2))) == []
