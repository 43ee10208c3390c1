import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers

import amp_guard
from amp_guard import NumericsGuardCallback
from tests.support import BACKWARD, FORWARD, assert_same, batches, line_of, torch_state
from tests.trainers.outcomes import failure, place
from tests.transformers_support import rows, trainer


class Heard(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **named):
        self.logs.append({"step": state.global_step, **logs})


@pytest.mark.parametrize(("fault", "line"), [(FORWARD, "log"), (BACKWARD, "pole")])
def test_a_fault_has_the_trainer_s_step_and_folder(fault, line, depth):
    run = trainer(batches(bad={3: fault}), NumericsGuardCallback(depth=depth))
    found = failure(run.train)
    assert (place(found), line_of(found), found.notes) == (("train", 1, 0, 3), line, [])
    assert Path(found.dump) == Path("out/amp_guard_dumps/step-1-rank-0").absolute()
    assert amp_guard.all_finite(run.model.state_dict())


def test_a_healthy_run_is_unchanged_and_prints_no_more(capsys):
    def train(*callbacks):
        options = {"num_train_epochs": 2, "logging_steps": 1, "bf16": True}
        run = trainer(batches(), *callbacks, validation=batches(2), **options)
        run.train()
        losses = [entry.get("loss", entry.get("eval_loss", 0)) for entry in run.state.log_history]
        printed = len(capsys.readouterr().out.splitlines())
        return run.model.state_dict(), torch.get_rng_state(), losses, printed

    guard = NumericsGuardCallback(log_every=1)
    assert_same(train(guard), train())
    assert guard.incidents == []
    assert guard.metrics()["grad_norm"] > 0


@pytest.mark.parametrize("late", [False, True], ids=["constructor", "add_callback"])
@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_substep_end", "on_log"])
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_no_patch_outlives_an_error(kind, hook, late):
    def fail(*args, **named):
        raise kind("mine")

    guard, broken = NumericsGuardCallback(depth="op"), transformers.TrainerCallback()
    setattr(broken, hook, fail)
    run, before = trainer(batches(2), *([] if late else [guard])), torch_state()
    for callback in [guard, broken] if late else [broken]:
        run.add_callback(callback)
    with pytest.raises(kind, match="mine") as held:
        run.train()
    assert torch_state() == before
    assert held.value.__traceback__ is not None


def test_it_can_be_added_and_removed():
    run, guard = trainer(batches(bad={5: FORWARD})), NumericsGuardCallback()
    run.add_callback(guard)
    assert place(failure(run.train)) == ("train", 2, 0, 5)
    assert place(failure(run.train)) == ("train", 2, 0, 5)
    run.remove_callback(guard)
    run.train()
    assert len(guard.incidents) == 2


def test_a_trainer_that_it_cannot_wrap_in_time_is_said_to_be_unchecked():
    run = trainer(batches(2))
    run.add_callback(NumericsGuardCallback())
    run.add_callback(unwrapping := transformers.TrainerCallback())
    unwrapping.on_train_begin = lambda *args, **named: delattr(run, "_run_epoch")
    with pytest.warns(amp_guard.GuardWarning, match="not checked.*constructor"):
        run.train()


def test_a_fault_in_evaluation_says_so():
    run = trainer(batches(4), NumericsGuardCallback(), validation=batches(4, {2: FORWARD}))
    assert place(failure(run.train)) == ("validate", 2, 0, 2)
    assert place(failure(run.evaluate)) == ("validate", 2, None, 2)
    assert place(failure(run.predict, rows(batches(2, {1: FORWARD})))) == ("predict", 2, None, 1)


def test_the_run_outlives_a_bad_evaluation_batch():
    guard = NumericsGuardCallback(skip_bad_steps=1)
    options = {"validation": batches(4, {2: FORWARD}), "num_train_epochs": 2}
    (run := trainer(batches(4), guard, **options)).train()
    (plain := trainer(batches(4), **options)).train()
    assert list(map(place, guard.incidents)) == [("validate", 2, 0, 2), ("validate", 4, 1, 2)]
    assert_same(run.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("guarded_before", [False, True])
def test_a_resumed_run_counts_on(guarded_before, restores):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 4}
    first = [NumericsGuardCallback(skip_bad_steps=1)] * guarded_before
    trainer(batches(bad={1: FORWARD} if guarded_before else {}), *first, **options).train()
    heard = []
    guard = NumericsGuardCallback(skip_bad_steps=1, on_incident=heard.append)
    options["restore_callback_states_from_checkpoint"] = restores
    trainer(batches(bad={5: FORWARD}), guard, **options).train("out/checkpoint-4")
    assert list(map(place, heard)) == [("train", 5, 1, 5)]
    saved = json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["amp_guard"]["dropped_steps"] == 1 + 2 * guarded_before


def test_metrics_and_the_message_reach_the_loggers(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    heard, options = Heard(), {"report_to": ["tensorboard"], "logging_steps": 2}
    run = trainer(batches(8, {7: FORWARD}), NumericsGuardCallback(log_every=2), heard, **options)
    found = failure(run.train)
    counts = [(log["step"], log.get("amp_guard/incidents")) for log in heard.logs]
    assert counts == [(2, 0), (2, None), (3, 1)]
    history = [(log["step"], log["amp_guard/incidents"]) for log in run.state.log_history]
    assert history == [(2, 0), (3, 1)]
    events = EventAccumulator(str(next(Path("out/runs").iterdir()))).Reload()
    scalars = events.Scalars("train/amp_guard/incidents")
    assert [(each.step, each.value) for each in scalars] == [(2, 0), (3, 1)]
    [text] = events.Tensors("amp_guard/message/text_summary")
    assert found.headline in text.tensor_proto.string_val[0].decode()
    assert "amp_guard" not in capsys.readouterr().out


def test_it_pickles_with_its_hook():
    again = pickle.loads(pickle.dumps(NumericsGuardCallback(level=1, on_incident=print)))
    assert again.config.level == 1
    assert again._guard.on_incident is print


def test_disabled_it_touches_nothing():
    run = trainer(batches(2, {0: FORWARD}), NumericsGuardCallback(enabled=False))
    run.train()
    assert "train" not in vars(run)
    assert not amp_guard.all_finite(run.model.state_dict())


def test_dumps_stay_out_of_what_is_pushed_to_the_hub():
    run = trainer(batches(2, {0: FORWARD}), NumericsGuardCallback())
    run.args.push_to_hub = True  # Not before: the constructor would make the repository.
    assert Path(failure(run.train).dump).relative_to(Path("out").absolute()).parts[0][0] == "_"


@pytest.mark.parametrize("bad", [2, 3, 5])
def test_the_micro_batch_at_fault_is_named_in_every_epoch(bad):
    guard = NumericsGuardCallback(skip_bad_steps=1, max_dumps=0)
    trainer(batches(6, {bad: BACKWARD}), guard, num_train_epochs=2).train()
    assert [(found.epoch, found.batch_index) for found in guard.incidents] == [(0, bad), (1, bad)]
