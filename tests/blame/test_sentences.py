"""Each sentence of a message says only what was measured."""

import pytest
import torch
from torch import nn

import amp_guard
from tests.corpus.grading import fail, load
from tests.support import FORWARD, batches, caught, net, train


def test_weights_are_not_called_untouched_beside_one_that_is_infinite():
    model = net()
    model.spare = nn.Parameter(torch.tensor(torch.inf))
    with caught() as info:
        train(model, batches(bad={1: FORWARD}))
    assert info.value.incident.state == ["the update was not applied, but spare is not finite"]


def test_weights_are_not_called_untouched_after_the_run_has_diverged():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    with caught() as info:
        train(model, batches(1) * 200, torch.optim.SGD(model.parameters(), lr=3))
    assert "the loss had grown from" in info.value.incident.state[0]
    assert "lower the learning rate" in info.value.incident.advice[0]


def test_no_range_is_given_for_a_weight_whose_old_values_are_gone():
    _, incident = fail(load("adam_eps_in_half"))
    assert incident.inputs[0].stats is None
    assert incident.inputs[2].stats.num_zero > 0


def test_keep_float32_names_the_model_that_holds_the_module():
    def run():
        with torch.autocast("cpu", dtype=torch.float16):
            head(encoder(torch.full((2, 4), 100.0))).sum().backward()

    encoder = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    encoder[1][0].weight.data = 1000 * torch.arange(16.0).view(4, 4)
    head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    with caught(head) as info:
        run()
    call = info.value.incident.advice[1].strip()
    assert call.startswith("amp_guard.keep_float32(encoder, ")
    eval(call, {"amp_guard": amp_guard, "encoder": encoder})
    encoder.zero_grad(), head.zero_grad()
    with amp_guard.check() as guard:
        run()
    assert guard.incidents == []


def test_a_python_float_gets_no_advice_about_masks():
    model, gain = nn.Linear(4, 2), 1e308 * 10
    with caught() as info:
        (model(torch.ones(4)).relu().sum() * 0 * gain).backward()
    assert "masked_fill" not in str(info.value)
    assert "math.isfinite" in info.value.incident.advice[0]


def test_the_option_that_is_named_lets_the_run_go_on():
    with caught() as info:
        train(net(), batches(bad={2: FORWARD}))
    assert "skip_bad_steps=1 would drop this step" in str(info.value)
    with amp_guard.check(skip_bad_steps=1):
        train(model := net(), batches(bad={2: FORWARD}))
    assert amp_guard.all_finite(model.state_dict())


@pytest.mark.parametrize(
    "name",
    ["scheduler_gives_nan_rate", "moving_average_keeps_an_old_inf", "splats_born_fully_opaque"],
)
def test_skipping_is_not_offered_where_the_fault_would_stay(name):
    assert "skip_bad_steps" not in " ".join(fail(load(name))[1].state)


def test_a_fault_inside_adam_gets_advice_about_adam():
    model = nn.Embedding(5, 2)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with caught() as info:
        model(torch.tensor([1, 2])).sum().backward()
        optimizer.step()
    assert info.value.incident.advice == ["the optimizer's eps is 0: give it one above zero"]


def test_skipping_is_not_offered_where_the_loop_carries_the_bad_output_on():
    model, hidden = nn.GRUCell(4, 2), torch.zeros(8, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with caught() as info:
        for x, _ in batches(bad={2: torch.nan}):
            (hidden := model(x, hidden.detach())).sum().backward()
            optimizer.step()
    assert "skip_bad_steps" not in " ".join(info.value.incident.state)


def _failure_of(function, dtype):
    model = nn.Linear(2, 1, dtype=dtype)
    with caught() as info:
        function(model(torch.ones(3, 2, dtype=dtype)) * 0).sum().backward()
    return info.value.incident


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda zeros: (zeros + 1) / 0, "the divisor is the number 0"),
        (lambda zeros: torch._foreach_div([zeros + 1], [0])[0], "the divisor is the number 0"),
        (torch.special.ndtri, "an input lies on a pole of special_ndtri"),
    ],
)
def test_a_pole_is_no_overflow_in_any_dtype(function, said, dtype):
    incident = _failure_of(function, dtype)
    assert (incident.cause, incident.explanation[0]) == ("divide_by_zero", said)


def test_a_number_divided_by_a_tensor_is_not_taken_for_the_divisor():
    incident = _failure_of(lambda zeros: torch.div(2, zeros), torch.float32)
    assert incident.cause == "divide_by_zero"
    assert "the divisor is the number 0" not in incident.explanation


@pytest.mark.parametrize(
    "function",
    [
        lambda zeros: (zeros + 1000).exp(),
        lambda zeros: (zeros + 1e300) / 1e-10,
        lambda zeros: (zeros + 1e300) / (zeros + 1e-10),
    ],
)
def test_an_overflow_of_float64_is_no_pole(function):
    assert _failure_of(function, torch.float64).cause == "overflow"
