"""Two real ranks decide together, whichever of them sees the harm."""

import warnings

import pytest
import torch.distributed as dist
from torch import nn

from tests.spikes.runs import (
    FAULT,
    Run,
    adam,
    data,
    flip_a_bit,
    multiply_rate,
    perceptron,
    with_bad_rows,
)
from tests.watch.ranks import run_on_two_ranks


def replicated():
    return nn.parallel.DistributedDataParallel(perceptron())


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(perceptron(), mesh=init_device_mesh("cpu", (2,)))


def outcome(wrap, spoil, ranks=(1,), **options):
    run = Run(data(seed=dist.get_rank()), wrap(), adam)
    if dist.get_rank() in ranks:
        run.at(FAULT, spoil)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        incidents = run.incidents(**options)
    weights = [p.full_tensor() if wrap is sharded else p for p in run.model.parameters()]
    return {
        "incidents": [[i.step, i.cause, i.rank, i.skipped] for i in incidents],
        "rows": [sorted(sample.row for sample in i.samples) for i in incidents],
        "weights": [weight.sum().item() for weight in weights],
        "warnings": " ".join(str(each.message) for each in said),
    }


def main():
    def bad_rows(run):
        with_bad_rows(run.batches)

    def hard_batch(run):
        run.batches[FAULT][1] += 2

    def bad_weight(run):
        run.model, wrapper = run.model.module, run.model
        flip_a_bit(run)
        run.model = wrapper

    return {
        "raise": outcome(replicated, bad_rows),
        "skip": outcome(replicated, bad_rows, skip_bad_steps=1),
        "bump": outcome(replicated, hard_batch),
        "rate": outcome(replicated, multiply_rate(300), ranks=(0, 1)),
        "weight": outcome(replicated, bad_weight),
        "shards": outcome(sharded, bad_rows, skip_bad_steps=1),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(main, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("raise", [[FAULT, "bad_input", 1, False]]),
        ("skip", [[FAULT, "bad_input", 1, True]]),
        ("bump", []),
        ("weight", [[FAULT, "bad_state", 1, False]]),
        ("shards", [[FAULT, "bad_input", 1, True]]),
    ],
)
def test_both_ranks_report_what_one_has_found(ranks, case, expected):
    assert [rank[case]["incidents"] for rank in ranks] == [expected, expected]


def test_a_fault_of_both_is_reported_once(ranks):
    [first], [second] = (rank["rate"]["incidents"] for rank in ranks)
    assert first == second
    assert first[:2] == [FAULT, "learning_rate"]


@pytest.mark.parametrize("case", ["raise", "skip", "bump", "rate", "shards"])
def test_the_ranks_end_with_the_same_weights(ranks, case):
    assert ranks[0][case]["weights"] == ranks[1][case]["weights"]


def test_replicas_are_replayed_and_shards_are_not(ranks):
    assert (ranks[1]["raise"]["rows"], ranks[1]["raise"]["warnings"]) == ([[3, 11]], "")
    assert ranks[1]["shards"]["rows"] == [[]]
    assert "spikes cannot be confirmed by replay" in ranks[1]["shards"]["warnings"]
