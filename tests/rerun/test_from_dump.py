import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import amp_guard
from tests.rerun.loops import MENDED, assert_fails_alike, failed, refused, stopped, train
from tests.rerun.scripts.parts import Clips, Model
from tests.rerun.test_new_process import checkpoints
from tests.support import assert_same, batches, net

RELEASED = Path(__file__).parents[1] / "samples" / "dump-format-1"


def one_ahead(loader):
    """As Accelerate's DataLoader does."""
    source = iter(loader)
    current = next(source)
    for upcoming in source:
        yield current
        current = upcoming
    yield current


def peek(model, loader):
    batch = next(iter(loader))
    model(batch["x"] + 1, batch["labels"])


def validate(model, loader):
    model.eval()
    for batch in DataLoader(Clips(8), 4):
        with torch.no_grad():
            model(**batch)
    model.train()


LOOPS = {
    "accumulation": partial(train, every=3),
    "prefetch": partial(train, batches=one_ahead, every=3),
    "a look at the data": partial(train, before=peek),
    "validation first": partial(train, before=validate),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_step_fails_alike_until_it_is_mended(loop, caplog):
    dump = failed(loop)
    assert_fails_alike(loop, dump)
    assert stopped(partial(loop, MENDED), dump) == 0
    assert "is now finite" in caplog.text


def test_a_batch_that_the_loop_edits_in_place_is_saved_as_it_was_loaded():
    def doubled(loader):
        return (batch | {"x": batch["x"].mul_(2)} for batch in loader)

    loop = partial(train, batches=doubled)
    assert_fails_alike(loop, failed(loop))


def test_a_loop_that_updates_sooner_still_meets_every_batch():
    dump = failed(partial(train, every=12))
    assert len(dump.batches) > 1
    assert_fails_alike(train, dump)


def test_statistics_taken_before_the_optimizer_exists_are_of_the_real_data():
    seen = []

    def run():
        seen.append(sorted(path for batch in DataLoader(Clips(), 4) for path in batch["path"]))
        train()

    assert_fails_alike(run, failed(run))
    assert seen[0] == seen[1]


def test_two_loaders_a_teacher_and_a_parameter_in_no_model(caplog):
    def run(floor=0.0):
        teacher, student = Model(1.0).requires_grad_(False), Model(1.0)
        gain = nn.Parameter(torch.rand(()) + 1)
        optimizer = torch.optim.SGD([*student.parameters(), gain], lr=0.01, momentum=0.9)
        loaders = DataLoader(Clips(), 4, shuffle=True), DataLoader(Clips(), 4)
        for first, second in zip(*loaders, strict=True):
            with torch.no_grad():
                target = teacher(**second)["loss"]
            spread = first["x"].abs().sum(1) * gain * (student(**second)["loss"] + target)
            (spread + floor).log().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    dump = failed(run)
    assert_fails_alike(run, dump)
    assert stopped(partial(run, MENDED), dump) == 0 and "is now finite" in caplog.text


def test_the_second_step_of_a_gan(caplog):
    def run(floor=0.0):
        maker = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.1))
        critic = nn.Sequential(nn.Linear(6, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        of_maker, of_critic = (torch.optim.Adam(m.parameters(), 0.01) for m in (maker, critic))
        for batch in DataLoader(Clips(), 4, shuffle=True):
            fake = maker(torch.randn(4, 6))
            of_critic.zero_grad()
            (critic(fake.detach()) - critic(batch["x"])).mean().backward()
            of_critic.step()
            of_maker.zero_grad()
            ((critic(fake) * batch["x"]).square().sum(1) + floor).log().mean().backward()
            of_maker.step()

    dump = failed(run)
    assert_fails_alike(run, dump)
    assert stopped(partial(run, MENDED), dump) == 0 and "is now finite" in caplog.text


def test_a_fault_in_validation(caplog):
    def run(floor=0.0):
        model = Model(floor)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for batch in DataLoader(Clips(8), 4, shuffle=True):
            model(**batch)["loss"].backward()
            optimizer.step()
        model.eval()
        for batch in DataLoader(Clips(), 4):
            with torch.no_grad():
                model(**batch)

    dump = failed(run)
    assert_fails_alike(run, dump)
    assert stopped(partial(run, MENDED), dump) == 0 and "is now finite" in caplog.text


def test_options_that_decide_what_is_a_fault_come_from_the_dump():
    def run():
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in DataLoader(batches(), batch_size=None):
            F.mse_loss(model(x), y + (x * 0).log().exp().sum()).backward()
            optimizer.step()

    assert_fails_alike(run, failed(run, strict=True), level=1, skip_bad_steps=5, steps=(7, 8))


def test_a_script_that_catches_the_error_is_stopped_all_the_same(caplog):
    dump, reached = failed(train), []

    def run():
        for _ in range(2):
            try:
                train()
            except RuntimeError:
                reached.append("the handler")

    assert stopped(run, dump) == 1 and reached == ["the handler"]
    assert f"failed: {dump.incident.headline}" in caplog.text


def test_an_optimizer_fault_has_no_weights_and_says_so(caplog):
    def run(eps=1e-8):
        torch.manual_seed(0)
        model = nn.Embedding(4, 2).half()
        optimizer = torch.optim.Adam(model.parameters(), eps=eps)
        for tokens in DataLoader([0, 1], 2):
            model(tokens).float().sum().backward()
            optimizer.step()

    dump = failed(run)
    assert "the update had been made" in dump.message
    assert failed(run, from_dump=dump.path).incident.phase == "optimizer"
    assert stopped(partial(run, 1e-3), dump) == 0
    assert "does not show that it is mended" in caplog.text and "now finite" not in caplog.text


def test_a_dump_from_a_gpu_and_another_rank_says_what_differs(caplog):
    dump = failed(train)
    incident, step = (
        json.loads((dump.path / n).read_text()) for n in ("incident.json", "step.json")
    )
    incident |= {"device": "cuda:1 (A100)", "writer": {"rank": 1, "world_size": 8}, "rank": 1}
    generators = step["batches"][0]["random"]["dict"]
    generators.append(["cuda", generators[0][1]])
    step["autocast"] = "float16"
    (dump.path / "incident.json").write_text(json.dumps(incident))
    (dump.path / "step.json").write_text(json.dumps(step))
    assert_fails_alike(train, dump)
    for words in ("ran on cuda:1 (A100)", "rank 1 of 8", "autocast is off here, and was float16"):
        assert words in caplog.text
    assert stopped(partial(train, MENDED), dump) == 0
    assert "does not show that it is mended" in caplog.text


def test_what_cannot_be_run_again_gets_a_clear_error(cli):
    dump = failed(train)
    refused(
        partial(train, width=9), dump, r"first.weight is \[9, 6\] here and \[8, 6\] in the dump"
    )
    refused(partial(train, batches=lambda _: [next(iter(_.dataset))] * 0), dump, "the run ended")
    by_hand = partial(
        train, batches=lambda _: [{"x": torch.zeros(4, 6), "labels": torch.ones(4, 1)}]
    )
    refused(partial(by_hand, MENDED), dump, "no DataLoader inside the guard")
    refused(lambda: None, failed(by_hand), "the run ended")
    refused(train, failed(train, max_dump_mb=0), "holds no batches: max_dump_mb was 0")
    Path("train.py").write_text("raise AssertionError")
    cli("run", "--set", f"from_dump={RELEASED}", "train.py").assert_refused("earlier amp_guard")
    cli("run", "--set", "from_dump=nowhere", "train.py").assert_refused("no such file")


def save_in_every_way(tensors):
    torch.save(tensors, "model")
    with open("open.pt", "wb") as file:
        torch.save(tensors, file)
    torch.save(tensors, "draft")
    os.replace("draft", "renamed.ckpt")
    safetensors.torch.save_file(tensors, "model.safetensors")
    shutil.rmtree("rotated", ignore_errors=True)
    os.makedirs("rotated", exist_ok=True)
    shutil.copy("model", "rotated/copy.pth")


def test_no_checkpoint_is_replaced_before_the_step_or_on_the_way_out(sandbox):
    dump = failed(train)
    save_in_every_way({"weight": torch.ones(2)})
    before = checkpoints(sandbox)
    model = Model(MENDED)
    other = {"weight": torch.zeros(2)}
    with pytest.raises(SystemExit):
        try:
            with amp_guard.check(from_dump=dump.path):
                train(model=model, before=lambda *_: save_in_every_way(other))
        finally:
            save_in_every_way(other)
    assert checkpoints(sandbox) == before
    del model
    save_in_every_way(other)
    assert_same(torch.load("model"), other)


def note_breakpoints(monkeypatch):
    stops = []

    def hook():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_name, frame.f_lineno, dict(frame.f_locals)))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return stops


def test_the_debugger_stops_at_the_blamed_line(monkeypatch):
    dump, stops = failed(train), note_breakpoints(monkeypatch)
    assert_fails_alike(train, dump, debugger=True)
    ((function, line, names),) = stops
    assert (function, line) == ("forward", dump.incident.line)
    assert_same(names["energy"], dump.tensors["input 0"])
    assert_same(names["op_inputs"], [dump.tensors["input 0"]])
    assert stopped(partial(train, MENDED), dump, debugger=True) == 0 and len(stops) == 1


def test_for_a_backward_fault_it_has_the_forward_lines_variables(monkeypatch):
    def run():
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in DataLoader(batches(bad={3: 0.0}), batch_size=None):
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    dump, stops = failed(run), note_breakpoints(monkeypatch)
    assert dump.incident.phase == "backward"
    assert_fails_alike(run, dump, debugger=True)
    ((_, line, names),) = stops
    assert line == dump.incident.line and not names["x"][0].any()
    assert not names["op_output"].isfinite().all()


def test_the_debugger_without_a_dump_is_an_error():
    with pytest.raises(ValueError, match="needs from_dump"), amp_guard.check(debugger=True):
        pytest.fail("the block has run")


def test_the_debugger_may_be_asked_for_by_a_guard_inside(monkeypatch):
    dump, stops = failed(train), note_breakpoints(monkeypatch)
    assert_fails_alike(amp_guard.check(debugger=True)(train), dump)
    assert len(stops) == 1


def test_a_folder_with_one_failure_serves_as_its_dump():
    dump = failed(train)
    again = failed(train, from_dump="amp_guard_dumps", dump_dir="again", recover=2)
    assert again.incident.headline == dump.incident.headline


def test_a_finite_step_is_no_mend_if_the_harm_was_finite(caplog):
    dump = failed(train)
    file = dump.path / "incident.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"harm": "spike"}))
    assert stopped(partial(train, MENDED), dump) == 0
    assert "compare the loss" in caplog.text and "is now finite" not in caplog.text


def critic_then_actor(floor=0.0, *, same_batch=True):
    torch.manual_seed(0)
    models, rows = [nn.Linear(4, 1), nn.Linear(4, 1)], torch.rand(32, 4) + 0.1
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    rows[21] = 0
    for number, x in enumerate(DataLoader(rows, 4)):
        for turn in (0, 1) if same_batch else (number % 2,):
            optimizers[turn].zero_grad()
            models[turn]((x + floor).log() if turn else x).square().mean().backward()
            optimizers[turn].step()


def test_a_healthy_model_that_takes_its_turn_first_does_not_end_the_run(caplog):
    dump = failed(critic_then_actor)
    assert dump.incident.step == 11
    assert_fails_alike(critic_then_actor, dump)
    assert stopped(partial(critic_then_actor, 0.1), dump) == 0
    assert "is now finite" in caplog.text


def test_nor_is_its_step_on_another_batch_taken_for_a_mend(caplog):
    loop = partial(critic_then_actor, same_batch=False)
    dump = failed(loop)
    assert dump.incident.step == 5
    stopped(loop, dump)
    assert "That does not show that it is mended" in caplog.text
