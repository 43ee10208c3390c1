"""DeepSpeed ZeRO on two processes. `make test-stacks` installs it."""

import importlib.util

import pytest

from tests.distributed.jobs import BLAME, fault_plan, run_job

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")

STAGES = [1, 2, 3]
PRECISIONS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16", "accumulate": 2},
    "float16": {"dtype": "float16"},
}
RUNS = {
    f"{stage}-{name}": {"stack": "Zero", "stage": stage, **precision}
    for stage in STAGES
    for name, precision in PRECISIONS.items()
}
PLAN = fault_plan(RUNS)
for stage in STAGES:
    run = {"stack": "Zero", "stage": stage}
    PLAN[f"{stage} overflows"] = "run", run | {"dtype": "float16", "scale_power": 24}
    PLAN[f"{stage} traced"] = "run", run | {"fault": "backward", "options": {"depth": "op"}}
    PLAN[f"{stage} level 1"] = "run", run | {"fault": "forward", "options": {"level": 1}}
    lowest = {"dtype": "float16", "fault": "backward", "options": {"min_scale": 16}}
    PLAN[f"{stage} lowest"] = "run", run | lowest


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_job(PLAN, 2, tmp_path_factory.mktemp("job"), "stacks_worker.py")


@pytest.mark.parametrize("name", RUNS)
def test_a_healthy_run_is_silent_unchanged_and_has_deepspeed_s_own_norm(job, name):
    for result in job[name]:
        assert (result["incidents"], result["notices"]) == ([], [])
        assert result["weights"] == result["expected"]
        assert result["metrics"]["grad_norm"] == pytest.approx(result["norm"], rel=1e-2)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("name", "fault"),
    [(n, f) for n in RUNS for f in BLAME if f == "forward" or not n.endswith("-float16")],
)
def test_a_fault_is_caught_at_its_own_step_before_the_update(job, name, fault, skips):
    for result in job[f"{name} {fault}" + " skipped" * skips]:
        [(step, rank, *blame, skipped)] = result["incidents"]
        assert (step, skipped) == (2 // RUNS[name].get("accumulate", 1), skips)
        assert result["harmed"] == [["loss" if fault == "forward" else "first.weight.grad"]]
        assert result["weights"] == result["expected"]
        if RUNS[name]["stage"] == 3:
            assert blame[:2] == [fault, None]
            assert "could not be replayed: DeepSpeed ZeRO-3" in result["notes"][0]
        else:
            assert (rank, blame) == (1, BLAME[fault])


@pytest.mark.parametrize("stage", STAGES)
def test_deepspeed_s_scaler_is_followed(job, stage):
    for result in job[f"{stage} overflows"]:
        assert (result["incidents"], result["metrics"]["skipped_steps"]) == ([], 6)
        assert result["metrics"]["loss_scale"] == 2**19
    for result in job[f"{stage}-float16 backward"]:
        assert (result["incidents"], result["metrics"]["skipped_steps"]) == ([], 1)
    for result in job[f"{stage} lowest"]:
        assert result["raised"] and result["incidents"][0][0] == 2
    for scaled, plain in zip(*(job[f"{stage}-float{n} forward"] for n in (16, 32)), strict=True):
        assert scaled["losses"][0] == pytest.approx(plain["losses"][0], rel=0.05)


@pytest.mark.parametrize("stage", STAGES)
def test_op_depth_names_the_op_with_no_replay(job, stage):
    for result in job[f"{stage} traced"]:
        assert result["incidents"] == [[2, 1, *BLAME["backward"], False]]


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_that_only_reports_goes_on(job, stage):
    for result in job[f"{stage} level 1"]:
        assert not result["raised"] and result["incidents"][0][0] == 2
        assert result["weights"] == pytest.approx(result["expected"], rel=0, abs=0, nan_ok=True)
