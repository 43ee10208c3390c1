"""`amp-guard compare`, on the logs of real runs."""

import pytest
import torch

import amp_guard


@pytest.fixture(autouse=True)
def _logs(tmp_path):
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 400)
    for folder, half in ("fp32", False), ("fp16", True):
        guard = amp_guard.check(level=3, depth="op", dump_dir=str(tmp_path / folder), max_dumps=0)
        with guard, torch.autocast("cpu", torch.float16, enabled=half):
            layer(torch.full((1, 2), 100.0))


def test_it_names_the_op_where_the_runs_part(process, tmp_path):
    outcome = process("compare", "fp32", "fp16", "-o", "rows.csv")
    assert (outcome.code, outcome.err) == (1, "")
    assert "1 abnormal, the first at mm" in outcome.out
    assert "mm" in (tmp_path / "rows.csv").read_text()


def test_json_lists_the_abnormal_rows(cli):
    outcome = cli("compare", "fp32", "fp16", "--json")
    assert (outcome.code, [row["op"] for row in outcome.json["abnormal"]]) == (1, ["mm"])


def test_runs_that_agree_exit_0(cli):
    outcome = cli("compare", "fp32", "fp32")
    assert (outcome.code, outcome.out.endswith("the runs agree.\n")) == (0, True)


def test_lines_that_a_second_run_appended_are_not_said_to_agree(cli, tmp_path):
    log = (tmp_path / "fp32" / "worker_cpu").read_text()
    (tmp_path / "twice").write_text(log * 2)
    assert (
        f", {len(log.splitlines())} of them in one log only" in cli("compare", "fp32", "twice").out
    )


def test_runs_in_the_wrong_order_get_a_notice(cli):
    assert "the float32 run goes first" in cli("compare", "fp16", "fp32").err


def test_a_missing_log_gets_one_line(cli):
    cli("compare", "fp32", "absent").assert_refused("absent")
