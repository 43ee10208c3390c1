"""FSDP1, tensor parallel and pipeline parallel, on two processes."""

import pytest

from tests.distributed.jobs import BLAME, fault_plan, run_job

STACKS = {
    "fsdp1": {"stack": "Fsdp1"},
    "fsdp1-orig": {"stack": "Fsdp1", "use_orig_params": True},
    "tensor": {"stack": "TensorParallel"},
    "first-stage": {"stack": "Pipeline", "faulty": 0},
    "last-stage": {"stack": "Pipeline", "faulty": 1},
}
BORN_ON = {"fsdp1": 1, "fsdp1-orig": 1, "tensor": 0, "first-stage": 0, "last-stage": 1}
SCALED = {"stack": "Fsdp1", "scaled": True}
PLAN = fault_plan(STACKS | {"scaled": SCALED}) | {
    fault: ("run", STACKS["first-stage"] | {"fault": fault}) for fault in ("input", "target")
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_job(PLAN, 2, tmp_path_factory.mktemp("job"), "stacks_worker.py")


@pytest.mark.parametrize("name", [*STACKS, "scaled"])
def test_a_healthy_run_is_silent_and_unchanged(job, name):
    for result in job[name]:
        assert (result["incidents"], result["notices"]) == ([], [])
        assert result["weights"] == result["expected"]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-orig", "scaled", "tensor"])
def test_the_gradient_norm_is_that_of_all_shards_before_clipping(job, name):
    for result in job[name]:
        assert result["norm"] > 1
        assert result["metrics"]["grad_norm"] == pytest.approx(result["norm"], rel=1e-5)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("fault", BLAME)
@pytest.mark.parametrize("name", STACKS)
def test_every_rank_names_the_op_and_keeps_its_weights(job, name, fault, skips):
    for result in job[f"{name} {fault}" + " skipped" * skips]:
        assert result["incidents"] == [[2, BORN_ON[name], *BLAME[fault], skips]]
        assert result["raised"] is not skips
        assert result["weights"] == result["expected"]


def test_an_overflow_under_the_sharded_scaler_is_routine(job):
    for result in job["scaled backward"]:
        assert (result["incidents"], result["metrics"]["skipped_steps"]) == ([], 1)


@pytest.mark.parametrize(("fault", "rank"), [("input", 0), ("target", 1)])
def test_bad_data_is_blamed_on_the_stage_that_was_given_it(job, fault, rank):
    for result in job[fault]:
        assert [incident[:3] for incident in result["incidents"]] == [[2, rank, "input"]]
