"""Real processes on gloo. One job runs every scenario, since starting one takes seconds."""

import itertools

import pytest

import amp_guard
from tests.distributed.jobs import BLAME, HERE, launch, run_job

KINDS, DEPTHS = ["ddp", "fsdp"], ["step", "op"]
VARIANTS = {
    **{f"{k}-{d}": {"kind": k, "depth": d} for k, d in itertools.product(KINDS, DEPTHS)},
    "no_sync": {"kind": "ddp", "accumulate": 2},
    "fsdp-accumulating": {"kind": "fsdp", "accumulate": 2},
    "sync_batch_norm": {"kind": "ddp", "sync_norm": True},
}
SKIPS = [name for name in VARIANTS if name != "sync_batch_norm"]
EXCHANGES = list(itertools.product(["all_gather", "broadcast", "broadcast_data", "send"], DEPTHS))
PLAN = {
    **{f"{n} {f}": ("fault", {**v, "fault": f}) for n, v in VARIANTS.items() for f in BLAME},
    **{
        f"{n} {f} skipped": ("fault", {**VARIANTS[n], "fault": f, "skip_bad_steps": 1})
        for n in SKIPS
        for f in BLAME
    },
    **{f"{n} healthy": ("fault", {**VARIANTS[n], "fault": None}) for n in SKIPS},
    **{f"{k} scaled": ("fault", {"kind": k, "fault": "backward", "scaled": 8}) for k in KINDS},
    **{f"{k} collectives": ("collectives", {"kind": k}) for k in KINDS},
    **{f"{k} update": ("bad_update", {"kind": k}) for k in KINDS},
    **{f"watch {action}": ("watch", {"action": action}) for action in ("raise", "skip")},
    **{kind: ("apart", {"kind": kind}) for kind in ("probe", "local_sgd")},
    **{f"{way} {d}": ("exchanged", {"way": way, "depth": d}) for way, d in EXCHANGES},
    **{f"{k} audited": ("fault", {"kind": k, "fault": None, "audit_steps": 1}) for k in KINDS},
    "power_sgd": ("power_sgd", {}),
    "sharded_state": ("sharded_state", {}),
    "from_meta": ("from_meta", {}),
    "validation": ("validation", {}),
    "outlived_validation": ("outlived_validation", {}),
    "uneven": ("uneven", {}),
    "alone": ("one_rank", {"sync_ranks": False}),
    "lonely": ("one_rank", {"sync_ranks": True}),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_job(PLAN, 2, tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("fault", BLAME)
@pytest.mark.parametrize("name", VARIANTS)
def test_every_rank_raises_the_fault_of_the_rank_where_it_was_born(job, name, fault):
    step = 2 // VARIANTS[name].get("accumulate", 1)
    for result in job[f"{name} {fault}"]:
        assert (result["raised"], result["notices"]) == (True, [])
        assert result["incidents"] == [[step, 1, *BLAME[fault], False]]
    dumps = [result["dumps"][0] for result in job[f"{name} {fault}"]]
    assert dumps[0] != dumps[1]
    assert [amp_guard.load_dump(dump).incident.rank for dump in dumps] == [1, 1]


@pytest.mark.parametrize("fault", BLAME)
@pytest.mark.parametrize("name", SKIPS)
def test_every_rank_skips_the_same_step(job, name, fault):
    step = 2 // VARIANTS[name].get("accumulate", 1)
    for result in job[f"{name} {fault} skipped"]:
        assert result["incidents"] == [[step, 1, *BLAME[fault], True]]
        assert result["weights"] == result["expected"]


@pytest.mark.parametrize("name", SKIPS)
def test_a_healthy_run_is_silent_and_unchanged(job, name):
    for result in job[f"{name} healthy"]:
        assert (result["incidents"], result["notices"]) == ([], [])
        assert result["weights"] == result["expected"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_audits_alone_or_says_that_it_cannot(job, kind):
    for result in job[f"{kind} audited"]:
        refused = ["needs the other ranks" in notice for notice in result["notices"]]
        assert refused == [True] * (kind == "fsdp")
        assert result["weights"] == result["expected"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_scaler_s_skip_is_routine_on_every_rank(job, kind):
    for result in job[f"{kind} scaled"]:
        assert (result["incidents"], result["metrics"]["skipped_steps"]) == ([], 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_sends_one_small_sum_and_shards_merge_exactly(job, kind):
    for result in job[f"{kind} collectives"]:
        assert (result["calls"], result["bytes"]) == ([5 + 1, 0, 0], 16)
        assert result["norms"][0] == pytest.approx(result["norms"][1], rel=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_fault_keeps_its_own_step(job, kind):
    first, second = job[f"{kind} update"]
    assert first["raised"] and second["raised"]
    assert first["incidents"] == second["incidents"]
    assert first["incidents"][0][:4] == [0, 0, "optimizer", "addcdiv_"]


def test_ranks_agree_on_a_watchpoint(job):
    assert [result["incidents"][0][:2] for result in job["watch raise"]] == [[2, 1], [2, 1]]
    first, second = job["watch skip"]
    assert first["metrics"]["dropped_steps"] == second["metrics"]["dropped_steps"] == 1
    assert first["weights"] == second["weights"]


def test_a_fault_in_validation_is_local(job):
    assert [[i[1:4] for i in result["incidents"]] for result in job["validation"]] == [
        [],
        [[1, "forward", "log"]],
    ]


def test_the_ranks_outlive_one_rank_s_bad_validation_batch(job):
    first, last = job["outlived_validation"]
    assert not (first["raised"] or last["raised"])
    assert [(found[1], found[3], found[-1]) for found in last["incidents"]] == [(1, "log", True)]
    assert (first["weights"], last["metrics"]["dropped_steps"]) == (last["weights"], 0)


def test_under_join_each_rank_acts_alone_and_says_so(job):
    for result in job["uneven"]:
        assert not result["raised"]
        assert ["join()" in notice for notice in result["notices"]] == [True]


def test_a_guard_on_one_rank(job):
    assert job["alone"][1]["incidents"] == [[2, 1, *BLAME["backward"], False]]
    assert "only 1 of 2 ranks" in job["lonely"][1]["error"]
    assert "sync_ranks=False" in job["lonely"][1]["error"]


@pytest.mark.parametrize("kind", ["probe", "local_sgd"])
def test_an_update_that_joins_no_ranks_waits_for_none(job, kind):
    for result in job[kind]:
        assert (result["incidents"], result["notices"]) == ([], [])
        assert result["weights"][0] == result["weights"][1]


def test_a_sharded_model_can_be_materialised_inside_the_block(job):
    for result in job["from_meta"]:
        assert (result["incidents"], result["notices"]) == ([], [])
        assert result["metrics"]["grad_norm"] > 0


def test_four_ranks(tmp_path):
    plan = {name: PLAN[name] for name in ("ddp-step backward", "fsdp-step backward")}
    for results in run_job(plan, 4, tmp_path).values():
        assert [result["incidents"] for result in results] == [
            [[2, 3, *BLAME["backward"], False]]
        ] * 4


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(strategy, tmp_path):
    code, errors = launch([HERE / "lightning_job.py", strategy], tmp_path)
    assert code != 0
    assert "division by zero in net.root at step 2 (backward, rank 1)" in errors
    assert "GuardWarning" not in errors
    dumps = sorted(path.name for path in (tmp_path / "amp_guard_dumps").iterdir())
    assert dumps == ["step-2-rank-0", "step-2-rank-1"]


@pytest.mark.parametrize(("way", "depth"), EXCHANGES)
def test_a_value_from_another_rank_was_born_on_the_rank_that_sent_it(job, way, depth):
    for result in job[f"{way} {depth}"]:
        ((step, rank, phase, op, *_),) = result["incidents"]
        assert (step, rank) == (2, 1)
        assert phase == "input" if way == "broadcast_data" else op == "log"


def test_a_step_is_not_called_dropped_while_a_communication_hook_keeps_its_nan(job):
    for result in job["power_sgd"]:
        assert (result["raised"], len(result["incidents"])) == (True, 1)
        assert "powerSGD_hook is not finite" in " ".join(result["notes"])


def test_the_state_inside_a_zero_redundancy_optimizer_is_checked(job):
    for result in job["sharded_state"]:
        assert result["incidents"][0][0] == 2
        assert result["harmed"][0].endswith("exp_avg_sq")
