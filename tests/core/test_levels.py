import re
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_guard
from tests.support import BACKWARD, FORWARD, batches, caught, line_of, net, torch_state, train


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**12)


def dumps():
    return sorted(path.name for path in Path("amp_guard_dumps").glob("step-*"))


def test_disabled_installs_nothing():
    before = torch_state()
    with amp_guard.check(enabled=False) as guard:
        assert torch_state() == before
        train(net(), batches(bad={1: FORWARD}))
    assert guard.incidents == []


def test_a_repeating_fault_has_its_message_once_and_then_one_line(depth, caplog):
    with amp_guard.check(level="warn", depth=depth) as guard:
        train(net(), batches(8, dict.fromkeys((1, 3, 5), FORWARD)), scaler=scaler())
    assert [(found.step, found.count) for found in guard.incidents] == [(1, 1), (3, 2), (5, 3)]
    assert ["\n" in message for message in caplog.messages] == [True, False, False]
    assert dumps() == ["step-1-rank-0"]


def test_a_ruined_run_is_one_incident(depth, caplog):
    with amp_guard.check(level=1, depth=depth) as guard:
        train(net(), batches(12, {2: BACKWARD}))
    assert [(found.step, found.op, found.count) for found in guard.incidents] == [(2, "sqrt", 10)]
    assert len(caplog.messages) == 1


def test_incidents_and_dumps_are_bounded():
    with amp_guard.check(level=1, max_dumps=2) as guard:
        for number in range(110):
            with amp_guard.check(level=1, max_dumps=2):
                left = eval(compile("torch.zeros(1).log()", f"cell {number}", "eval"))
            del left
    assert [found.file for found in guard.incidents[49:51]] == ["cell 49", "cell 60"]
    assert len(dumps()) == 2


@pytest.mark.parametrize(("steps", "found"), [([0, 2], []), ([2, 3], [2]), ([3, 9], [4])])
def test_only_the_chosen_steps_are_checked(depth, steps, found):
    with amp_guard.check(level=1, steps=steps, depth=depth) as guard:
        train(net(), batches(bad={2: FORWARD, 4: FORWARD}), scaler=scaler())
    assert [(incident.step, incident.op) for incident in guard.incidents] == [
        (step, "log") for step in found
    ]


def test_stack_depth():
    with caught(stack_depth=2) as info:
        train(net(), batches(bad={0: FORWARD}))
    assert [frame.function for frame in info.value.incident.stack] == ["train", "Net.forward"]


@pytest.mark.parametrize(
    "lists",
    [
        {"skipped_ops": "log"},
        {"skipped_ops": ["aten.log.default"]},
        {"skipped_ops": ["torch.LO*"]},
        {"checked_ops": ["exp"]},
        {"checked_ops": ["log"], "skipped_ops": ["aten::log"]},
        {"skipped_modules": ["*"]},
    ],
    ids=str,
)
def test_the_lists_excuse_a_loss(depth, lists):
    model = nn.Sequential(net())
    notice = pytest.warns(amp_guard.GuardWarning, match="born in log in 0")
    with notice as said, amp_guard.check(depth=depth, **lists) as guard:
        train(model, batches(bad={1: FORWARD, 3: FORWARD}), scaler=scaler())
    assert (guard.incidents, len(said), guard.metrics()["excused_faults"]) == ([], 1, 2)


@pytest.mark.filterwarnings("ignore::amp_guard.GuardWarning")
def test_the_lists_do_not_excuse_ruin_or_move_blame(depth):
    with caught(depth=depth, skipped_ops=["log"]) as info:
        train(net(), batches(bad={1: FORWARD}))
    assert (info.value.incident.op, info.value.incident.harm) == ("log", "gradient")
    assert "the skip does not apply" in " ".join(info.value.incident.notes)


def test_strict_stops_at_a_harmless_value():
    with caught(strict=True) as info:
        torch.zeros(2).log().clamp_min(0)  # here
    assert (info.value.incident.harm, line_of(info.value.incident)) == ("strict", "here")


def test_strict_counts_each_bad_output_and_obeys_the_lists():
    guard = amp_guard.check(strict=True, level=1, skipped_ops=["full"])
    with pytest.warns(amp_guard.GuardWarning), guard:
        torch.full((2,), torch.inf) * 2
        (torch.zeros(2).log() * 2 + 1).exp()
    assert [(found.op, found.count) for found in guard.incidents] == [("log", 3)]


def test_level_2_logs_what_would_not_fit_float16(depth, caplog):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.ones_(model[0].weight)
    with amp_guard.check(level=2, depth=depth, dump_dir="logs"), torch.no_grad():
        model(torch.full((1, 2), 100.0))
        assert caplog.messages == []
        model(torch.full((1, 2), 40_000.0))
    assert caplog.messages
    assert all(re.match(r"\[PRECISION\] in .*max=8.000000e\+04", m) for m in caplog.messages)
    assert Path("logs/worker_cpu").read_text().splitlines() == caplog.messages


def test_level_3_logs_every_tensor_looked_at(caplog):
    model = net(norm=True)
    with amp_guard.check(level="all"):
        train(model, batches(1), torch.optim.Adam(model.parameters()))
    logged = {re.search(r"op=(\w+), tensor=([\w.]*)", m).groups() for m in caplog.messages}
    assert logged >= {
        ("loss", "loss"),
        ("outputs", ""),
        ("grads", "first.weight"),
        ("params", "last.bias"),
        ("buffers", "norm.running_var"),
        ("state", "last.bias.exp_avg_sq"),
    }


def test_headroom_and_the_trend_of_a_module():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[0].weight)
    data = [(torch.full((1, 1), size), torch.full((1, 1), size)) for size in (2.0, 1024.0, 7e4)]
    guard = amp_guard.check(depth="module")
    with pytest.raises(amp_guard.NumericsError) as info, guard:
        train(model, data, dtype=torch.float16)
    assert guard.metrics()["float16_headroom"] == 65504 / 1024
    assert "peak here was 2 at step 0 and 1,024 at step 1" in str(info.value)
