import pytest
import torch

from amp_guard import debugging

# As paddlepaddle 3.3.1 prints it, but for the ops' names.
TABLE = [
    f"<{'-' * 55} op list {'-' * 56}>",
    "<--------------- Op Name ---------------- | -- FP16 Calls --- | -- BF16 Calls --- "
    "| --- FP32 Calls--- | -- Other Calls -->",
    "  _to_copy                                |  0                |  0                "
    "|  1                |  0                ",
    "  add                                     |  0                |  0                "
    "|  1                |  0                ",
    "  log                                     |  0                |  0                "
    "|  2                |  0                ",
    f"<{'-' * 53} op count: 3 {'-' * 54}>",
    "",
]


def test_the_table_has_paddles_layout(capsys):
    x = torch.ones(2, 2)
    with debugging.collect_operator_stats():
        (x + x).half()
        x.log().log()
    assert capsys.readouterr().out.splitlines() == TABLE


def test_it_shows_what_autocast_ran_forward_and_backward():
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with debugging.collect_operator_stats() as counts:
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        y.float().sum().backward()
        x.half().exp()
        x.long().neg()
    assert counts["addmm"] == counts["mm"] == [0, 1, 0, 0]
    assert (counts["exp"], counts["sum"][2], counts["neg"]) == ([1, 0, 0, 0], 1, [0, 0, 0, 1])


def test_enabling_clears_and_disabling_prints_once(capsys):
    x = torch.ones(1)
    debugging.enable_operator_stats_collection()
    x.exp()
    debugging.enable_operator_stats_collection()
    x.log()
    debugging.disable_operator_stats_collection()
    debugging.disable_operator_stats_collection()
    printed = capsys.readouterr().out
    assert (printed.count("op count: 1"), "log" in printed, "exp" in printed) == (1, True, False)


def test_an_exception_ends_the_count():
    with pytest.raises(KeyError), debugging.collect_operator_stats() as counts:
        raise KeyError
    torch.ones(1)
    assert counts == {}
