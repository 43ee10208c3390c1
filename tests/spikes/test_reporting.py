"""A spike is an incident like any other, and the detector's state outlives a resume."""

import json

import pytest
import torch

import amp_guard
from amp_guard import GuardWarning
from amp_guard.evidence.page.report import render_report
from tests.spikes.runs import FAULT, ROWS, Run, data, flip_a_bit, multiply_rate, with_bad_rows
from tests.support import assert_same, caught


def test_skip_bad_steps_drops_a_bad_batch_as_if_it_had_never_come():
    run = Run(with_bad_rows(data()))
    [incident] = run.incidents(skip_bad_steps=1)
    assert incident.skipped
    without = Run(data()[:FAULT] + data()[FAULT + 1 :]).train()
    assert_same(run.model.state_dict(), without.model.state_dict())


def test_skip_bad_steps_does_not_skip_past_damage():
    with caught(spikes=True, skip_bad_steps=5, max_dumps=0) as info:
        Run().at(FAULT, flip_a_bit).train()
    assert "skipping cannot undo this" in info.value.incident.state


def test_level_1_reports_once_and_changes_nothing():
    def spoilt():
        batches = data()
        batches[FAULT][1][7] = -999
        return Run(batches, optimizer=lambda weights: torch.optim.Adam(weights, 0.02))

    run = spoilt()
    [incident] = run.incidents(level=1)
    assert (incident.step, incident.state[0]) == (FAULT, "training goes on")
    assert_same(run.model.state_dict(), spoilt().train().model.state_dict())


def test_the_dump_holds_the_batch_and_its_page_names_the_rows():
    batches = with_bad_rows(data())
    with caught(spikes=True) as info:
        Run(batches).train()
    assert str(info.value).startswith(f"harmful batch at step {FAULT} (input, rank 0)")
    dump = amp_guard.load_dump(info.value.incident.dump)
    assert sorted(sample.row for sample in dump.incident.samples) == ROWS
    page = render_report(dump)
    assert "harmful batch" in page.lower()
    assert 'id="samples"' in page
    model = Run().model
    dump.restore(model)
    assert_same(model.state_dict(), Run().train(stop=FAULT).model.state_dict())


def resumed(run, state):
    guard = amp_guard.check(spikes=True, level=1, max_dumps=0)
    guard.load_state_dict(json.loads(json.dumps(state)))
    with guard:
        run.train(FAULT, FAULT + 2)
    return [(incident.step, incident.cause) for incident in guard.incidents]


def state_at_the_fault(run):
    with amp_guard.check(spikes=True) as guard:
        run.train(stop=FAULT)
    return guard.state_dict()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Run(with_bad_rows(data())), "bad_input"),
        (lambda: Run().at(FAULT, multiply_rate(300)), "learning_rate"),
    ],
)
def test_a_fault_on_the_first_step_after_a_resume_is_found(build, cause):
    state = state_at_the_fault(build())
    assert resumed(build().train(stop=FAULT), state)[0] == (0, cause)


def test_saved_state_that_cannot_be_read_is_left_out_with_a_warning():
    state = state_at_the_fault(Run())
    state["spikes"]["tracks"] = [{}]
    with pytest.warns(GuardWarning, match="saved state is left out"):
        assert resumed(Run().train(stop=FAULT), state) == []
