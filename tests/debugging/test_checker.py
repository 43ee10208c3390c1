"""The tensor checker, over the whole program and over one layer."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_guard
from amp_guard import NumericsError, debugging
from amp_guard.debugging import DebugMode, TensorCheckerConfig

GO_ON = DebugMode.CHECK_NAN_INF


@contextlib.contextmanager
def checker(*args, **options):
    debugging.enable_tensor_checker(TensorCheckerConfig(True, *args, **options))
    try:
        yield
    finally:
        debugging.disable_tensor_checker()


def ops_in(lines):
    return [re.search(r"op=(\w+)", line)[1] for line in lines]


def three_faults():
    torch.tensor([1.0, 0.0, -1.0]).log()
    torch.ones(2) / torch.zeros(2)
    torch.tensor([0.0, 4.0], requires_grad=True).sqrt().sum().backward()


def test_the_first_non_finite_output_raises_and_writes_no_file(tmp_path):
    with pytest.raises(NumericsError) as caught, checker():
        three_faults()
    assert (caught.value.incident.op, caught.value.incident.file) == ("log", __file__)
    three_faults()
    assert list(tmp_path.iterdir()) == []


def test_with_a_folder_it_logs_and_still_raises():
    with pytest.raises(NumericsError) as caught, checker(output_dir="out"):
        three_faults()
    assert ops_in(Path("out/worker_cpu").read_text().splitlines()) == ["log"]
    assert Path(caught.value.incident.dump).parent.name == "out"


def test_the_lines_are_paddles(lines):
    x = torch.full((10, 2, 2), 2.0)
    x[0] = 0
    with checker(GO_ON):
        torch.tensor([1.0, 0.0, -1.0]).log()
        torch.ones(1) / x
        torch.tensor([0.0, 4.0], requires_grad=True).sqrt().sum().backward()
    # As paddlepaddle 3.3.1 printed them, except that it says `divide` and signs a NaN.
    line = "[PRECISION] [ERROR] in [device=cpu, op={}, tensor=, dtype=fp32], numel={}, num_nan={}"
    assert lines()[:3] == [
        line.format("log", 3, "1, num_inf=1, num_zero=1, max=0.000000e+00, min=-inf, mean=nan"),
        line.format("div", 40, "0, num_inf=4, num_zero=0, max=inf, min=5.000000e-01, mean=inf"),
        line.format(
            "sqrt_grad", 2, "0, num_inf=1, num_zero=0, max=inf, min=2.500000e-01, mean=inf"
        ),
    ]


@pytest.mark.filterwarnings("ignore:.*which the op and module lists skip")
@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"skipped_op_list": ["log", "sqrt"]}, {"div"}),
        ({"skipped_op_list": ["elementwise_div", "sqrt_grad"]}, {"log"}),
        ({"skipped_op_list": ["all"]}, set()),
        ({"checked_op_list": ["divide"]}, {"div"}),
        ({"checked_op_list": ("sqrt_grad",)}, {"sqrt_grad"}),
        ({"checked_op_list": ["log", "div"], "skipped_op_list": ["div"]}, {"log"}),
        ({"checked_op_list": ["all"]}, {"log", "div", "sqrt_grad"}),
    ],
)
def test_op_lists(lists, expected, lines):
    with checker(GO_ON, **lists):
        three_faults()
    assert set(ops_in(lines())) == expected


@pytest.mark.parametrize(("limit", "kept"), [(0, False), (1, True)])
def test_stack_height_limit_is_a_switch(limit, kept):
    with pytest.raises(NumericsError) as caught, checker(stack_height_limit=limit):
        three_faults()
    assert (len(caught.value.incident.stack) > 1) is kept


@pytest.mark.parametrize(
    ("window", "expected"), [([0, 3], [0, 1, 2]), ([1, 3], [1, 2]), ((-5, 1), [0])]
)
def test_debug_step_counts_calls(window, expected):
    config, raised = TensorCheckerConfig(True, debug_step=window), []
    for step in range(5):
        debugging.enable_tensor_checker(config)
        try:
            torch.zeros(1).log()
        except NumericsError:
            raised.append(step)
    assert raised == expected


def test_a_config_changes_nothing_else_and_leaves_nothing_behind(lines):
    state = torch.get_rng_state()
    with checker(GO_ON, skipped_op_list=["log"], output_dir="first"):
        pass
    with checker(DebugMode.CHECK_ALL):
        torch.zeros(1).log()
    assert torch.equal(state, torch.get_rng_state())
    assert ops_in(lines()) == ["zeros", "log"]
    assert list(Path().rglob("worker_*")) == []


def test_the_checker_and_the_counter_may_be_switched_off_in_either_order(capsys):
    debugging.enable_operator_stats_collection()
    with checker():
        torch.ones(1).exp()
        debugging.disable_operator_stats_collection()
        with pytest.raises(NumericsError):
            torch.zeros(1).log()
    assert "op count: 2" in capsys.readouterr().out
    assert torch.zeros(1).log().isinf()


@pytest.mark.parametrize(
    "options",
    [
        {"enable": "perhaps"},
        {"debug_mode": 4},
        {"output_dir": 3},
        {"checked_op_list": "log"},
        {"skipped_op_list": [1]},
        {"debug_step": [3, 3]},
        {"debug_step": [1]},
        {"stack_height_limit": "deep"},
    ],
)
def test_a_bad_setting_is_refused_by_its_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        TensorCheckerConfig(**{"enable": True, **options})


@pytest.mark.parametrize(("weight", "first"), [(2.0, []), (400.0, ["addmm"])])
def test_two_real_runs_part_where_float16_overflows(weight, first):
    for folder, half in ("fp32", False), ("fp16", True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
        for layer in model[::2]:
            nn.init.constant_(layer.weight, weight)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 8.0, enabled=half)
        with checker(DebugMode.CHECK_ALL, output_dir=folder):
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=half):
                    loss = model(torch.rand(3, 4)).float().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    comparison = debugging.compare_accuracy("fp32", "fp16", "out.csv", loss_scale=8)
    assert [(row.op, row.name) for row in comparison.abnormal[:1]] == [(op, "2") for op in first]
    assert all(row.low for row in comparison.rows if row.op.startswith(("addmm", "relu")))


class Root(nn.Module):
    @debugging.check_layer_numerics
    def forward(self, x):
        return (x * 1).sqrt()


def test_a_layer_is_checked_and_what_surrounds_it_is_not():
    with pytest.raises(NumericsError) as caught:
        Root()(x=torch.tensor([-1.0]))
    assert (caught.value.incident.op, caught.value.incident.file) == ("sqrt", __file__)
    x = torch.tensor([0.0], requires_grad=True)
    y = Root()(x.sqrt() + 4)
    assert (y.item(), (y - 2).log().item()) == (2, -torch.inf)
    y.sum().backward()
    assert x.grad.isinf()


def test_the_decorator_refuses_a_class():
    with pytest.raises(TypeError, match="forward, not the module"):
        debugging.check_layer_numerics(nn.Linear)


def test_a_layers_derivative_is_checked():
    y = Root()(torch.tensor([0.0], requires_grad=True))
    with pytest.raises(NumericsError, match="op=sqrt_grad, tensor=Root") as caught:
        y.sum().backward()
    assert (caught.value.incident.op, caught.value.incident.phase) == ("sqrt", "backward")


@pytest.mark.parametrize("enable", [False, True])
def test_a_layer_follows_the_latest_config(enable, lines):
    config = TensorCheckerConfig(enable, GO_ON, checked_op_list=["sqrt", "log"])
    debugging.enable_tensor_checker(config)
    Root()(torch.tensor([-1.0], requires_grad=True)).backward()
    torch.zeros(1).log()
    logged = ops_in(lines())
    assert (logged.count("sqrt"), "sqrt_grad" in logged, "log" in logged) == (1, True, enable)


def test_a_layer_inside_a_guarded_run_leaves_that_guard_working():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid(), Root())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(NumericsError) as caught, amp_guard.check(max_dumps=0):
        for shift in 0, 0, -2:
            (model(torch.ones(1)) + shift).log().sum().backward()
            optimizer.step()
    assert (caught.value.incident.op, caught.value.incident.step) == ("log", 2)
